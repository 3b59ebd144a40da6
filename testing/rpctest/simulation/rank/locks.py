"""The locks and the queue that Python builds its other waits on."""

import _thread
import collections
import functools
import queue
import sys
import threading
import time
import types
from typing import Any

from rpctest.simulation import turns
from rpctest.simulation.choices import Point
from rpctest.simulation.rank.scheduler import Scheduler, Task, Waiters, here
from rpctest.simulation.rank.sites import Zone, nearest, site_of

_POLL_SECONDS = 0.001


class Lock:
    """A `threading.Lock`. Outside a simulation it is just the real one inside it."""

    __slots__ = ("__weakref__", "_real", "_waiters", "holder", "is_owned")

    def __init__(self) -> None:
        self._at_fork_reinit()

    def _at_fork_reinit(self) -> None:
        self._real = _thread.allocate_lock()
        self._waiters: Waiters | None = None
        self.holder: Task | None = None
        # Whether only its holder will release it, unlike a lock used as a signal.
        self.is_owned = False

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        scheduler = here()
        if scheduler is None:
            return self._real.acquire(blocking, timeout)
        if timeout != -1:
            _thread.allocate_lock().acquire(blocking, timeout)  # checks the arguments
        scheduler.step_at_lock(sys._getframe(1))
        if not self._real.acquire(False) and not (
            blocking and self._wait(scheduler, None if timeout == -1 else timeout)
        ):
            return False
        self.holder = scheduler.running
        return True

    def _wait(self, scheduler: Scheduler, timeout: float | None) -> bool:
        if self.is_owned:
            frame = nearest(sys._getframe(), Zone.TESTS, Zone.RUNTIME)
            if frame and frame is nearest(frame, Zone.TESTS):
                holder = self.holder.name if self.holder else "another thread"
                verb = f"waits for a lock of {holder}, in"
                scheduler.note(verb, site_of(frame, Point.LOCK))
            if timeout is None and self._leads_back_to(scheduler.running):
                scheduler.send(turns.LockCycle())
        self._waiters = self._waiters or Waiters()
        attempt = functools.partial(self._real.acquire, False)
        return self._waiters.wait_for(attempt, timeout, self)

    def _leads_back_to(self, task: Task) -> bool:
        lock: object = self
        seen = set()
        while isinstance(lock, Lock) and lock.is_owned and lock.holder not in seen:
            if lock.holder is None or lock.holder is task:
                return lock.holder is task
            seen.add(lock.holder)
            lock = lock.holder.awaited
        return False

    def release(self) -> None:
        self._real.release()
        self.holder = None
        if self._waiters:
            self._waiters.wake_all()

    def locked(self) -> bool:
        return self._real.locked()

    def __enter__(self) -> bool:
        self.acquire()
        self.is_owned = True
        return True

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __reduce__(self) -> Any:
        return self._real.__reduce_ex__(2)  # fails as a real lock does


class RLock(threading._PyRLock):  # type: ignore[name-defined]
    def __init__(self) -> None:
        super().__init__()
        self._block = Lock()  # `threading` may not have been taken over yet
        self._block.is_owned = True

    def __reduce__(self) -> Any:
        raise TypeError("cannot pickle '_thread.RLock' object")


class SimpleQueue:
    """A `queue.SimpleQueue`. As in the real one, `put` is safe in a finalizer."""

    def __init__(self) -> None:
        self._items: collections.deque[Any] = collections.deque()
        self._waiters = Waiters()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        self._items.append(item)
        self._waiters.wake_all()

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if block and timeout is not None and timeout < 0:
            raise ValueError("'timeout' must be a non-negative number")
        if scheduler := here():
            scheduler.step_at_lock(sys._getframe(1))
            self._waiters.wait_for(self.qsize, timeout if block else 0)
        elif block:
            self._poll(timeout)
        try:
            return self._items.popleft()
        except IndexError:
            raise queue.Empty from None

    def _poll(self, timeout: float | None) -> None:
        waited = 0.0
        while not self._items and (timeout is None or waited < timeout):
            time.sleep(_POLL_SECONDS)
            waited += _POLL_SECONDS

    def put_nowait(self, item: Any) -> None:
        self.put(item)

    def get_nowait(self) -> Any:
        return self.get(False)

    def empty(self) -> bool:
        return not self._items

    def qsize(self) -> int:
        return len(self._items)

    __class_getitem__: Any = classmethod(types.GenericAlias)
