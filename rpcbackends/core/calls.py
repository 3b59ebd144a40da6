"""The caller's side: the table of calls in flight, each of which ends exactly once."""

from __future__ import annotations

import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rpcbackends.core.extensions import CallHook, CallSite
from rpcbackends.core.futures import Future, remember
from rpcbackends.core.references import Handle
from rpcbackends.errors import RpcTimeoutError, WorkerLostError
from rpcbackends.mesh.peer import Peer
from rpcbackends.protocol.kinds import Kind
from rpcbackends.protocol.members import Member
from rpcbackends.scheduling.deadlines import Deadlines
from rpcbackends.scheduling.executor import acquire
from rpcbackends.scheduling.outcome import MakeError, Outcome
from rpcbackends.wire.failures import unpack_error
from rpcbackends.wire.names import display_name, importable_name
from rpcbackends.wire.values import Encoded, Payload

if TYPE_CHECKING:
    from rpcbackends.core.agent import Agent

FETCH_NAME = "RRef.to_here"
_new_tuple = tuple.__new__  # several times faster than a NamedTuple's constructor
_NO_HOOKS: dict[str, CallHook] = {}

# How a request's value is laid out.
ARGS, ARGS_AND_KWARGS, WITH_FUNCTION = range(3)


class Request(NamedTuple):
    kind: Kind
    function: str  # importable unless the layout is WITH_FUNCTION
    layout: int
    value: Any
    target: Any


def request_for(
    kind: Kind, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> Request:
    name = importable_name(function)
    if name is None:
        value = (function, args, kwargs or {})
        return Request(kind, display_name(function), WITH_FUNCTION, value, function)
    if kwargs:
        return Request(kind, name, ARGS_AND_KWARGS, (args, kwargs), function)
    return _new_tuple(Request, (kind, name, ARGS, args, function))


class Call:
    """A call in flight. Whoever takes it out of the table sets its outcome."""

    __slots__ = (
        "bytes_received",
        "bytes_sent",
        "deadline",
        "failure",
        "function",
        "id",
        "kind",
        "notes",
        "on_end",
        "outcome",
        "hooks",
        "payload",
        "peer",
        "started",
        "timeout",
    )

    on_end: Callable[[Call], Any]
    outcome: Any  # what `on_end` sets: a lock, a future or a cell
    payload: Payload
    notes: dict[str, Any]

    def __init__(
        self, id: int, peer: Peer, request: Request, timeout: float | None
    ) -> None:
        self.id = id
        self.peer = peer
        self.kind = request.kind
        self.function = request.function
        self.timeout = timeout
        self.started = time.monotonic()
        self.hooks = _NO_HOOKS
        self.failure: MakeError | None = None
        self.deadline = math.inf  # unless nobody waits for it, to see the time pass
        self.bytes_sent = self.bytes_received = 0

    def remaining(self) -> float | None:
        if self.timeout is None:
            return None
        return max(self.started + self.timeout - time.monotonic(), 0)

    def timed_out(self) -> MakeError:
        what = "RRef creation failed: its RPC" if self.kind is Kind.REMOTE else "RPC"
        return functools.partial(
            RpcTimeoutError,
            f"{what} ran for more than set timeout ({self.timeout:g} s): "
            f"{self.function} on {self.peer.member.name} timed out",
        )


def _wake(call: Call) -> None:
    call.outcome.release()


def _confirm(call: Call) -> None:
    call.outcome.settle(None, call.failure)


class Calls:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._ids = itertools.count()
        self.table: dict[int, Call] = {}
        self._deadlines = Deadlines(agent.timers, self._fail_overdue)
        # Bound once: each object that a call adds is work for the garbage collector.
        self._settle_later = functools.partial(agent.callbacks.submit, self._settle)
        agent.on_message(Kind.RESULT, self._on_result)
        agent.on_message(Kind.ERROR, self._on_error)

    def call_and_wait(
        self,
        peer: Peer,
        request: Request,
        timeout: float | None,
        subject: Any = None,
        unless_failed: Outcome | None = None,
    ) -> Any:
        """Make a call on this thread. It fails along with `unless_failed`, if given."""
        call = Call(next(self._ids), peer, request, timeout)
        ended = threading.Lock()
        ended.acquire()
        call.on_end, call.outcome = _wake, ended
        try:
            prepared = self._prepare(call, request, blocking=True)
            self._send(call, request, prepared, subject)
            del prepared
            if unless_failed is not None:
                self._fail_along(call.id, unless_failed)
            if not acquire(ended, call.remaining()):
                self.fail(call.id, call.timed_out())
                ended.acquire()
            return self._result(call)
        finally:
            self.table.pop(call.id, None)
            for hook in call.hooks.values():
                hook.finish()

    def call(
        self, peer: Peer, request: Request, timeout: float | None, subject: Any = None
    ) -> Future[Any]:
        call = Call(next(self._ids), peer, request, timeout)
        future: Future[Any] = Future()
        call.on_end, call.outcome = self._settle_later, future
        self._send(call, request, self._prepare_or_finish(call, request), subject)
        self._watch_deadline(call)
        return future

    def create(self, peer: Peer, request: Request, timeout: float | None) -> Handle:
        """Start a `remote` call, and return the handle to its value."""
        agent = self._agent
        call = Call(next(self._ids), peer, request, timeout)
        prepared = self._prepare_or_finish(call, request)
        id, creation = agent.references.new_id(), Outcome()
        call.on_end = self._settle_later if call.hooks else _confirm
        call.outcome = creation
        if prepared is None:  # the owner will never hear of it
            call.failure = call.timed_out()
            self._settle(call)
            creation.result()
        handle = agent.references.first_handle(peer.member, id)
        handle.creation = creation
        self._send(call, request, prepared, id)
        self._watch_deadline(call)
        return handle

    def fail(self, id: int, failure: MakeError) -> None:
        if (call := self.table.pop(id, None)) is not None:
            call.failure = failure
            self._end(call)

    def fail_all(self, failure: MakeError, peer: Peer | None = None) -> None:
        for call in list(self.table.values()):
            if peer is None or call.peer is peer:
                self.fail(call.id, failure)

    def _prepare(
        self, call: Call, request: Request, blocking: bool
    ) -> tuple[Encoded, dict[str, Any] | None] | None:
        """Capture the arguments. Returns None if the callee had no room in time."""
        agent, peer = self._agent, call.peer
        if not peer.credits.wait(call.timeout):
            return None
        where = request.kind, peer.member, call.function, request.target, blocking
        site = _new_tuple(CallSite, where)
        for key, extension in agent.extensions.items():
            if (hook := extension.start_call(site)) is not None:
                call.hooks = {**call.hooks, key: hook}
        device_map = agent.device_maps.get(peer.member.name)
        encoded = Encoded(request.value, peer.allocate, device_map)
        if not call.hooks:
            return encoded, None
        hooks = call.hooks.items()
        return encoded, {key: p.pack(encoded.tensors) for key, p in hooks}

    def _prepare_or_finish(
        self, call: Call, request: Request
    ) -> tuple[Encoded, dict[str, Any] | None] | None:
        try:
            return self._prepare(call, request, blocking=False)
        except BaseException:
            for hook in call.hooks.values():
                hook.finish()
            raise

    def _send(
        self,
        call: Call,
        request: Request,
        prepared: tuple[Encoded, dict[str, Any] | None] | None,
        subject: Any,
    ) -> None:
        agent, peer = self._agent, call.peer
        self.table[call.id] = call
        # Only now: a shutdown or a loss that comes later finds it in the table.
        if agent.stopped:
            self.fail(call.id, agent.shutdown_error)
        elif prepared is None:
            self.fail(call.id, call.timed_out())
        else:
            encoded, notes = prepared
            fields = (call.id, call.function, request.layout, subject, notes)
            try:
                body, small = agent.pack(peer, fields, encoded)
                buffers = encoded.buffers
                call.bytes_sent = size = len(body) + sum(map(len, buffers))
                peer.credits.spend(size)
                peer.send(request.kind, body, buffers, small)
            except WorkerLostError:
                self.fail(call.id, call.peer.lost_error)
            except Exception as error:
                self.fail(call.id, remember(error))
                raise

    def _watch_deadline(self, call: Call) -> None:
        if call.timeout is not None:
            call.deadline = call.started + call.timeout
            self._deadlines.watch(call.deadline)

    def _fail_overdue(self) -> float:
        now, earliest = time.monotonic(), math.inf
        for call in list(self.table.values()):
            if call.deadline <= now:
                self.fail(call.id, call.timed_out())
            else:
                earliest = min(earliest, call.deadline)
        return earliest

    def _fail_along(self, id: int, other: Outcome) -> None:
        def check() -> None:
            if other.failure is not None:
                self.fail(id, other.failure)

        other.when_done(check)

    def _on_result(self, sender: Member, fields: Sequence[Any], value: Payload) -> None:
        id, notes = fields
        if (call := self.table.pop(id, None)) is not None:
            call.payload, call.notes, call.bytes_received = value, notes, value.size
            self._end(call)

    def _on_error(self, sender: Member, fields: Sequence[Any], value: Payload) -> None:
        id, packed = fields
        if (call := self.table.pop(id, None)) is not None:
            call.failure = functools.partial(unpack_error, packed)
            call.bytes_received = value.size
            self._end(call)

    def _end(self, call: Call) -> None:
        failed = call.failure is not None
        self._agent.observers.call_ended(
            "outgoing",
            call.peer.member,
            call.id,
            call.function,
            call.started,
            failed,
            call.bytes_sent,
            call.bytes_received,
        )
        call.on_end(call)

    def _result(self, call: Call) -> Any:
        if call.failure is not None:
            raise call.failure()
        payload = call.payload
        del call.payload
        device_map = self._agent.reverse_device_maps.get(call.peer.member.name)
        if not call.hooks and device_map is None:
            return payload.load()
        tensors = payload.tensors(device_map)
        for key, hook in call.hooks.items():
            if call.notes and key in call.notes:
                hook.unpack(call.notes[key], tensors)
        return payload.load(tensors)

    def _settle(self, call: Call) -> None:
        value, failure = None, call.failure
        try:
            if failure is None:
                value = self._result(call)
        except BaseException as error:
            failure = remember(error)
        try:
            for hook in call.hooks.values():
                hook.finish()
        finally:
            call.outcome.settle(value, failure)
