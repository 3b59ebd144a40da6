"""A request on its callee, from its arrival to its answer."""

import time
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any, NamedTuple, Protocol

from rpcbackends._group.peer import Peer
from rpcbackends._protocol.messages import Request
from rpcbackends._runtime.extensions import CallHook
from rpcbackends._runtime.loops import Loop
from rpcbackends._runtime.modes import OwnModes
from rpcbackends._scheduling.outcome import Outcome
from rpcbackends._wire.values import Payload
from rpcbackends.errors import RpcCancelledError

# torch's own marker, so that functions decorated by either work here.
RETURNS_FUTURE = "_wrapped_async_rpc_function"


class Deferred(NamedTuple):
    """A function returns this to have the future's value sent in its place."""

    future: Any


class Suspended(NamedTuple):
    """A coroutine or a generator, with the state that its function was called in."""

    body: Any
    context: Context
    modes: OwnModes


class Host(Protocol):
    """The actor whose method a job is."""

    def take_apart(self, job: "Job", value: Any) -> tuple[Any, Any, Any]: ...

    def submit(self, function: Callable[..., Any], *args: Any) -> None: ...

    def loop(self) -> Loop: ...

    def release(self, job: "Job") -> None: ...


class Job:
    value: Outcome  # that `remote` fills, that `to_here` reads, or that an actor is

    # What few jobs change.
    host: Host | None = None
    task: Any = None  # that runs its coroutine
    items = 0  # that it has streamed
    is_dropped = False  # it must not start
    is_cancelled = False
    # Once the function knows, the calls that it makes are its cleaning up.
    knows_of_cancel = False

    def __init__(self, peer: Peer, request: Request, payload: Payload) -> None:
        self.peer = peer
        self.request = request
        self.payload = payload
        self.size = payload.size
        self.failed = False
        self.hooks: dict[str, CallHook] = {}
        self.started = time.monotonic()
        self.on_cancel: dict[object, Callable[[], Any]] = {}

    @property
    def function(self) -> str:
        return self.request.function

    def when_cancelled(self, key: object, callback: Callable[[], Any]) -> None:
        self.on_cancel[key] = callback
        if self.is_cancelled and self.on_cancel.pop(key, None) is not None:
            callback()

    def pass_on_cancel(self) -> None:
        """Call back in order, so that a task is cancelled before what it awaits."""
        for key in list(self.on_cancel):
            if (callback := self.on_cancel.pop(key, None)) is not None:
                callback()

    def cancelled_error(self) -> RpcCancelledError:
        self.knows_of_cancel = True
        caller = self.peer.member.name
        return RpcCancelledError(f"{self.function} was cancelled by {caller}")


# The job that this thread or task is working for.
served: ContextVar[Job | None] = ContextVar("served", default=None)
