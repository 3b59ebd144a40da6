"""A pool of daemon threads that waiting tasks cannot exhaust.

`size` bounds the tasks that run at once. A task that waits inside `blocking` does
not count. One that waits unseen does, so the bound rises while the queue is stuck.
"""

import collections
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from rpcbackends.scheduling.timers import Timers

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 10.0
_STALL_SECONDS = 0.05
# A process that is computing is probably busy, not stuck, so it gets longer.
_CHECKS_WHILE_COMPUTING = 20


class _ThreadState(threading.local):
    executor: "Executor | None" = None


_thread = _ThreadState()


def in_pool_thread() -> bool:
    return _thread.executor is not None


class blocking:
    """Wrap a wait, so that a pool thread lets another task run meanwhile."""

    __slots__ = ("_executor",)

    def __enter__(self) -> None:
        executor = self._executor = _thread.executor
        if executor is not None:
            _thread.executor = None
            executor._pause()

    def __exit__(self, *exception: object) -> None:
        if (executor := self._executor) is not None:
            executor._resume()
            _thread.executor = executor


def acquire(lock: threading.Lock, timeout: float | None) -> bool:
    """Wait for a lock inside `blocking`. Ctrl-C interrupts it."""
    limit = -1 if timeout is None else min(timeout, threading.TIMEOUT_MAX)
    if _thread.executor is None:
        return lock.acquire(True, limit)
    with blocking():
        return lock.acquire(True, limit)


class Executor:
    def __init__(self, name: str, size: int, most: int, timers: Timers) -> None:
        self._name = f"rpcbackends-{name}"
        self._size = self._limit = size
        self._most = max(most, size)
        self._timers = timers
        self._lock = threading.Lock()
        self._queue: collections.deque[tuple[Callable[..., Any], tuple[Any, ...]]] = (
            collections.deque()
        )
        self._sleepers: dict[threading.Lock, threading.Thread] = {}
        self._threads: set[threading.Thread] = set()
        self._running = self._paused = self._taken = 0
        # Threads wake one at a time: under the GIL, one usually empties the queue.
        self._waking = False
        self._watching = False
        self._closed = False
        self._add_spare_thread()

    @property
    def queued(self) -> int:
        return len(self._queue)

    def is_idle(self) -> bool:
        with self._lock:
            return not (self._queue or self._running or self._paused)

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        with self._lock:
            self._queue.append((function, args))
            if not self._waking:
                self._wake_one()

    def discard_queued(self) -> None:
        with self._lock:
            discarded = list(self._queue)
            self._queue.clear()
        del discarded  # outside the lock: finalizers may submit

    def close(self, patience: float = 0.0) -> None:
        """End each thread as it runs out of work; wait `patience` for busy ones."""
        with self._lock:
            self._closed = True
            self._limit = self._most
            sleepers, self._sleepers = self._sleepers, {}
            self._running += len(sleepers)
            others = self._threads - {threading.current_thread()}
        for alarm in sleepers:
            alarm.release()
        deadline = time.monotonic() + patience
        for thread in others:
            asleep = thread in sleepers.values()
            thread.join(1 if asleep else max(deadline - time.monotonic(), 0))

    def _add_spare_thread(self) -> None:
        # Newer Pythons start no thread at exit, when some programs do their serving.
        with self._lock:
            self._start_thread()

    def _wake_one(self) -> None:
        if self._running >= self._limit:
            self._watch()
        elif self._sleepers:
            self._waking = True
            self._running += 1
            self._sleepers.popitem()[0].release()
        else:
            self._start_thread()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            logger.warning("work must wait for a free %s thread: %s", self._name, error)
            return
        self._threads.add(thread)
        self._waking = True
        self._running += 1

    def _work(self) -> None:
        _thread.executor = self
        me, alarm = threading.current_thread(), threading.Lock()
        alarm.acquire()
        lock, queue = self._lock, self._queue
        just_woken = True
        while True:
            with lock:
                if just_woken:
                    self._waking = just_woken = False
                if queue and self._running <= self._limit:
                    function, args = queue.popleft()
                    self._taken += 1
                    if queue and not self._waking:
                        self._wake_one()
                else:
                    function = None
                    self._running -= 1
                    if queue:
                        self._watch()
                    else:
                        self._limit = self._size
                    if self._closed:
                        self._threads.discard(me)
                        return
                    self._sleepers[alarm] = me
            if function is not None:
                try:
                    function(*args)
                except BaseException:
                    logger.exception("a task of %s failed", self._name)
                del function, args
                continue
            while not alarm.acquire(True, _IDLE_SECONDS):
                with lock:
                    if alarm in self._sleepers and len(self._sleepers) > 1:
                        del self._sleepers[alarm]
                        self._threads.discard(me)
                        return
            just_woken = True

    def _pause(self) -> None:
        with self._lock:
            self._running -= 1
            self._paused += 1
            if self._queue and not self._waking:
                self._wake_one()

    def _resume(self) -> None:
        # It goes on at once, over the bound if need be: it may hold what others need.
        with self._lock:
            self._running += 1
            self._paused -= 1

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
                if not self._waking and self._running < self._limit:
                    self._wake_one()
            self._watch(checks)
