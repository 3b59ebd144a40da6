"""References to values that live on another worker."""

import functools
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import torch

from rpcbackends import autograd
from rpcbackends._cuda_sync import catch_up_streams, publish_streams
from rpcbackends._group.peer import Peer
from rpcbackends._protocol import messages
from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.futures import Future
from rpcbackends._runtime.loops import until_done
from rpcbackends._runtime.references import Handle
from rpcbackends._runtime.requests import Request, fetch_request
from rpcbackends._scheduling.outcome import Outcome
from rpcbackends._scheduling.signals import shielded
from rpcbackends._torch import never_compiled
from rpcbackends._wire.names import Reference
from rpcbackends.errors import (
    RpcError,
    RpcTimeoutError,
    SerializationError,
    WorkerLostError,
)
from rpcbackends.rpc.calls import Worker, make_request
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT, is_unset, seconds_for
from rpcbackends.rpc.workers import WorkerInfo, find_peer, info_of

T = TypeVar("T")


@never_compiled
def remote(
    to: Worker,
    func: Callable[..., T],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> "RRef[T]":
    """Start `func(*args, **kwargs)` on the worker `to`, which keeps the result.

    It takes the arguments of `rpc_async`, blocks as rarely, and returns an `RRef`. If
    the function fails, or has not ended within `timeout`, fetching the value raises
    that error. An error that nobody fetches is logged when the last RRef goes.
    """
    agent = current_agent()
    request = make_request(messages.Create, func, args, kwargs)
    peer = find_peer(agent, to)
    return wrap_handle(agent.calls.create(peer, request, seconds_for(agent, timeout)))


def wrap_handle(handle: Handle) -> "RRef[Any]":
    rref: RRef[Any] = object.__new__(RRef)
    rref._handle = handle
    return rref


class RRef(Reference, Generic[T]):
    """A remote reference: a handle to a value that stays on one worker, its owner.

    `remote` returns one, and `RRef(value)` refers to a value of this worker's. It can
    be passed in any call or result, and pickled in no other way. `await rref` is
    `to_here` for a coroutine.

    The owner frees the value within a few tens of milliseconds of the last reference
    anywhere being dropped, or of its holder being lost. If the owner is lost, every use
    raises `WorkerLostError`, even after another worker has taken its name.

    Args:
        value: The object to refer to, which is not copied.
        type_hint: Ignored. torch's signature has it for TorchScript.
    """

    def __init__(self, value: T, type_hint: Any = None) -> None:
        publish_streams(value)
        self._handle = current_agent().references.own(value)

    def owner(self) -> WorkerInfo:
        """Return the worker that holds the value."""
        return info_of(self._handle.owner)

    def owner_name(self) -> str:
        """Return the name of the worker that holds the value."""
        return self._handle.owner.name

    def is_owner(self) -> bool:
        """Say whether this worker holds the value."""
        return self._handle.value is not None

    def confirmed_by_owner(self) -> bool:
        """Say whether the owner has answered the `remote` call that returned this.

        A reference that was received, or that is on its owner, is always confirmed.
        """
        creation = self._handle.creation
        if creation is None or self.is_owner():
            return True
        return creation.done and creation.failure is None

    def local_value(self) -> T:
        """On the owner, wait for the value and return it, uncopied."""
        handle = self._handle
        if handle.value is None:
            # A worker that has taken the owner's name is not the owner.
            if (owner := self._owner_peer(self._agent())).why_lost is not None:
                raise owner.lost_error()
            raise RpcError(
                f"Can't call RRef.local_value() on a non-owner: the value is on "
                f"{handle.owner.name}, so use to_here()"
            )
        handle.value.wait()
        return _shared_value(handle.value)

    @never_compiled
    def to_here(self, timeout: float = UNSET_RPC_TIMEOUT) -> T:
        """Wait for the value and return a copy, or on the owner the value itself.

        It raises the error of the function that was to make the value, or the timeout
        of `remote`. Its own `timeout` is like that of `rpc_sync`.
        """
        handle = self._handle
        value, creation = handle.value, handle.creation
        if creation is not None and creation.failure is not None:
            raise creation.failure()
        if value is not None and value.done:
            return _shared_value(value)
        agent = self._agent()
        seconds = seconds_for(agent, timeout)
        # Without a timeout of its own, it gives up when `remote` does.
        limit = creation if is_unset(timeout) else None
        if value is None:
            peer, request = self._owner_peer(agent), fetch_request(handle.id)
            return agent.calls.call_and_wait(peer, request, seconds, limit)
        if not (limit or value).wait(seconds):
            raise RpcTimeoutError(
                f"RRef.to_here ran for more than set timeout ({seconds:g} s): "
                "it timed out waiting for the value to be made"
            )
        if limit is not None:
            limit.result()
        return _shared_value(value)

    def __await__(self) -> Generator[Any, None, T]:
        """Like `to_here`, without blocking the event loop."""
        handle = self._handle
        value, creation = handle.value, handle.creation
        if creation is not None:
            yield from until_done(creation).__await__()
            creation.result()
        if value is not None:
            yield from until_done(value).__await__()
            return _shared_value(value)
        agent = self._agent()
        peer, seconds = self._owner_peer(agent), seconds_for(agent, None)
        fetched = agent.calls.call(peer, fetch_request(handle.id), seconds)
        return (yield from fetched.__await__())

    def rpc_sync(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """Return a proxy whose methods run on the owner and return their results.

        For example, `rref.rpc_sync().append(1)` appends to a remote list.
        """
        return _Proxy(self, RRef._call_and_wait, timeout)

    def rpc_async(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """Return a proxy whose methods run on the owner and return futures."""
        return _Proxy(self, RRef._call, timeout)

    def remote(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """Return a proxy whose methods run on the owner and return RRefs."""
        return _Proxy(self, RRef._create, timeout)

    def backward(
        self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False
    ) -> None:
        """Run a backward pass from the value, which is a scalar tensor.

        Without a context it is an ordinary local one, which only the owner can run.
        """
        if self.is_owner():
            _backward(self, dist_autograd_ctx_id, retain_graph)
        elif dist_autograd_ctx_id == -1:
            raise RpcError(
                "User RRefs require 'dist_autograd_ctx_id' to be specified: only the "
                "owner can run a local backward pass"
            )
        else:
            arguments = (self, dist_autograd_ctx_id, retain_graph)
            self._call_and_wait(_backward, arguments, UNSET_RPC_TIMEOUT)

    def __repr__(self) -> str:
        creator, serial = self._handle.id
        return f"RRef(owner={self.owner_name()}, id={creator:x}.{serial})"

    def __reduce__(self) -> NoReturn:
        raise SerializationError(
            "an RRef can be pickled only as part of a call or its result, since the "
            "owner must count every copy"
        )

    def __copy__(self) -> "RRef[T]":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "RRef[T]":
        return self

    @shielded
    def _creation_future(self) -> Future[None]:
        """Return a future that ends with the `remote` call behind this reference."""
        future = self._agent().new_future()
        creation = self._handle.creation
        if creation is None:
            future.set_result(None)
        elif creation.done:
            future.settle(None, creation.failure)
        else:
            submit = self._agent().callbacks.submit
            creation.when_done(lambda: submit(future.settle, None, creation.failure))
        return future

    def _agent(self) -> Agent:
        if (why_closed := self._handle.references.why_closed) is not None:
            raise why_closed()
        return current_agent()

    def _owner_peer(self, agent: Agent) -> Peer:
        # By incarnation: a worker that has since taken the name is not the owner.
        owner = self._handle.owner
        if (peer := agent.directory.by_id.get(owner.incarnation)) is None:
            raise WorkerLostError(f"worker {owner.name!r} is gone", owner.name)
        return peer

    def _on_owner(
        self,
        message: type[messages.Request],
        function: Any,
        args: tuple[Any, ...],
        timeout: float,
    ) -> tuple[Peer, Request, float | None]:
        agent = self._agent()
        if isinstance(function, str):  # a method of the value
            name, layout = f"RRef.{function}", messages.Layout.RREF_METHOD
            request = Request(message, name, layout, args)
        else:
            request = make_request(message, function, args, None)
        return self._owner_peer(agent), request, seconds_for(agent, timeout)

    @never_compiled
    def _call_and_wait(
        self, function: Any, args: tuple[Any, ...], timeout: float
    ) -> Any:
        call = self._on_owner(messages.Call, function, args, timeout)
        limit = self._handle.creation if is_unset(timeout) else None
        return self._agent().calls.call_and_wait(*call, unless_failed=limit)

    @never_compiled
    def _call(
        self, function: Any, args: tuple[Any, ...], timeout: float
    ) -> Future[Any]:
        return self._agent().calls.call(
            *self._on_owner(messages.Call, function, args, timeout)
        )

    @never_compiled
    def _create(
        self, function: Any, args: tuple[Any, ...], timeout: float
    ) -> "RRef[Any]":
        call = self._on_owner(messages.Create, function, args, timeout)
        return wrap_handle(self._agent().calls.create(*call))


def _shared_value(value: Outcome) -> Any:
    catch_up_streams(result := value.result())
    return result


class _Proxy:
    def __init__(
        self, rref: RRef[Any], send: Callable[..., Any], timeout: float
    ) -> None:
        self.__send = functools.partial(send, rref, timeout=timeout)
        self.__rref = rref

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Any:
            return self.__send(name, (self.__rref, name, kwargs or None, *args))

        return method


def _backward(rref: RRef[Any], context_id: int, retain_graph: bool) -> None:
    root = rref.local_value()
    if not isinstance(root, torch.Tensor):
        raise RpcError(
            f"RRef should contain a tensor for .backward(), not {type(root).__name__}"
        )
    if context_id == -1:
        root.backward(retain_graph=retain_graph)
    else:
        autograd.backward(context_id, [root], retain_graph)
