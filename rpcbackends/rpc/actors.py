"""Objects that live on a worker and take their calls in order."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from rpcbackends._arguments import check_count
from rpcbackends._group.peer import Peer
from rpcbackends._protocol import messages
from rpcbackends._protocol.messages import ActorSpec, CallOptions
from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.calling.broadcasts import encode_for_each, private_copy_for
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.futures import Future, Guard
from rpcbackends._runtime.loops import is_on_a_loop
from rpcbackends._runtime.requests import Request, actor_request, new_tuple
from rpcbackends._scheduling.signals import interruptible, shielded
from rpcbackends._torch import never_compiled
from rpcbackends._wire.buffers import pool
from rpcbackends._wire.names import display_name
from rpcbackends._wire.values import Encoded
from rpcbackends.errors import WorkerLostError
from rpcbackends.rpc.calls import Worker, make_request
from rpcbackends.rpc.recovery import Recovery, WaitingCall
from rpcbackends.rpc.rref import RRef, wrap_handle
from rpcbackends.rpc.streams import LateStream, Stream, open_stream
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

    If the constructor fails, every call raises its error. The actor lives while any
    handle or call to it does, so one that keeps its own handle must be closed. It is
    not rebuilt if its worker is lost; `Pool.actors` makes actors that are.

    Each worker's calls start in the order that it made them, whatever their size and
    the `concurrency`. Calls from different workers interleave. Methods take part in
    their caller's autograd context, as plain calls do.

    With `concurrency=1`, the constructor and all methods run on one thread, and one
    call ends before the next starts, even across an `await`. A method marked
    `async_execution` ends when it returns its future. A mode that a plain method leaves
    on, such as `set_grad_enabled(False)`, stays on for that thread. If the class has an
    `async def` method, the thread runs an event loop, so no method can call
    `asyncio.run`.

    With a higher `concurrency`, plain methods run on that many threads, and `async def`
    ones on the actor's own event loop. So a method that touches asyncio's objects must
    be `async def`. Every thread starts with the grad mode and the CUDA device that the
    constructor left.

    A method that waits for a call to its own actor, which could never start, gets an
    `RpcError`, and that call is cancelled. A cycle through several actors, or such a
    wait in `torch.futures.wait_all` or `asyncio.gather`, ends only by its timeouts.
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


class _MethodCall(NamedTuple):
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    timeout: float
    encoded: Encoded | None = None  # the arguments, if they have been captured
    streams: bool = False
    closes: bool = False


class ActorHandle:
    """The way to call an actor, from `rpc.actor` or `Pool.actors`.

    - `handle.method(...)` queues a call, with its arguments as they are now, and
      returns a future. `handle(...)` does the same for `__call__`.
    - `handle.method.stream(...)` returns a `Stream` of what the method yields. That is
      one call until the generator ends, so to call the actor meanwhile, give it a
      `concurrency` above the number of its open streams.
    - `handle.method.remote(...)` returns an `RRef` to a copy of the result, which stays
      on the actor's worker. Another actor that is given the RRef fetches it directly.
    - `handle.method.options(timeout=...)` is the method with a timeout of its own,
      which includes the time in the queue. 0 means no limit.

    The default timeout of a queued call restarts whenever the actor starts a call. So
    it passes only if the actor starts none for `rpc_timeout` seconds (or up to 5%
    more), or if the call itself then runs for that long. A call whose timeout passes in
    the queue is dropped, and one that has started goes on.

    A handle can be sent in any call, and a `with` block closes the actor at its end.
    Names that start with an underscore are refused, and the actor's attributes can be
    neither read nor set.
    """

    def __init__(
        self,
        actor_ref: RRef[None],
        name: str,
        restarter: RRef[Any] | None = None,  # a pool's, which replaces a lost actor
        holder: messages.Id | None = None,
        is_loss_known: bool | None = None,  # None except in a copy
    ) -> None:
        self._first_ref = actor_ref
        self._name = name
        self._identity = (restarter or actor_ref)._handle.id
        self._recovery = None
        if restarter is not None:
            self._recovery = Recovery(name, actor_ref, restarter, holder, is_loss_known)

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
        """End the actor after this worker's earlier calls, and return a future of that.

        Its streams are cancelled at once, and later calls raise. If its class has a
        `close` method, that runs last.
        """
        closing = _MethodCall("close", (), {}, UNSET_RPC_TIMEOUT, closes=True)
        return self._call(closing)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        closed = self.close()
        if kind is None:
            closed.wait()

    def __repr__(self) -> str:
        return f"ActorHandle({self._name} on {self._actor_ref.owner_name()})"

    def __reduce__(self) -> tuple[Any, ...]:
        if (recovery := self._recovery) is None:
            return ActorHandle, (self._actor_ref, self._name)
        state = recovery.restarter, *recovery.for_a_copy()
        return ActorHandle, (self._actor_ref, self._name, *state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _actor_ref(self) -> RRef[None]:
        if (recovery := self._recovery) is None:
            return self._first_ref
        return (recovery.being_restored() or recovery).actor_ref

    def _is_reachable(self) -> bool:
        actor_ref = self._actor_ref
        return actor_ref._agent().directory.is_alive(
            actor_ref._handle.owner.incarnation
        )

    def _wake(self) -> bool:
        """Say whether a call would be answered soon. If not, have the actor rebuilt."""
        if (recovery := self._recovery) is None:
            return self._is_reachable()
        return recovery.wake(self._first_ref._agent())

    def _is_empty(self) -> bool:
        return self._recovery is not None and self._recovery.is_empty

    def _may_have_state(self, beyond: str) -> bool:
        return self._recovery is not None and bool(self._recovery.methods - {beyond})

    def _may_return(self) -> bool:
        return self._recovery is not None and not self._recovery.is_gone

    # Each kind of call starts at once, or else waits for a pool's actor to be rebuilt.

    @shielded
    def _call(self, call: _MethodCall) -> Future[Any]:
        if (recovery := self._recovery) is None:
            return self._start_call(call)
        if restoring := recovery.being_restored():
            restoring.calls.append(future := self._start_call(call))
            return future
        if waiting := self._wait_if_lost(self._start_call, call):
            return waiting.as_future()
        return self._start_call(call)

    @shielded
    def _stream(self, call: _MethodCall) -> Stream[Any]:
        if waiting := self._wait_if_lost(self._start_stream, call):
            return LateStream(waiting.outcome)
        return self._start_stream(call)

    @shielded
    def _remote(self, call: _MethodCall) -> RRef[Any]:
        if (recovery := self._recovery) is not None and is_on_a_loop():
            agent = self._first_ref._agent()
            if not (recovery.is_ready(agent) or recovery.being_restored()):
                recovery.refuse_to_wait(agent)
        if waiting := self._wait_if_lost(self._start_remote, call):
            waiting.outcome.wait()  # an RRef must know its owner
            return waiting.outcome.result()
        rref = self._start_remote(call)
        if recovery is not None and (restoring := recovery.being_restored()):
            restoring.calls.append(rref._creation_future())
        return rref

    def _wait_if_lost(
        self, start: Callable[[_MethodCall], Any], call: _MethodCall
    ) -> WaitingCall | None:
        if (recovery := self._recovery) is None:
            return None
        agent, worker = self._first_ref._agent(), self._first_ref._handle.owner.name
        if recovery.is_ready(agent) or recovery.being_restored():
            return None
        if call.closes and not recovery.is_recovering:  # no actor is built to be closed
            return None
        seconds = seconds_for(agent, call.timeout)
        if call.encoded is None:
            value, devices = _value_of(call), agent.device_maps.forward.get(worker)
            encoded = interruptible(Encoded, value, pool.allocate, devices)
            call = call._replace(encoded=encoded)
        what = f"{self._name}.{call.method}"
        waiting = WaitingCall(agent, what, functools.partial(start, call))
        if seconds is not None:
            waiting.time_out_after(seconds, worker)
        recovery.wait_in_line(agent, waiting)
        return waiting

    def _start_call(self, call: _MethodCall) -> Future[Any]:
        if call.closes and self._recovery is not None:
            self._recovery.disable()
        try:
            agent, peer, request, guard = self._prepare(call)
        except WorkerLostError as error:
            failed = current_agent().new_future()
            failed.set_exception(error)
            return failed
        return agent.calls.call(peer, request, seconds_for(agent, call.timeout), guard)

    def _start_stream(self, call: _MethodCall) -> Stream[Any]:
        agent, peer, request, guard = self._prepare(call)
        return open_stream(agent, peer, request, call.timeout, guard)

    def _start_remote(self, call: _MethodCall) -> RRef[Any]:
        agent, peer, request, _ = self._prepare(call)
        request, seconds = request._replace(message=messages.Create), call.timeout
        return wrap_handle(
            agent.calls.create(peer, request, seconds_for(agent, seconds))
        )

    def _prepare(self, call: _MethodCall) -> tuple[Agent, Peer, Request, Guard | None]:
        method, args, kwargs, timeout, encoded, streams, closes = call
        actor_ref, recovery = self._actor_ref, self._recovery
        agent = actor_ref._agent()
        id, peer = actor_ref._handle.id, actor_ref._owner_peer(agent)
        expires = not (closes or streams)
        fields = expires, streams, id, 0, None, closes, is_unset(timeout)
        name, options = f"{self._name}.{method}", new_tuple(CallOptions, fields)
        guard = agent.actors.guard_for(id) if peer is agent.router.myself else None
        if recovery is not None:
            recovery.methods.add(method)
        if encoded is not None:  # sending adds the actor's own RRef to it
            encoded = copy.copy(private_copy_for(peer, encoded))
            encoded.references = list(encoded.references)
        witness = recovery.witness(agent, actor_ref) if recovery else None
        request = actor_request(
            name, args, kwargs, options, actor_ref, encoded, witness
        )
        return agent, peer, request, guard


def _value_of(call: _MethodCall) -> Any:
    return (call.args, call.kwargs) if call.kwargs else call.args


@never_compiled
@shielded
def call_each(
    handles: list[ActorHandle],
    method: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    timeout: float,
) -> list[Future[Any]]:
    """Call a method of several actors, with arguments that are captured once."""
    agent, call = current_agent(), _MethodCall(method, args, kwargs, timeout)
    if method == "close":
        return [handle.close() for handle in handles]
    owners = [handle._actor_ref._handle.owner.incarnation for handle in handles]
    peers = [agent.directory.by_id.get(owner) for owner in owners]
    known = [peer for peer in peers if peer is not None]
    encodings = encode_for_each(known, _value_of(call), agent.device_maps)
    return [
        handle._call(call._replace(encoded=encodings[peer] if peer else None))
        for handle, peer in zip(handles, peers, strict=True)
    ]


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
        fields = self._name, args, kwargs, self._timeout, None, False, False
        return self._handle._call(new_tuple(_MethodCall, fields))

    @never_compiled
    def remote(self, /, *args: Any, **kwargs: Any) -> RRef[Any]:
        """Queue the call, and return an RRef to a copy of its result, kept there."""
        return self._handle._remote(
            _MethodCall(self._name, args, kwargs, self._timeout)
        )

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Iterate over what the method yields. It is one call, until it ends."""
        call = _MethodCall(self._name, args, kwargs, self._timeout, streams=True)
        return self._handle._stream(call)

    def options(self, *, timeout: float) -> "ActorMethod":
        """Return the method with a timeout that includes its time in the queue.

        0 is no limit. The default, `rpc_timeout`, restarts whenever the actor starts a
        call, so that a long queue alone times nothing out.
        """
        return ActorMethod(self._handle, self._name, timeout)

    def __repr__(self) -> str:
        return f"{self._handle!r}.{self._name}"


def has_methods(handle: ActorHandle, *names: str) -> bool:
    """Ask the actor's worker, not the actor, which may be busy for good."""
    actor_ref = handle._actor_ref
    return actor_ref._call(_has_methods, (actor_ref, names), 0).wait()


def _has_methods(actor_ref: RRef[None], names: Sequence[str]) -> bool:
    actor_ref.local_value()  # waits for the constructor
    instance = current_agent().actors.instance_of(actor_ref._handle.id)
    return all(callable(getattr(instance, name, None)) for name in names)
