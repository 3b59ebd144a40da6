"""The caller's side: the table of calls in flight, each of which ends exactly once."""

import collections
import contextlib
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from rpcbackends._group.peer import Peer
from rpcbackends._group.router import Router
from rpcbackends._protocol.frames import Kind
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import (
    Cancel,
    Failure,
    Id,
    Notes,
    Overtaken,
    Result,
    Retired,
    Terms,
    kind_of,
)
from rpcbackends._runtime.calling.broadcasts import encode_for_each, private_copy_for
from rpcbackends._runtime.calling.handoff import Handovers
from rpcbackends._runtime.devices import DeviceMaps
from rpcbackends._runtime.extensions import CallHook, CallSite, Extension
from rpcbackends._runtime.futures import Future, remember
from rpcbackends._runtime.jobs import Job, served
from rpcbackends._runtime.observers import Observers
from rpcbackends._runtime.references import Handle, References
from rpcbackends._runtime.requests import Request
from rpcbackends._runtime.unread import Unread, UnreadErrors
from rpcbackends._scheduling.deadlines import Deadlines
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.outcome import MakeError, Outcome
from rpcbackends._scheduling.signals import interruptible, raised_by_handler, shielded
from rpcbackends._scheduling.timers import Timers
from rpcbackends._scheduling.waiting import OpenWork, acquire, new_alarm
from rpcbackends._torch import thread_has_modes
from rpcbackends._wire.buffers import pool
from rpcbackends._wire.failures import unpack_error
from rpcbackends._wire.values import Encoded, Payload
from rpcbackends.errors import (
    RpcCancelledError,
    RpcError,
    RpcTimeoutError,
    WorkerLostError,
)

_new_tuple = tuple.__new__
_NO_HOOKS: dict[str, CallHook] = {}
_ABANDONED = functools.partial(RpcError, "its caller stopped waiting")
_NOTHING, _NO_ARGUMENTS = Encoded(None, pool.allocate), Encoded((), pool.allocate)

_Packed = tuple[bytes, Any, bool]  # a body, its buffers, and whether they are small


class Call:
    """A call in flight. Whoever takes it out of the table sets its outcome."""

    __slots__ = (
        "bytes_received",
        "bytes_sent",
        "deadline",
        "expires",
        "failure",
        "function",
        "hooks",
        "id",
        "is_cancelled",
        "is_small",
        "items",
        "kind",
        "notes",
        "on_end",
        "outcome",
        "parent",
        "payload",
        "peer",
        "started",
        "timeout",
    )

    on_end: Callable[["Call"], Any]
    outcome: Any  # what `on_end` sets: an alarm, a future or an `Outcome`
    payload: Payload
    notes: Notes | None

    def __init__(
        self, id: int, peer: Peer, request: Request, timeout: float | None
    ) -> None:
        self.id = id
        self.peer = peer
        self.kind = kind_of[request.message]
        self.function = request.function
        self.timeout = timeout
        self.started = time.monotonic()
        self.deadline = math.inf if timeout is None else self.started + timeout
        self.hooks = _NO_HOOKS
        self.failure: MakeError | None = None
        self.bytes_sent = self.bytes_received = self.items = 0
        self.expires = request.terms is not None and request.terms.expires
        self.is_small, self.is_cancelled = True, False
        self.parent: Job | None = None  # whose cancelling cancels this

    def remaining(self) -> float | None:
        return self.timeout and max(self.deadline - time.monotonic(), 0)

    def timed_out(self) -> MakeError:
        what = "RRef creation failed: its RPC" if self.kind is Kind.REMOTE else "RPC"
        return functools.partial(
            RpcTimeoutError,
            f"{what} ran for more than set timeout ({self.timeout:g} s): "
            f"{self.function} on {self.peer.member.name} timed out",
        )

    def finish_hooks(self) -> None:
        for hook in self.hooks.values():
            hook.finish()


def _wake(call: Call) -> None:
    call.outcome.release()


def _confirm(call: Call) -> None:
    call.outcome.settle(None, call.failure)


class Calls:
    def __init__(
        self,
        router: Router,
        references: References,
        extensions: dict[str, Extension],
        device_maps: DeviceMaps,
        observers: Observers,
        unread: UnreadErrors,
        callbacks: Executor,
        timers: Timers,
        work: OpenWork,
    ) -> None:
        self.table: dict[int, Call] = {}
        self._router = router
        self._references = references
        self._extensions = extensions
        self._device_maps = device_maps
        self._observers = observers
        self._unread = unread
        self._work = work
        # How many calls this worker has made to each actor, by its owner.
        self._turns: dict[int, dict[Id, int]] = collections.defaultdict(dict)
        self._taking_turn = threading.Lock()
        self._ids = itertools.count()
        self._why_closed: MakeError | None = None
        self._deadlines = Deadlines(timers, self._fail_overdue)
        # Bound once: each object that a call adds is work for the garbage collector.
        self._settle_later = functools.partial(callbacks.submit, self._settle)
        self._cancel_now = functools.partial(self.cancel, now=True)
        self._handovers = Handovers(
            self.table, self._settle_if_plain, self._settle_later
        )
        router.route(Result, self._on_result)
        router.route(Failure, self._on_failure)
        router.route(Retired, self._on_retired)

    @shielded
    def call_and_wait(
        self,
        peer: Peer,
        request: Request,
        timeout: float | None,
        value_id: Id | None = None,
        unless_failed: Outcome | None = None,
    ) -> Any:
        """Make a call on this thread. It fails along with `unless_failed`, if given."""
        call = Call(next(self._ids), peer, request, timeout)
        call.on_end, call.outcome = _wake, new_alarm()
        try:
            self.send(call, self._pack(call, request, value_id, blocking=True))
            if unless_failed is not None:
                self._fail_along(call.id, unless_failed)
            if not acquire(call.outcome, call.remaining()):
                self._expire(call)
                call.outcome.acquire()
            return self._result(call)
        finally:
            if call.id in self.table:
                self.fail(call.id, _ABANDONED)
            if call.hooks:
                call.finish_hooks()

    @shielded
    def call(
        self,
        peer: Peer,
        request: Request,
        timeout: float | None,
        value_id: Id | None = None,
    ) -> Future[Any]:
        call = Call(next(self._ids), peer, request, timeout)
        packed = self._pack_or_finish(call, request, value_id)
        if request.actor is None or call.hooks:
            return self._send_for_future(call, packed, self._settle_later)
        future = self._send_for_future(call, packed, self._handovers.hand_over)
        future.await_call = self._handovers.wait
        return future

    def _settle_if_plain(self, call: Call) -> None:
        """Leave errors and callbacks, and what this thread's modes would alter."""
        future = call.outcome
        if call.failure or future.outcome.has_callbacks or thread_has_modes():
            self._settle_later(call)
            return
        try:
            value = self.load(call, call.payload, call.notes)
        except BaseException as error:
            self._settle_later(call)
            if raised_by_handler(error) is not None:
                raise
        else:
            future.settle(value, None)

    @shielded
    def call_each(
        self,
        peers: list[Peer],
        request: Request,
        timeout: float | None,
    ) -> list[Future[Any]]:
        """Make one call to each peer, with arguments that are captured once."""
        calls = [Call(next(self._ids), peer, request, timeout) for peer in peers]
        encodings = encode_for_each(peers, request.value, self._device_maps)
        futures = {}
        # A peer that has no room holds up none of those that have.
        for call in sorted(calls, key=lambda c: not c.peer.wait_until_callable(0)):
            encoded = private_copy_for(call.peer, encodings[call.peer])
            packed = self._pack_or_finish(call, request, None, encoded)
            futures[call] = self._send_for_future(call, packed, self._settle_later)
        return [futures[call] for call in calls]

    def prepare(
        self, peer: Peer, request: Request, timeout: float | None
    ) -> tuple[Call, _Packed | None]:
        """Capture a call's arguments. Set its `on_end`, and then `send` it."""
        call = Call(next(self._ids), peer, request, timeout)
        return call, self._pack_or_finish(call, request, None)

    def _send_for_future(
        self, call: Call, packed: _Packed | None, on_end: Callable[[Call], Any]
    ) -> Future[Any]:
        future: Future[Any] = Future()
        future.call_id, future.cancel_call = call.id, self._cancel_now
        call.on_end, call.outcome = on_end, future
        self.send(call, packed)
        self._deadlines.watch(call.deadline)
        return future

    @shielded
    def create(self, peer: Peer, request: Request, timeout: float | None) -> Handle:
        """Start a `remote` call, and return the handle to its value."""
        call = Call(next(self._ids), peer, request, timeout)
        id = self._references.new_id()
        packed = self._pack_or_finish(call, request, id)
        if packed is None:  # the owner will never hear of it
            call.finish_hooks()
            raise call.timed_out()()
        call.on_end = self._settle_later if call.hooks else _confirm
        handle = self._references.first_handle(peer.member, id)
        handle.creation = call.outcome = Outcome()
        self.send(call, packed)
        self._deadlines.watch(call.deadline)
        return handle

    def fail(self, id: int, failure: MakeError) -> None:
        if (call := self.table.pop(id, None)) is not None:
            call.failure = failure
            self._end(call)

    @shielded
    def cancel(self, id: int, why: MakeError | None = None, now: bool = False) -> bool:
        """End a call, unless it has ended. `now` settles its future on this thread."""
        if (call := self.table.pop(id, None)) is None:
            return False
        call.is_cancelled = True
        self._tell_callee(call, only_if_queued=False)
        call.failure = why or functools.partial(
            RpcCancelledError,
            f"{call.function} on {call.peer.member.name} was cancelled",
        )
        if now:
            call.on_end = self._settle_and_dismiss
        self._end(call)
        return True

    def _settle_and_dismiss(self, call: Call) -> None:
        self._handovers.dismiss(call.id)
        self._settle(call)

    def _expire(self, call: Call) -> None:
        if self.table.pop(call.id, None) is not None:
            if call.expires:  # the callee's own clock started later
                self._tell_callee(call, only_if_queued=True)
            call.failure = call.timed_out()
            self._end(call)

    def _tell_callee(self, call: Call, only_if_queued: bool) -> None:
        if call.kind is Kind.CALL:
            peer, router = call.peer, self._router
            cancel = Cancel(call.id, only_if_queued, not call.is_small)
            router.tell(peer.member.incarnation, cancel)
            if cancel.may_be_early:
                body, _ = router.pack(peer, Overtaken(call.id), _NOTHING)
                with contextlib.suppress(WorkerLostError):
                    peer.send(Kind.CALL, body, (), False)

    def fail_all(self, failure: MakeError, peer: Peer | None = None) -> None:
        if peer is not None:
            self._turns.pop(peer.member.incarnation, None)
        for call in list(self.table.values()):
            if peer is None or call.peer is peer:
                self.fail(call.id, failure)

    def watch_all_deadlines(self) -> None:
        """A caller that is running a signal handler cannot time its own call out."""
        self._deadlines.watch(time.monotonic())

    def close(self, failure: MakeError) -> None:
        self._why_closed = failure
        self.fail_all(failure)

    def _pack(
        self,
        call: Call,
        request: Request,
        value_id: Id | None,
        blocking: bool,
        encoded: Encoded | None = None,
    ) -> _Packed | None:
        """Capture the arguments. Returns None if the call has failed already."""
        peer = call.peer
        job = served.get()
        if job is not None and not job.knows_of_cancel and call.kind is not Kind.REMOTE:
            call.parent = job
            if job.is_cancelled:
                call.failure, call.is_cancelled = job.cancelled_error, True
                return None
        is_held_back = peer.is_behind or not peer.credits.is_left
        if is_held_back and not peer.wait_until_callable(call.remaining()):
            return None
        where = call.kind, peer.member, call.function, request.target, blocking
        site = _new_tuple(CallSite, where)
        for key, extension in self._extensions.items():
            if (hook := extension.start_call(site)) is not None:
                call.hooks = {**call.hooks, key: hook}
        if not request.value and request.actor is None:
            encoded = _NO_ARGUMENTS
        elif encoded is None:
            device_map = self._device_maps.forward.get(peer.member.name)
            encoded = interruptible(Encoded, request.value, peer.allocate, device_map)
        notes = None
        if call.hooks:
            notes = {key: h.pack(encoded.tensors) for key, h in call.hooks.items()}
        fields = call.id, call.function, request.layout, value_id, notes, call.timeout
        if request.actor is not None:
            return self._pack_in_turn(peer, request, fields, encoded)
        message = _new_tuple(request.message, (*fields, request.terms))
        body, small = self._router.pack(peer, message, encoded)
        return body, encoded.buffers, small

    def _pack_in_turn(
        self, peer: Peer, request: Request, fields: tuple[Any, ...], encoded: Encoded
    ) -> _Packed:
        """Number a call to an actor last of all, as a gap would stop later ones."""
        expires, streams, actor, _, _, closes = cast(Terms, request.terms)
        # The actor goes along unless nothing, and so no release, can overtake the call.
        if may_be_large := bool(encoded.references):
            encoded.references.append(request.actor)
        with self._taking_turn:
            turns = self._turns[peer.member.incarnation]
            turn = turns.get(id := cast(Id, actor), 0)
            terms = expires, streams, actor, turn, None, closes
            message = _new_tuple(request.message, (*fields, terms))
            body, small = self._router.pack(peer, message, encoded)
            if not (small or may_be_large):
                encoded.references.append(request.actor)
                body, small = self._router.pack(peer, message, encoded)
            turns[id] = turn + 1
        return body, encoded.buffers, small

    def _on_retired(self, sender: Member, retired: Retired, value: Payload) -> None:
        self._turns[sender.incarnation].pop(retired.actor, None)

    def _pack_or_finish(
        self,
        call: Call,
        request: Request,
        value_id: Id | None,
        encoded: Encoded | None = None,
    ) -> _Packed | None:
        try:
            return self._pack(call, request, value_id, False, encoded)
        except BaseException:
            call.finish_hooks()
            raise

    def send(self, call: Call, packed: _Packed | None) -> None:
        self._work.add(call)
        self.table[call.id] = call
        # Only now: a shutdown or a loss that comes later finds it in the table.
        if self._why_closed is not None:
            self.fail(call.id, self._why_closed)
        elif packed is None:
            self.fail(call.id, call.failure or call.timed_out())
        else:
            body, buffers, small = packed
            call.is_small = small
            call.bytes_sent = size = (
                len(body) + sum(map(len, buffers)) if buffers else len(body)
            )
            try:
                call.peer.credits.spend(size)
                call.peer.send(call.kind, body, buffers, small)
            except WorkerLostError:
                self.fail(call.id, call.peer.lost_error)
            except Exception as error:
                self.fail(call.id, remember(error))
                raise
            if call.parent is not None:
                self._follow_parent(call, call.parent)

    def _follow_parent(self, call: Call, parent: Job) -> None:
        cancel = functools.partial(self.cancel, call.id, parent.cancelled_error)
        parent.when_cancelled(call.id, cancel)
        if call.id not in self.table:
            parent.on_cancel.pop(call.id, None)

    def _fail_overdue(self) -> float:
        now, earliest = time.monotonic(), math.inf
        for call in list(self.table.values()):
            if call.deadline <= now:
                self._expire(call)
            else:
                earliest = min(earliest, call.deadline)
        return earliest

    def _fail_along(self, id: int, other: Outcome) -> None:
        def check() -> None:
            if other.failure is not None:
                self.fail(id, other.failure)

        other.when_done(check)

    def _on_result(self, sender: Member, result: Result, value: Payload) -> None:
        if (call := self.table.pop(result.call_id, None)) is not None:
            call.payload, call.notes, call.items = value, result.notes, result.items
            call.bytes_received = value.size
            self._end(call)

    def _on_failure(self, sender: Member, failure: Failure, value: Payload) -> None:
        if (call := self.table.pop(failure.call_id, None)) is not None:
            call.failure = functools.partial(unpack_error, failure.error)
            call.items = failure.items
            call.bytes_received = value.size
            self._end(call)

    def _end(self, call: Call) -> None:
        if call.parent is not None:
            call.parent.on_cancel.pop(call.id, None)
        try:
            self._observers.call_ended(
                "outgoing",
                call.peer.member,
                call.id,
                call.function,
                call.started,
                call.failure is not None,
                call.bytes_sent,
                call.bytes_received,
            )
        finally:
            call.on_end(call)
            self._work.end(call)

    def _result(self, call: Call) -> Any:
        if call.failure is not None:
            raise call.failure()
        payload = call.payload
        del call.payload
        return self.load(call, payload, call.notes)

    def load(self, call: Call, payload: Payload, notes: Notes | None) -> Any:
        if not call.hooks and (scalar := payload.scalar()):
            return scalar[0]
        function, worker = call.function, call.peer.member.name
        device_map = self._device_maps.reverse.get(worker)
        if not call.hooks and device_map is None:
            return interruptible(payload.load_result, function, worker)
        tensors = payload.tensors(device_map)
        for key, hook in call.hooks.items():
            if notes and key in notes:
                hook.unpack(notes[key], tensors)
        return interruptible(payload.load_result, function, worker, tensors)

    def _settle(self, call: Call) -> None:
        value, failure = None, call.failure
        try:
            if failure is None:
                value = self._result(call)
        except BaseException as error:
            failure = remember(error)
        if call.is_cancelled:
            call.outcome.is_cancelled = True
        elif failure is not None:
            failure = Unread(failure, f"{call.function} on {call.peer.member.name}")
            self._unread.watch(call.outcome, failure)
        try:
            if call.hooks:
                call.finish_hooks()
        finally:
            call.outcome.settle(value, failure)
