"""The one hook by which autograd, profilers and tracers take part in calls."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import torch

from rpcbackends._protocol.frames import Kind
from rpcbackends._protocol.members import Member
from rpcbackends._runtime.references import Handle
from rpcbackends._wire.names import Reference

# Is given the step that it surrounds, then the step's arguments, of which the first is
# the job. It returns what that step would.
Interceptor = Callable[..., Any]


class CallSite(NamedTuple):
    """One call, as either of its two sides sees it."""

    kind: Kind  # CALL, REMOTE or FETCH
    peer: Member  # the other side; this worker itself in a call to self
    function: str  # a name to show
    # On the caller's side only: the function itself, and whether it waits at once.
    target: Any = None
    blocking: bool = False


class CallHook:
    """One extension's state on one side of one call.

    The caller packs the request, then unpacks a successful reply. The callee
    unpacks the request, runs the function in `scope`, then packs a successful reply.
    """

    def pack(self, tensors: list[torch.Tensor]) -> Any:
        """Return plain data to go with a message that holds these distinct tensors.

        They are the sender's own objects, still attached to their graphs.
        """
        return None

    def unpack(self, header: Any, tensors: list[torch.Tensor]) -> None:
        """Take what the other side packed. Never runs on a reader thread.

        The tensors are new leaves, in the sender's order, with its `requires_grad`.
        The message's value is built from what the list holds afterwards.
        """

    def scope(self) -> AbstractContextManager[Any]:
        """Return the context in which the callee runs the function."""
        return contextlib.nullcontext()

    def finish(self) -> None:
        """Runs once when this side is done with the call, whatever the outcome."""


class Extension:
    """A layer above the runtime. Each agent makes one of each, given that agent."""

    key: ClassVar[str]  # names its headers on the wire

    # Surrounds each served call, from the decoding of its arguments on.
    around_call: Interceptor | None = None
    # Surrounds each served function alone, within the scopes of the call's hooks.
    around_function: Interceptor | None = None
    # Makes the RRefs that arrive, in place of the usual class.
    make_rref: Callable[[Handle], Reference] | None = None

    def start_call(self, site: CallSite) -> CallHook | None:
        """Join a call that this thread is making, or return None. Keep it fast."""
        return None

    def serve_call(self, site: CallSite, header: Any) -> CallHook:
        """Join the callee's side of a call whose request carries our header."""
        return CallHook()

    def bind(self, callback: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a future's callback so that it runs with this thread's state."""
        return callback

    def on_member_lost(self, member: Member) -> None:
        """Drop what involves a worker that died or left. Must not block."""

    def on_graceful_shutdown(self) -> None:
        """End what only this thread could finish: it may be in a signal handler."""

    def counters(self) -> dict[str, int]:
        """Return this extension's part of the debug counters."""
        return {}

    def close(self) -> None:
        """The agent is stopping: fail whatever still waits, and end any thread."""
