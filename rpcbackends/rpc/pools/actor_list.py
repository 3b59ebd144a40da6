"""The handles that `pool.actors` returns, and calls to all or any of them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rpcbackends._runtime.futures import Future
from rpcbackends.rpc.actors import ActorHandle, call_each
from rpcbackends.rpc.pools import maps
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT


class ActorList(list[ActorHandle]):
    """A list of handles. A slice of it is an `ActorList` too."""

    def __init__(
        self, handles: Iterable[ActorHandle] = (), concurrency: int = 1
    ) -> None:
        super().__init__(handles)
        self._concurrency = concurrency

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return ActorList(found, self._concurrency) if type(index) is slice else found

    @property
    def all(self) -> "_Everyone":
        """`actors.all.method(...)` calls each actor, and returns a list of futures."""
        return _Everyone(list(self))

    def map(
        self,
        method: str,
        items: Iterable[Any],
        *,
        retries: int = 0,
        timeout: float = UNSET_RPC_TIMEOUT,
        progress: bool = True,
    ) -> Iterator[Any]:
        """Like `Pool.map`, with a method of whichever actor is free."""
        if not isinstance(method, str):
            raise TypeError(f"give the method's name, not {method!r}")
        if not self:
            raise ValueError("there is no actor to map over")
        lanes = maps.ActorLanes(list(self), method, self._concurrency, timeout, retries)
        return maps.start(lanes, items, retries, progress)


class _Everyone:
    def __init__(self, handles: list[ActorHandle]) -> None:
        self._handles = handles

    def __getattr__(self, name: str) -> "_EveryonesMethod":
        if name.startswith("_"):
            raise AttributeError(
                f"{name!r} starts with an underscore, so is not called"
            )
        return _EveryonesMethod(functools.partial(call_each, self._handles, name))


class _EveryonesMethod:
    def __init__(
        self, call: Callable[..., list[Future[Any]]], timeout: float = UNSET_RPC_TIMEOUT
    ) -> None:
        self._call = call
        self._timeout = timeout

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Future[Any]]:
        return self._call(args, kwargs, self._timeout)

    def options(self, *, timeout: float) -> "_EveryonesMethod":
        return _EveryonesMethod(self._call, timeout)
