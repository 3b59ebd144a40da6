"""Each build waits for the one that its thread asked the same worker for before it.

A constructor cannot wait instead: modules that are built with collectives, on several
workers, need all of those builds to be running.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from rpcbackends import rpc
from rpcbackends._scheduling.signals import shielded


class _Builds(threading.local):
    def __init__(self) -> None:
        self._running: dict[str, rpc.RRef[Any]] = {}

    def last_on(self, worker: str) -> rpc.RRef[Any] | None:
        return self._running.get(worker)

    @shielded
    def add(self, build: rpc.RRef[Any]) -> None:
        running, worker = self._running, build.owner_name()
        with _lock:
            running[worker] = build

        def forget(_: Any) -> None:
            with _lock:
                if running.get(worker) is build:
                    del running[worker]

        build._creation_future().add_own_callback(forget)

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        """For a build's own thread, which may be the one that asked for it."""
        outer, self._running = self._running, {}
        try:
            yield
        finally:
            self._running = outer


_lock = threading.RLock()
builds = _Builds()
