"""Objects that live on a worker and take their calls in order."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from rpcbackends._arguments import check_count
from rpcbackends._group.peer import Peer
from rpcbackends._protocol import messages
from rpcbackends._protocol.messages import ActorSpec, CallOptions
from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.futures import Future, Guard
from rpcbackends._runtime.requests import Request, actor_request, new_tuple
from rpcbackends._scheduling.signals import shielded
from rpcbackends._torch import never_compiled
from rpcbackends._wire.names import display_name
from rpcbackends.errors import RpcTimeoutError, WorkerLostError
from rpcbackends.rpc.calls import Worker, make_request
from rpcbackends.rpc.rref import RRef, wrap_handle
from rpcbackends.rpc.streams import Stream, open_stream
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT, is_unset, seconds_for
from rpcbackends.rpc.workers import find_peer


def actor(
    to: Worker,
    cls: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    concurrency: int = 1,
) -> "ActorHandle":
    """Make `cls(*args, **kwargs)` on the worker `to`, and return a handle at once.

    The actor runs `concurrency` calls at a time, and starts each caller's in the
    order made. If the constructor fails, every call raises its error.
    """
    return ActorHandle(build(to, cls, args, kwargs, concurrency), display_name(cls))


def build(to: Worker, cls: Any, args: Any, kwargs: Any, concurrency: int) -> RRef[None]:
    """Start to make an actor, and return the RRef by which it is known."""
    agent = current_agent()
    check_count("concurrency", concurrency, 1)
    if not callable(cls):
        raise TypeError(f"an actor is made from a class, not from {cls!r}")
    options = CallOptions(actor_spec=ActorSpec(concurrency, _async_methods(cls)))
    request = make_request(messages.Create, cls, args, kwargs)._replace(options=options)
    # A constructor may load a model, so only the calls that wait for it time out.
    return wrap_handle(agent.calls.create(find_peer(agent, to), request, None))


def _async_methods(cls: Any) -> tuple[str, ...]:
    def is_async(member: Any) -> bool:
        function = member
        if isinstance(member, staticmethod | classmethod):
            function = member.__func__
        return inspect.isfunction(function) and any(
            inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f)
            for f in (function, inspect.unwrap(function))
        )

    return tuple(name for name, _ in inspect.getmembers_static(cls, is_async))


class ActorHandle:
    """Each attribute is a method of the actor. A handle can be sent in any call."""

    def __init__(
        self, actor_ref: RRef[None], name: str, restarter: RRef[Any] | None = None
    ) -> None:
        self._actor_ref = actor_ref
        self._name = name
        self._restarter = restarter  # a pool's, which replaces a lost actor

    def __getattr__(self, name: str) -> "ActorMethod":
        if name.startswith("_"):  # which notebooks, copy and pickle all probe for
            raise AttributeError(
                f"{name!r} starts with an underscore, so a handle does not call it"
            )
        return ActorMethod(self, name, UNSET_RPC_TIMEOUT)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError(
                f"a handle cannot set {name!r} on its actor: give the actor a method "
                "that does"
            )
        super().__setattr__(name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        return ActorMethod(self, "__call__", UNSET_RPC_TIMEOUT)(*args, **kwargs)

    def close(self) -> Future[Any]:
        """End the actor after this worker's earlier calls. Later ones raise.

        Its streams are cancelled. If its class has a `close` method, that runs last.
        """
        return self._call("close", (), {}, UNSET_RPC_TIMEOUT, closes=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        closed = self.close()
        if kind is None:
            closed.wait()

    def __repr__(self) -> str:
        return f"ActorHandle({self._name} on {self._actor_ref.owner_name()})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self._actor_ref, self._name, self._restarter)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> messages.Id:
        return (self._restarter or self._actor_ref)._handle.id

    def _prepare(
        self,
        method: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        timeout: float,
        streams: bool = False,
        closes: bool = False,
    ) -> tuple[Agent, Peer, Request, Guard | None]:
        actor_ref = self._actor_ref
        agent = actor_ref._agent()
        if self._restarter is not None:
            actor_ref = self._current_ref(agent, self._restarter, timeout, closes)
        id, peer = actor_ref._handle.id, actor_ref._owner_peer(agent)
        expires = not (closes or streams)
        fields = expires, streams, id, 0, None, closes, is_unset(timeout)
        name, options = f"{self._name}.{method}", new_tuple(CallOptions, fields)
        guard = agent.actors.guard_for(id) if peer is agent.router.myself else None
        return agent, peer, actor_request(name, args, kwargs, options, actor_ref), guard

    def _current_ref(
        self, agent: Agent, restarter: RRef[Any], timeout: float, closes: bool
    ) -> RRef[None]:
        """Return a pool's actor, or its replacement if its worker has been lost."""
        actor_ref = self._actor_ref
        if closes:
            restarter.rpc_sync(timeout).disable()
        if not agent.directory.is_alive(actor_ref._handle.owner.incarnation):
            try:
                self._actor_ref = actor_ref = restarter.rpc_sync(
                    timeout
                ).replacement_for(actor_ref)
            except RpcTimeoutError as error:
                raise RpcTimeoutError(
                    f"a call to {self._name} timed out while {actor_ref.owner_name()} "
                    "was being replaced"
                ) from error
        return actor_ref

    @shielded
    def _call(
        self,
        method: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        timeout: float,
        closes: bool = False,
    ) -> Future[Any]:
        try:
            agent, peer, request, guard = self._prepare(
                method, args, kwargs, timeout, False, closes
            )
        except (WorkerLostError, RpcTimeoutError) as error:
            failed = current_agent().new_future()
            failed.set_exception(error)
            return failed
        return agent.calls.call(peer, request, seconds_for(agent, timeout), guard)


class ActorMethod:
    """One method of an actor, as `handle.method` gives it."""

    __slots__ = ("_handle", "_name", "_timeout")

    def __init__(self, handle: ActorHandle, name: str, timeout: float) -> None:
        self._handle = handle
        self._name = name
        self._timeout = timeout

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue the call, with its arguments as they are now, and return a future."""
        return self._handle._call(self._name, args, kwargs, self._timeout)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Iterate over what the method yields. It is one call, until it ends."""
        timeout = self._timeout
        agent, peer, request, guard = self._handle._prepare(
            self._name, args, kwargs, timeout, streams=True
        )
        return open_stream(agent, peer, request, timeout, guard)

    def options(self, *, timeout: float) -> "ActorMethod":
        """Return the method with a timeout that includes its time in the queue.

        0 is no limit. The default, `rpc_timeout`, restarts whenever the actor starts a
        call, so that a long queue alone times nothing out.
        """
        return ActorMethod(self._handle, self._name, timeout)

    def __repr__(self) -> str:
        return f"{self._handle!r}.{self._name}"
