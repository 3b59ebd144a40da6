"""Waits that a signal can interrupt, and that cost a pool none of its slots."""

import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from rpcbackends._scheduling.signals import interruptible, shielded

T = TypeVar("T")

# Python runs signal handlers on the main thread, between its steps. A signal that comes
# just as that thread goes to sleep, or that another thread takes, does not wake it. So
# the main thread sleeps in slices. They grow with the wait, since it is the start of
# one that such a signal tends to meet, and since a simulated hour must stay cheap.
_FIRST_SLICE_SECONDS, _SLICE_GROWTH = 0.25, 1.5


class Pool(Protocol):
    """What a thread pool is told when one of its threads starts and stops waiting."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class NoPool:
    """The pool of a runtime thread that no other can stand in for while it waits."""

    def pause(self) -> None:
        return

    def resume(self) -> None:
        return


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


def new_wakeup_lock() -> threading.Lock:
    """Return a held lock. One thread waits to `acquire` it; another releases it."""
    wakeup = threading.Lock()
    wakeup.acquire()
    return wakeup


def wait_with(wait: Callable[[float | None], bool], timeout: float | None) -> bool:
    """Call a function like `Event.wait`, so that signals are handled meanwhile."""
    if threading.get_ident() != threading.main_thread().ident:
        with blocking():
            return wait(timeout and min(timeout, threading.TIMEOUT_MAX))
    remaining = math.inf if timeout is None else timeout
    deadline, seconds = time.monotonic() + remaining, _FIRST_SLICE_SECONDS
    while not interruptible(wait, min(remaining, seconds)):
        if (remaining := deadline - time.monotonic()) <= 0:
            return False
        seconds = min(seconds * _SLICE_GROWTH, threading.TIMEOUT_MAX)
    return True


def acquire(wakeup: threading.Lock, timeout: float | None) -> bool:
    """Take a wakeup lock. Return False if the timeout came first."""
    return wait_with(lambda s: wakeup.acquire(True, -1 if s is None else s), timeout)


def take(items: queue.SimpleQueue[T], timeout: float | None = None) -> T:
    """Return the next item. Raise `queue.Empty` if the timeout came first."""
    taken: list[T] = []

    def get(seconds: float | None) -> bool:
        try:
            taken.append(items.get(True, seconds))
        except queue.Empty:
            return False
        return True

    if not wait_with(get, timeout):
        raise queue.Empty
    return taken.pop()


class Notifier:
    """A condition variable with no lock, so a signal handler can use it too."""

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: dict[threading.Lock, bool] = {}

    def notify(self) -> None:
        """Have every waiter look again. Make the change first."""
        # Only those that wait now: one that is woken may be back before the next step.
        if self.waiters:
            for wakeup in self.waiters.copy():
                if self.waiters.pop(wakeup, False):  # or another thread took it
                    wakeup.release()

    @shielded
    def wait_for(self, condition: Callable[[], Any], timeout: float | None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            wakeup = new_wakeup_lock()
            self.waiters[wakeup] = True
            try:
                if condition():
                    return True
                if (remaining := deadline - time.monotonic()) <= 0:
                    return False
                acquire(wakeup, remaining)
            finally:
                self.waiters.pop(wakeup, None)


class OpenWork:
    """Everything that a graceful shutdown must wait for. Any thread may use it.

    Work that leads to more work adds that before it ends itself, so this is never
    falsely empty. Work that might never end is held only until a deadline.
    """

    __slots__ = ("changed", "deadlines", "watchers")

    def __init__(self, changed: Notifier) -> None:
        self.changed = changed
        # Whoever needs `changed` to be notified. Each joins before it looks.
        self.watchers: set[object] = set()
        self.deadlines: dict[object, float] = {}  # one dict, so one look sees all

    def __bool__(self) -> bool:
        return max(self.deadlines.values(), default=-math.inf) > time.monotonic()

    def hold_until(self, work: object, deadline: float = math.inf) -> None:
        """Add work, or change its deadline."""
        self.deadlines[work] = deadline
        if self.watchers and math.inf not in self.deadlines.values():
            self.changed.notify()

    def end(self, work: object) -> None:
        self.deadlines.pop(work, None)
        if self.watchers and math.inf not in self.deadlines.values():
            self.changed.notify()

    def lapses_at(self) -> float:
        """Return the future time at which deadlines alone empty this, or infinity."""
        last = max(self.deadlines.values(), default=-math.inf)
        return last if last > time.monotonic() else math.inf
