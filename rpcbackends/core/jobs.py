"""A request on its callee, from its arrival to its answer."""

import time
from typing import Any, NamedTuple

from rpcbackends.core.extensions import CallHook
from rpcbackends.mesh.peer import Peer
from rpcbackends.protocol.messages import Request
from rpcbackends.scheduling.outcome import Outcome
from rpcbackends.wire.values import Payload

# torch's own marker, so that functions decorated by either work here.
RETURNS_FUTURE = "_wrapped_async_rpc_function"


class Deferred(NamedTuple):
    """A function returns this to have the future's value sent in its place."""

    future: Any


class Job:
    __slots__ = (
        "failed",
        "hooks",
        "payload",
        "peer",
        "request",
        "size",
        "started",
        "value",
    )

    value: Outcome  # that `remote` fills, or that `to_here` reads

    def __init__(self, peer: Peer, request: Request, payload: Payload) -> None:
        self.peer = peer
        self.request = request
        self.payload = payload
        self.size = payload.size
        self.failed = False
        self.hooks: dict[str, CallHook] = {}
        self.started = time.monotonic()

    @property
    def function(self) -> str:
        return self.request.function
