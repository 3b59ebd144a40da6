"""A pool of daemon threads that waiting tasks cannot exhaust.

A served function often waits for another call, which may need a thread of the same
pool. With a fixed number of threads that deadlocks, and with no bound a burst of calls
starts thousands of threads. So `size` bounds only the tasks that are running. A task
that waits inside `blocking` gives up its slot. A task that waits in some other way,
as on a `threading.Event`, cannot be seen to, so the bound rises towards `most` for as
long as no task leaves the queue.
"""

import collections
import contextvars
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from rpcbackends._scheduling.threads import start_thread
from rpcbackends._scheduling.timers import Timers
from rpcbackends._scheduling.waiting import (
    NoPool,
    OpenWork,
    new_wakeup_lock,
    this_thread,
)
from rpcbackends.observe.logs import RuntimeLogger

logger = RuntimeLogger(__name__)

_IDLE_SECONDS = 10.0
_SURPLUS_IDLE_SECONDS = 1.0  # of the threads beyond `size`
_STALL_SECONDS = 0.05
# A process that is computing is probably busy, not stuck, so it gets longer.
_CHECKS_WHILE_COMPUTING = 20
# While the others take this many tasks in such a pause, one more thread would only
# fight them for the GIL.
_BRISK_TASKS, _STANDBY_SECONDS = 8, 0.001

_Task = tuple[Callable[..., Any], tuple[Any, ...]]  # a function and its arguments


def in_pool_thread() -> bool:
    return this_thread.pool is not None


class Executor:
    """Runs tasks in the order submitted, each with no context variables set.

    Any thread may submit. The pool is open `work`, if that is given, while it has a
    task. Before each task, a thread calls `prepare_thread`. After it, `tidy_thread`
    says whether the thread is fit for another.
    """

    def __init__(
        self,
        name: str,
        size: int,
        most: int,
        timers: Timers,
        work: OpenWork | None,
        prepare_thread: Callable[[], None] = lambda: None,
        tidy_thread: Callable[[], bool] = lambda: True,
    ) -> None:
        self._name = name
        self._size = self._limit = size
        self._most = max(most, size)
        self._timers = timers
        self._work = work
        self._prepare_thread = prepare_thread
        self._tidy_thread = tidy_thread
        self._lock = threading.Lock()
        self._queue: collections.OrderedDict[object, _Task] = collections.OrderedDict()
        self._sleepers: dict[threading.Lock, threading.Thread] = {}
        self._threads: set[threading.Thread] = set()
        self._running = self._taken = self._taken_at_wake = self._unfinished = 0
        # Threads wake one at a time: under the GIL, one usually empties the queue.
        self._waking = False
        self._watching = self._short_of_threads = self._closed = False
        # Newer Pythons start no thread at exit, when some programs do their serving.
        with self._lock:
            self._start_thread()

    @property
    def queued(self) -> int:
        return len(self._queue)

    def submit(
        self, function: Callable[..., Any], *args: Any, key: object = None
    ) -> None:
        """Queue a task. One that is given a `key` can be withdrawn by that key."""
        with self._lock:
            self._queue[object() if key is None else key] = function, args
            if not self._unfinished and self._work is not None:
                self._work.hold_until(self)
            self._unfinished += 1
            if not self._waking:
                self._wake_one()

    def withdraw(self, key: object) -> None:
        """Remove a task that no thread has taken, from a pool that is not open work."""
        with self._lock:
            if (task := self._queue.pop(key, None)) is not None:
                self._unfinished -= 1
        del task  # outside the lock: finalizers may submit

    def discard_queued(self) -> None:
        with self._lock:
            discarded = list(self._queue.values())
            self._queue.clear()
            self._unfinished -= len(discarded)
        del discarded  # outside the lock: finalizers may submit

    def close(self, patience: float = 0.0) -> None:
        """End each thread as it runs out of work; wait `patience` for busy ones."""
        with self._lock:
            self._closed = True
            self._limit = self._most
            sleepers, self._sleepers = self._sleepers, {}
            self._running += len(sleepers)
            others = self._threads - {threading.current_thread()}
        for wakeup in sleepers:
            wakeup.release()
        deadline = time.monotonic() + patience
        for thread in others:
            asleep = thread in sleepers.values()
            thread.join(1 if asleep else max(deadline - time.monotonic(), 0))

    def pause(self) -> None:
        with self._lock:
            self._running -= 1
            if self._queue and not self._waking:
                self._wake_one()

    def resume(self) -> None:
        # It goes on at once, over the bound if need be: it may hold what others need.
        with self._lock:
            self._running += 1

    def _wake_one(self) -> None:
        if self._running >= self._limit:
            self._watch()
        elif self._sleepers:
            self._waking, self._taken_at_wake = True, self._taken
            self._running += 1
            self._sleepers.popitem()[0].release()
        else:
            self._start_thread()

    def _start_thread(self) -> None:
        try:
            thread = start_thread(self._name, self._serve)
        except (RuntimeError, MemoryError) as error:
            if not self._short_of_threads:
                logger.warning("work must wait for a %s thread: %r", self._name, error)
            self._short_of_threads = True
            self._watch()
            return
        self._threads.add(thread)
        self._waking, self._short_of_threads = True, False
        self._running += 1

    def _serve(self) -> None:
        this_thread.pool = self
        me, wakeup = threading.current_thread(), new_wakeup_lock()
        lock, tasks = self._lock, self._queue
        just_woken = is_fit = True
        while True:
            with lock:
                if just_woken:
                    self._waking = just_woken = False
                else:
                    self._unfinished -= 1
                    if not self._unfinished and self._work is not None:
                        self._work.end(self)
                if tasks and self._running <= self._limit and is_fit:
                    function, args = tasks.popitem(last=False)[1]
                    self._taken += 1
                    if tasks and not self._waking:
                        self._wake_one()
                elif self._fall_asleep(me, wakeup, is_fit):
                    function = None
                else:
                    return
            if function is None:
                if not self._sleep(me, wakeup):
                    return
                if tasks and self._taken - self._taken_at_wake >= _BRISK_TASKS:
                    self._stand_by()
                just_woken = True
                continue
            try:
                self._prepare_thread()
                contextvars.Context().run(function, *args)
            except BaseException as error:
                logger.failure(f"a task of the {self._name} pool failed", error)
            del function, args
            is_fit = self._tidy_thread()

    def _stand_by(self) -> None:
        while True:
            taken = self._taken
            time.sleep(_STANDBY_SECONDS)
            if self._taken - taken < _BRISK_TASKS or not self._queue:
                return

    def _fall_asleep(
        self, me: threading.Thread, wakeup: threading.Lock, is_fit: bool
    ) -> bool:
        """Leave the running threads. Return False if this one is to end."""
        self._running -= 1
        if not self._queue:
            self._limit = self._size
        elif is_fit or self._waking:
            self._watch()
        else:
            self._wake_one()
        if self._closed or not is_fit:
            self._threads.discard(me)
            return False
        self._sleepers[wakeup] = me
        return True

    def _sleep(self, me: threading.Thread, wakeup: threading.Lock) -> bool:
        """Wait to be needed. Return False if this thread is to end."""
        kept, seconds = self._size, _SURPLUS_IDLE_SECONDS
        while not wakeup.acquire(True, seconds):
            with self._lock:
                if wakeup in self._sleepers and len(self._sleepers) > kept:
                    del self._sleepers[wakeup]
                    self._threads.discard(me)
                    return False
            kept, seconds = 1, _IDLE_SECONDS if kept > 1 else -1
        return True

    def _watch(self, checks: int = 0) -> None:
        if not self._watching:
            self._watching = True
            before = (self._taken, time.process_time(), checks)
            self._timers.call_later(_STALL_SECONDS, lambda: self._check(*before))

    def _check(self, taken: int, cpu_time: float, checks: int) -> None:
        with self._lock:
            self._watching = False
            if not self._queue:
                return
            checks = checks + 1 if taken == self._taken else 0
            computing = time.process_time() - cpu_time > _STALL_SECONDS / 4
            if checks >= (_CHECKS_WHILE_COMPUTING if computing else 1):
                grown = max(self._limit, self._running) + self._limit // 4 + 1
                self._limit, checks = min(grown, self._most), 0
            self._watch(checks)
            if not self._waking and self._running < self._limit:
                self._wake_one()


class OwnThreads:
    """An actor's threads. Unlike a pool's, they stay, with whatever state they have."""

    def __init__(self) -> None:
        self.started: list[threading.Thread] = []
        self._tasks: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()

    def grow_to(self, count: int, prepare: Callable[[], object]) -> None:
        """Start threads, each of which first calls `prepare`."""
        while len(self.started) < count:
            self.started.append(start_thread("actor", self._serve, prepare))

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        self._tasks.put((function, *args))

    def close(self) -> None:
        self._tasks.put(None)

    def _serve(self, prepare: Callable[[], object]) -> None:
        this_thread.pool = NoPool()
        prepare()
        while (task := self._tasks.get()) is not None:
            try:
                contextvars.Context().run(*task)
            except BaseException as error:
                logger.failure("a task of an actor failed", error)
            del task
        self.close()  # for the next thread
