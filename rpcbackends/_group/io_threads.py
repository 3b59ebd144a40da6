"""A few threads that read and write for any number of peers.

Two threads for each peer would be thousands in a large group. Instead two threads wait
on one epoll, for readable connections and for submitted tasks.

A task may still block, as in the middle of a frozen peer's frame, and must not hold up
the other peers. So when every thread is busy and no task has started for a moment, a
timer adds a spare thread. A thread ends when it finds enough others idle.
"""

import collections
import contextlib
import os
import select
import threading
import time
from collections.abc import Callable

from rpcbackends._scheduling.threads import start_thread
from rpcbackends._scheduling.timers import Timers
from rpcbackends.observe.logs import RuntimeLogger

logger = RuntimeLogger(__name__)

IS_AVAILABLE = hasattr(select, "epoll")
_THREADS = 2
_STALL_SECONDS = 0.02

Task = Callable[[], object]


class IoThreads:
    """Runs each task once, on one of its threads. Any thread may add a task."""

    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._lock = threading.Lock()
        self._epoll = select.epoll()
        flags = os.EFD_SEMAPHORE | os.EFD_NONBLOCK | os.EFD_CLOEXEC
        self._wakeup = os.eventfd(0, flags)  # counts the submitted tasks
        self._epoll.register(self._wakeup, select.EPOLLIN)
        self._tasks: collections.deque[Task] = collections.deque()
        self._watched: dict[int, Task] = {}
        self._threads: set[threading.Thread] = set()
        self._idle = self._tasks_started = 0
        self._is_checking = self._is_closed = False
        with self._lock:
            for _ in range(_THREADS):
                self._start_thread()

    def when_readable(self, descriptor: int, task: Task) -> None:
        """Run the task once. The descriptor must stay open until then."""
        with self._lock:
            if not self._is_closed:
                self._watched[descriptor] = task
                events = select.EPOLLIN | select.EPOLLONESHOT
                try:
                    self._epoll.modify(descriptor, events)
                except FileNotFoundError:
                    self._epoll.register(descriptor, events)

    def submit(self, task: Task) -> None:
        with self._lock:
            if not self._is_closed:
                self._tasks.append(task)
                os.eventfd_write(self._wakeup, 1)

    def close(self, patience: float) -> None:
        with self._lock:
            self._is_closed = True
            threads = self._threads - {threading.current_thread()}
            os.eventfd_write(self._wakeup, 1)  # never read, so it wakes every thread
        deadline = time.monotonic() + patience
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        with self._lock:
            self._tasks.clear()
            self._watched.clear()
            if not self._threads:
                self._epoll.close()
                os.close(self._wakeup)

    def _start_thread(self) -> None:
        self._threads.add(start_thread("io", self._run))
        self._idle += 1

    def _run(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        ((descriptor, _),) = self._epoll.poll(-1, 1)
        with self._lock:
            if self._is_closed:
                self._threads.discard(threading.current_thread())
                return False
            if (task := self._take(descriptor)) is None:
                return True
            self._tasks_started += 1
            self._idle -= 1
            if not (self._idle or self._is_checking):
                self._check_later()
        try:
            task()
        except Exception as error:
            logger.failure("reading or writing failed in this worker", error)
        with self._lock:
            if self._idle >= _THREADS:
                self._threads.discard(threading.current_thread())
                return False
            self._idle += 1
        return True

    def _take(self, descriptor: int) -> Task | None:
        if descriptor != self._wakeup:
            return self._watched.pop(descriptor, None)
        with contextlib.suppress(BlockingIOError):  # another thread was first
            os.eventfd_read(self._wakeup)
            return self._tasks.popleft()
        return None

    def _check_later(self) -> None:
        self._is_checking, taken = True, self._tasks_started
        self._timers.call_later(_STALL_SECONDS, lambda: self._check_for_stall(taken))

    def _check_for_stall(self, taken: int) -> None:
        with self._lock:
            self._is_checking = False
            if self._idle or self._is_closed:
                return
            if taken == self._tasks_started:
                with contextlib.suppress(RuntimeError, MemoryError):  # try again
                    self._start_thread()
            if not self._idle:
                self._check_later()
