"""The calls that this worker has made and that have not ended.

A call can end by its answer, its timeout, a cancel, the loss of its callee, or
shutdown, and these can race on different threads. Whoever takes it out of the table
ends it, so each call ends exactly once, with no lock.

Only the callee knows whether a call has started. So a call whose timeout passes waits a
moment longer for the callee's report, which then goes into its error. Its fate is
settled by then: an answer that comes meanwhile is ignored.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from rpcbackends._group.peer import Peer
from rpcbackends._group.router import Router
from rpcbackends._protocol.frames import Kind
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import (
    PLAIN_CALL,
    RESTART_INTERVAL_SHARE,
    Cancel,
    CancelFence,
    ExtensionHeaders,
    Failure,
    Progress,
    RestartTimeouts,
    Result,
    TimedOut,
    TimeoutReport,
    kind_of,
)
from rpcbackends._runtime.extensions import CallHook
from rpcbackends._runtime.jobs import CancelScope
from rpcbackends._runtime.observers import Observers
from rpcbackends._runtime.requests import Request
from rpcbackends._runtime.unread import Witnessed
from rpcbackends._scheduling.deadlines import Deadlines
from rpcbackends._scheduling.executor import in_pool_thread
from rpcbackends._scheduling.outcome import MakeError
from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.timers import Timers
from rpcbackends._scheduling.waiting import OpenWork
from rpcbackends._wire.failures import unpack_error
from rpcbackends._wire.values import Payload
from rpcbackends.errors import (
    RpcCancelledError,
    RpcTimeoutError,
    ShutdownError,
    WorkerLostError,
)

_REPORT_SECONDS = 0.25  # the longest wait for a `TimeoutReport`

# How the error of a timeout ends.
IN_TRANSIT = " while its request or its answer was on the way"
_NO_REPORT = ", and that worker did not say whether it was running or in a queue"
_BY_PROGRESS = {
    Progress.IN_TRANSIT: IN_TRANSIT,
    Progress.QUEUED: " in the queue. It had not started, and will still run",
    Progress.DROPPED: " in the queue. It never started, and has been dropped",
    Progress.STARTED: " after it had started",
}


class PendingCall:
    """A call as its caller sees it. `on_end` is called once, on any thread."""

    on_end: Callable[["PendingCall"], object]
    waiter: Any  # what `on_end` tells: a wakeup lock, a future or an `Outcome`
    hooks: Mapping[str, CallHook] = {}
    parent: CancelScope | None = None  # whose cancelling cancels this
    is_small = True  # its request went in the lane of small messages
    bytes_sent = bytes_received = 0

    # How it ended.
    failure: MakeError | None = None
    is_cancelled = False
    payload: Payload
    headers: ExtensionHeaders | None
    items = 0  # that its stream sent

    def __init__(
        self, id: int, peer: Peer, request: Request, timeout: float | None
    ) -> None:
        self.id = id
        self.peer = peer
        self.kind = kind_of[request.message]
        self.function = request.function
        self.witness = request.witness
        self.options = options = request.options or PLAIN_CALL
        self.timeout = timeout
        if timeout is not None and options.restarts_timeout:
            # An actor's news of its progress can be that share of a timeout late.
            timeout /= 1 - RESTART_INTERVAL_SHARE
        self.seconds_allowed = timeout
        self.created = time.monotonic()
        self.deadline = math.inf if timeout is None else self.created + timeout

    def remaining(self) -> float | None:
        return self.timeout and max(self.deadline - time.monotonic(), 0)

    def restart_timeout(self, now: float) -> None:
        self.deadline = now + (self.seconds_allowed or math.inf)

    def timeout_error(self, ending: str) -> MakeError:
        # Programs that were written for torch match on the first words.
        what = "RRef creation failed: its RPC" if self.kind is Kind.REMOTE else "RPC"
        return functools.partial(
            RpcTimeoutError,
            f"{what} ran for more than set timeout ({self.timeout:g} s): "
            f"{self.function} on {self.peer.member.name} timed out{ending}",
        )

    def finish_hooks(self) -> None:
        for hook in self.hooks.values():
            hook.finish()


class PendingCalls:
    """Ends each call exactly once. Any thread may use it.

    It decodes nothing. The only code of others that it runs is the call's `on_end`, and
    the observers.
    """

    def __init__(
        self, router: Router, observers: Observers, timers: Timers, work: OpenWork
    ) -> None:
        self.table: dict[int, PendingCall] = {}
        # When an actor of each worker, by incarnation, last reported progress.
        self.progress_times: dict[int, float] = {}
        self.deadlines = Deadlines(timers, self._time_out_overdue)
        self._router = router
        self._observers = observers
        self._timers = timers
        self._work = work
        self._awaiting_report: dict[int, PendingCall] = {}
        self._why_closed: MakeError | None = None
        # The program has ended, so its daemon threads are to make no more work.
        self.is_exiting = False
        router.route(Result, self._on_result)
        router.route(Failure, self._on_failure)
        router.route(TimeoutReport, self._on_report)
        router.route(RestartTimeouts, self._on_restart)

    def add(self, call: PendingCall) -> bool:
        """Enter a call that is about to be sent. Return False if it ended at once."""
        self._work.hold_until(call)
        self.table[call.id] = call
        # Checked only now: a shutdown that comes later finds the call in the table.
        failure = self._why_closed or call.failure
        if self.is_exiting and not in_pool_thread():
            failure = functools.partial(ShutdownError, "the program is exiting")
        if failure is not None:
            self.fail(call.id, failure)
        return failure is None

    def fail(self, id: int, failure: MakeError) -> None:
        if (call := self.table.pop(id, None)) is not None:
            self._end(call, failure)

    def fail_all(self, failure: MakeError, peer: Peer | None = None) -> None:
        """Fail the calls to one peer, or to all."""
        if peer is not None:
            self.progress_times.pop(peer.member.incarnation, None)
        for call in list(self.table.values()):
            if peer is None or call.peer is peer:
                self.fail(call.id, failure)

    def close(self, failure: MakeError) -> None:
        self._why_closed = failure
        self.fail_all(failure)
        for id in list(self._awaiting_report):
            self._end_timed_out(id, _NO_REPORT)

    @shielded
    def cancel(
        self,
        id: int,
        why: MakeError | None = None,
        on_end: Callable[[PendingCall], object] | None = None,
    ) -> bool:
        """End a call unless it has ended, through this `on_end` if one is given."""
        if (call := self.table.pop(id, None)) is None:
            return False
        call.is_cancelled, call.on_end = True, on_end or call.on_end
        if call.kind is Kind.CALL:
            self._tell_callee(call, Cancel(id, not call.is_small))
        me, callee = self._router.myself.member.name, call.peer.member.name
        text = f"{call.function} on {callee} was cancelled by its caller, {me}"
        self._end(call, why or functools.partial(RpcCancelledError, text))
        return True

    @shielded
    def time_out(self, call: PendingCall) -> bool:
        """Have a call end with a timeout's error soon, unless it has ended."""
        if self.table.pop(call.id, None) is None:
            return False
        if call.kind is Kind.FETCH:
            self._end(call, call.timeout_error(""))
            return True
        self._awaiting_report[call.id] = call
        give_up = functools.partial(self._end_timed_out, call.id, _NO_REPORT)
        self._timers.call_later(min(call.timeout or 0, _REPORT_SECONDS), give_up)
        if self._why_closed is not None:  # so the timers may have stopped
            give_up()
        must_not_run = call.options.expires or call.options.streams
        self._tell_callee(call, TimedOut(call.id, must_not_run and not call.is_small))
        return True

    def _tell_callee(self, call: PendingCall, news: Cancel) -> None:
        self._router.tell(call.peer.member.incarnation, news)
        if news.is_fenced:
            body, _ = self._router.pack(call.peer, CancelFence(call.id))
            with contextlib.suppress(WorkerLostError):
                call.peer.send(Kind.CALL, body, (), small=False)

    def _time_out_overdue(self) -> float:
        now, earliest = time.monotonic(), math.inf
        for call in list(self.table.values()):
            if call.options.streams:  # its time runs only while its consumer waits
                continue
            if call.deadline <= now:
                self.time_out(call)
            else:
                earliest = min(earliest, call.deadline)
        return earliest

    def _end_timed_out(self, id: int, ending: str) -> None:
        if (call := self._awaiting_report.pop(id, None)) is not None:
            self._end(call, call.timeout_error(ending))

    def _on_report(self, sender: Member, report: TimeoutReport, _: Payload) -> None:
        self._end_timed_out(report.call_id, _BY_PROGRESS[report.progress])

    def _on_restart(self, sender: Member, news: RestartTimeouts, _: Payload) -> None:
        self.progress_times[sender.incarnation] = now = time.monotonic()
        for id in news.call_ids:
            if (call := self.table.get(id)) is not None:
                call.restart_timeout(now)

    def _on_result(self, sender: Member, result: Result, value: Payload) -> None:
        if (call := self.table.pop(result.call_id, None)) is not None:
            call.payload, call.headers, call.items = value, result.headers, result.items
            call.bytes_received = value.size
            self._end(call, None)

    def _on_failure(self, sender: Member, failure: Failure, value: Payload) -> None:
        if (call := self.table.pop(failure.call_id, None)) is not None:
            call.items, call.bytes_received = failure.items, value.size
            self._end(call, functools.partial(unpack_error, failure.error))

    def _end(self, call: PendingCall, failure: MakeError | None) -> None:
        if failure is not None and call.witness is not None:
            failure = Witnessed(failure, call.witness)
        call.failure = failure
        if call.parent is not None:
            call.parent.on_cancel.pop(call.id, None)
        try:
            self._observers.call_ended(
                "outgoing",
                call.peer.member,
                call.id,
                call.function,
                call.created,
                failure is not None,
                call.bytes_sent,
                call.bytes_received,
            )
        finally:
            call.on_end(call)
            self._work.end(call)
