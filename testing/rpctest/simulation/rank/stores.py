"""Stands in for `TCPStore` and `FileStore`, whose keys the conductor then holds."""

import functools
import itertools
import math
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from rpctest.simulation.group_messages import StoreFailure, StoreReply, StoreRequest
from rpctest.simulation.rank.scheduler import Scheduler, Waiters, here, required
from rpctest.simulation.rank.sites import Zone, callers_site, zones

_WORKERS_KEY = "init/"
_ERRORS = {
    StoreFailure.TIMEOUT: dist.DistStoreError,
    StoreFailure.NETWORK: dist.DistNetworkError,
    StoreFailure.REFUSED: ValueError,
}


class _Client:
    def __init__(self, scheduler: Scheduler) -> None:
        # torch's C++ holds a store without keeping its Python half alive.
        self.stores: list[Store] = []
        self._scheduler = scheduler
        self._ids = itertools.count()
        self._replies: dict[int, StoreReply] = {}
        self._answered = Waiters()
        scheduler.handlers[StoreReply] = self._on_reply

    def ask(self, store: int | None, name: str, args: Any, timeout: timedelta) -> Any:
        __tracebackhide__ = True
        id, seconds = next(self._ids), timeout.total_seconds() or math.inf
        self._scheduler.send(
            StoreRequest(id, store, name, args, seconds, callers_site())
        )
        self._answered.wait_for(lambda: id in self._replies, None, "a store")
        _, value, failure = self._replies.pop(id)
        if failure is not None:
            raise _ERRORS[failure](value)
        return value

    def _on_reply(self, reply: StoreReply) -> None:
        self._replies[reply.id] = reply
        self._answered.wake_all()


@functools.cache
def _client() -> _Client:
    return _Client(required())


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class Store(dist.Store):
    real: Any
    timeout: timedelta
    address: str | int  # a path, or a port

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # rpcbackends only polls its rendezvous file, which needs no stand-in.
        is_runtimes = zones[sys._getframe(1).f_code.co_filename] is Zone.RUNTIME
        if here() is None or is_runtimes:
            return cls.real(*args, **kwargs)
        return super().__new__(cls)

    def _open(self, operation: str, *args: Any) -> None:
        _client().stores.append(self)
        self._number, self.address = _client().ask(None, operation, args, self.timeout)

    def _ask(self, operation: str, *args: Any, timeout: timedelta | None = None) -> Any:
        __tracebackhide__ = True
        timeout = self.timeout if timeout is None else timeout
        return _client().ask(self._number, operation, args, timeout)

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", [key], [_bytes(value)])

    def multi_set(self, keys: Sequence[str], values: Sequence[str | bytes]) -> None:
        if len(keys) != len(values):
            raise ValueError("multi_set needs as many values as keys")
        self._ask("set", list(keys), list(map(_bytes, values)))

    def get(self, key: str) -> bytes:
        return self._ask("get", [key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return self._ask("get", list(keys))

    def add(self, key: str, value: int) -> int:
        return self._ask("add", key, value)

    def append(self, key: str, value: str | bytes) -> None:
        self._ask("append", key, _bytes(value))

    def compare_set(
        self, key: str, expected_value: str | bytes, desired_value: str | bytes
    ) -> bytes:
        return self._ask(
            "compare_set", key, *map(_bytes, (expected_value, desired_value))
        )

    def check(self, keys: Sequence[str]) -> bool:
        return self._ask("check", list(keys))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._ask("wait", list(keys), timeout=timeout)

    def delete_key(self, key: str) -> bool:
        return self._ask("delete_key", key)

    def list_keys(self) -> list[str]:
        return self._ask("list_keys")

    def num_keys(self) -> int:
        return len(self.list_keys())

    def queue_push(self, key: str, value: str | bytes) -> None:
        self._ask("queue_push", key, _bytes(value))

    def queue_pop(self, key: str, block: bool = True) -> bytes:
        if (value := self._ask("queue_pop", key, block)) is None:
            raise dist.QueueEmptyError("queue is empty")
        return value

    def queue_len(self, key: str) -> int:
        return self._ask("queue_len", key)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "Store":
        return self

    deleteKey, getNumKeys = delete_key, num_keys  # as C++ calls them


class FileStore(Store):
    real = dist.FileStore

    def __init__(self, file_name: str, world_size: int = -1) -> None:
        super().__init__()
        self.path = file_name
        self._open("open", os.path.abspath(file_name))


class TCPStore(Store):
    """All ranks are on one host, so the port alone is its address."""

    real = dist.TCPStore

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: timedelta = timedelta(seconds=300),
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        master_listen_fd: int | None = None,
        use_libuv: bool = True,
    ) -> None:
        super().__init__()
        self.set_timeout(timeout)
        if is_master:
            self._open("serve", port, multi_tenant)
        else:
            self._open("connect", port)
        self.host, self.port, self.libuvBackend = host_name, self.address, use_libuv
        if wait_for_workers:
            self.add(_WORKERS_KEY, 1)
            if is_master and (world_size or 0) > 0:
                self._ask("wait_for_count", _WORKERS_KEY, world_size)


def address_of(store: Any) -> str | int | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.address if isinstance(store, Store) else None


def install() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.distributed"):
            for kind in (FileStore, TCPStore):
                if vars(module).get(kind.__name__) is kind.real:
                    setattr(module, kind.__name__, kind)
