"""Waits that a signal can interrupt, and that cost a pool none of its slots."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from rpcbackends._scheduling.signals import interruptible, shielded


class Pool(Protocol):
    def pause(self) -> None: ...

    def resume(self) -> None: ...


class _ThreadState(threading.local):
    pool: Pool | None = None
    is_waiting = False


this_thread = _ThreadState()


class blocking:
    """Wrap a wait, so that a pool thread lets another task run meanwhile."""

    __slots__ = ("_pool",)

    def __enter__(self) -> None:
        pool = self._pool = None if this_thread.is_waiting else this_thread.pool
        if pool is not None:
            this_thread.is_waiting = True
            pool.pause()

    def __exit__(self, *exception: object) -> None:
        if (pool := self._pool) is not None:
            pool.resume()
            this_thread.is_waiting = False


def new_alarm() -> threading.Lock:
    """Return a lock for one thread to `acquire` when another has released it."""
    alarm = threading.Lock()
    alarm.acquire()
    return alarm


def acquire(alarm: threading.Lock, timeout: float | None) -> bool:
    limit = -1 if timeout is None else min(timeout, threading.TIMEOUT_MAX)
    if this_thread.pool is None:
        return interruptible(alarm.acquire, True, limit)
    with blocking():
        return alarm.acquire(True, limit)


class Notifier:
    """A condition variable with no lock, so a signal handler can use it too."""

    __slots__ = ("alarms",)

    def __init__(self) -> None:
        self.alarms: dict[threading.Lock, bool] = {}

    def notify(self) -> None:
        """Have every waiter look again. Make the change first."""
        # Only those that wait now: one that is woken may be back before the next step.
        if self.alarms:
            for alarm in self.alarms.copy():
                if self.alarms.pop(alarm, False):  # or another thread took it
                    alarm.release()

    @shielded
    def wait_for(self, condition: Callable[[], Any], timeout: float | None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            alarm = new_alarm()
            self.alarms[alarm] = True
            try:
                if condition():
                    return True
                if (remaining := deadline - time.monotonic()) <= 0:
                    return False
                acquire(alarm, remaining)
            finally:
                self.alarms.pop(alarm, None)


class OpenWork:
    """All that a graceful shutdown must outlast.

    Work that begets more adds that before it ends, so this is never falsely empty.
    """

    __slots__ = ("_open", "add", "changed", "watchers")

    def __init__(self, changed: Notifier) -> None:
        self.changed = changed
        # Those that need to hear of its end. Each joins before it looks.
        self.watchers: set[object] = set()
        self._open: set[object] = set()
        self.add = self._open.add

    def __bool__(self) -> bool:
        return bool(self._open)

    def end(self, work: object) -> None:
        self._open.discard(work)
        if not self._open and self.watchers:
            self.changed.notify()
