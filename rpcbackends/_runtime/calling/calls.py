"""The ways to make a call: waiting for it, for a future, for an RRef, or to many.

Start reading the caller's side here. Each way makes a `PendingCall`, has the `Sender`
capture and send it, and differs only in whom the end of the call is told to.
`PendingCalls` decides when that is. `streams.py` is one more way.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from rpcbackends._group.peer import Peer
from rpcbackends._runtime.calling.broadcasts import encode_for_each, private_copy_for
from rpcbackends._runtime.calling.handoff import WaiterHandoff
from rpcbackends._runtime.calling.pending import PendingCall, PendingCalls
from rpcbackends._runtime.calling.sender import Sender
from rpcbackends._runtime.extensions import Extension
from rpcbackends._runtime.futures import Future, FutureHost, Guard, remember
from rpcbackends._runtime.references import Handle, References
from rpcbackends._runtime.requests import Request
from rpcbackends._runtime.unread import Unread, UnreadErrors
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.outcome import Outcome
from rpcbackends._scheduling.signals import raised_by_handler, shielded
from rpcbackends._scheduling.waiting import acquire, new_wakeup_lock
from rpcbackends._torch import thread_has_modes
from rpcbackends._wire.values import Encoded
from rpcbackends.errors import RpcError

_ABANDONED = functools.partial(RpcError, "its caller stopped waiting")


class Calls:
    """Makes calls, from any thread. A `timeout` is in seconds, and None is no limit.

    Results are decoded by the thread that waits, or on the callback pool, and never by
    a reader thread, since decoding runs user code.
    """

    def __init__(
        self,
        pending: PendingCalls,
        sender: Sender,
        references: References,
        extensions: dict[str, Extension],
        unread: UnreadErrors,
        callbacks: Executor,
    ) -> None:
        self.future_host = FutureHost(extensions, unread, self._cancel_and_settle)
        self._pending = pending
        self._sender = sender
        self._references = references
        self._unread = unread
        self._ids = itertools.count()
        # Bound once: each object that a call adds is work for the garbage collector.
        self._settle_later = functools.partial(callbacks.submit, self._settle)
        self._handoff = WaiterHandoff(
            pending.table, self._settle_on_waiter, self._settle_later
        )

    def new_call(
        self, peer: Peer, request: Request, timeout: float | None
    ) -> PendingCall:
        return PendingCall(next(self._ids), peer, request, timeout)

    @shielded
    def call_and_wait(
        self,
        peer: Peer,
        request: Request,
        timeout: float | None,
        unless_failed: Outcome | None = None,
    ) -> Any:
        """Make a call on this thread. It fails along with `unless_failed`, if given."""
        call = PendingCall(next(self._ids), peer, request, timeout)
        call.on_end, call.waiter = _wake, new_wakeup_lock()
        captured = self._sender.capture(call, request, blocking=True)
        try:
            self._sender.send(call, request, captured)
            if unless_failed is not None:
                self._fail_along(call.id, unless_failed)
            if not acquire(call.waiter, call.remaining()):
                self._pending.time_out(call)
                acquire(call.waiter, None)
            return self._result(call)
        finally:
            if call.id in self._pending.table:
                self._pending.fail(call.id, _ABANDONED)
            if call.hooks:
                call.finish_hooks()

    @shielded
    def call(
        self,
        peer: Peer,
        request: Request,
        timeout: float | None,
        guard: Guard | None = None,
    ) -> Future[Any]:
        call = PendingCall(next(self._ids), peer, request, timeout)
        return self._send_for_future(call, request, guard, None)

    @shielded
    def call_each(
        self, peers: list[Peer], request: Request, timeout: float | None
    ) -> list[Future[Any]]:
        """Make one call to each peer, with arguments that are captured once."""
        calls = [self.new_call(peer, request, timeout) for peer in peers]
        encodings = encode_for_each(peers, request.value, self._sender.device_maps)
        # A peer that has no room holds up none of those that have.
        for call in sorted(calls, key=lambda c: not c.peer.wait_until_callable(0)):
            encoded = private_copy_for(call.peer, encodings[call.peer])
            self._send_for_future(call, request, None, encoded)
        return [call.waiter for call in calls]

    def _send_for_future(
        self,
        call: PendingCall,
        request: Request,
        guard: Guard | None,
        encoded: Encoded | None,
    ) -> Future[Any]:
        captured = self._sender.capture(call, request, encoded=encoded)
        await_call: Callable[[int], None] | None = None
        # An actor has no `rpc_sync`, so its futures are often waited for at once.
        if request.actor_ref is None or call.hooks:
            call.on_end = self._settle_later
        else:
            call.on_end, await_call = self._handoff.hand_over, self._handoff.wait
        call.waiter = Future(self.future_host, call.id, guard, await_call)
        self._sender.send(call, request, captured)
        self._pending.deadlines.watch(call.deadline)
        return call.waiter

    @shielded
    def create(self, peer: Peer, request: Request, timeout: float | None) -> Handle:
        """Start a `remote` call, and return the handle to its value."""
        id = self._references.new_id()
        request = request._replace(value_id=id)
        call = PendingCall(next(self._ids), peer, request, timeout)
        captured = self._sender.capture(call, request)
        if call.failure is not None:  # the owner will never hear of it
            raise call.failure()
        handle = self._references.first_handle(peer.member, id)
        call.on_end = self._settle_later if call.hooks else _confirm
        handle.creation = call.waiter = Outcome()
        self._sender.send(call, request, captured)
        self._pending.deadlines.watch(call.deadline)
        return handle

    def _fail_along(self, id: int, other: Outcome) -> None:
        def check() -> None:
            if other.failure is not None:
                self._pending.fail(id, other.failure)

        other.when_done(check)

    def _cancel_and_settle(self, id: int) -> bool:
        """Cancel a call, and have its future done by the time that this returns."""

        def settle(call: PendingCall) -> None:
            self._handoff.dismiss(id)
            self._settle(call)

        return self._pending.cancel(id, on_end=settle)

    def _result(self, call: PendingCall) -> Any:
        if call.failure is not None:
            raise call.failure()
        payload = call.payload
        del call.payload
        return self._sender.load(call, payload, call.headers)

    def _settle(self, call: PendingCall) -> None:
        """Decode the result, and complete the call's future or outcome with it."""
        value, failure = None, call.failure
        try:
            if failure is None:
                value = self._result(call)
        except BaseException as error:
            failure = remember(error)
        if failure is not None and not call.is_cancelled:
            what = f"{call.function} on {call.peer.member.name}"
            failure = Unread(failure, what, call.function)
            self._unread.watch(call.waiter, failure)
        try:
            if call.hooks:
                call.finish_hooks()
        finally:
            if call.is_cancelled and isinstance(call.waiter, Future):
                call.waiter.settle(None, failure, is_cancelled=True)
            else:
                call.waiter.settle(value, failure)

    def _settle_on_waiter(self, call: PendingCall) -> None:
        """Settle a future on the thread that waits for it, if that changes nothing.

        The pool settles it instead if it has failed or has callbacks, or if this thread
        is in a mode, such as inference mode, that would alter the decoded tensors.
        """
        future = call.waiter
        if call.failure or future.outcome.has_callbacks or thread_has_modes():
            self._settle_later(call)
            return
        try:
            value = self._sender.load(call, call.payload, call.headers)
        except BaseException as error:
            self._settle_later(call)
            if raised_by_handler(error) is not None:
                raise
        else:
            future.settle(value, None)


def _wake(call: PendingCall) -> None:
    call.waiter.release()


def _confirm(call: PendingCall) -> None:
    call.waiter.settle(None, call.failure)
