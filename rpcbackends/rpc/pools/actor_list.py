"""The handles that `pool.actors` returns, and calls to all or any of them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rpcbackends._runtime.futures import Future
from rpcbackends.rpc.actors import ActorHandle, call_each
from rpcbackends.rpc.pools import maps
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT


class ActorList(list[ActorHandle]):
    """A list of actors' handles, which can call all of them or whichever is free.

    `Pool.actors` returns one, and a slice of it is an `ActorList` too.

    Args:
        handles: Any handles.
        concurrency: How many items `map` gives to each actor at a time.
    """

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
        """`actors.all.method(...)` calls each actor, and returns a list of futures.

        The arguments are encoded once, as by `broadcast`. To give a timeout, write
        `actors.all.method.options(timeout=...)(...)`.
        """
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
        """Like `Pool.map`, but call the named method of whichever actor is free.

        An actor whose worker is lost gets no items until it has been rebuilt, or for 60
        s if that fails. Retries hide no loss of state: a rebuilt actor takes items
        again only if it has an `on_restart`, or if this method is all that it was ever
        asked for. Otherwise the map goes on without it.

        Raises:
            ActorRestartedError: Every actor that is left has lost its state.
        """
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
