"""A few threads that read and write for any number of peers."""

import collections
import contextlib
import os
import select
import threading
import time
from collections.abc import Callable

from rpcbackends._scheduling.timers import Timers
from rpcbackends.observe.logs import RuntimeLogger

logger = RuntimeLogger(__name__)

IS_AVAILABLE = hasattr(select, "epoll")
_THREADS = 2
_STALL_SECONDS = 0.02

Task = Callable[[], object]


class IoThreads:
    """A task may block, as on a frozen peer. Then a spare thread stands in for it."""

    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._lock = threading.Lock()
        self._epoll = select.epoll()
        flags = os.EFD_SEMAPHORE | os.EFD_NONBLOCK | os.EFD_CLOEXEC
        self._bell = os.eventfd(0, flags)
        self._epoll.register(self._bell, select.EPOLLIN)
        self._tasks: collections.deque[Task] = collections.deque()
        self._watched: dict[int, Task] = {}
        self._threads: set[threading.Thread] = set()
        self._free = self._taken = 0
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
                os.eventfd_write(self._bell, 1)

    def close(self, patience: float) -> None:
        with self._lock:
            self._is_closed = True
            threads = self._threads - {threading.current_thread()}
            os.eventfd_write(self._bell, 1)  # nobody reads it now, so it wakes them all
        deadline = time.monotonic() + patience
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        with self._lock:
            self._tasks.clear()
            self._watched.clear()
            if not self._threads:
                self._epoll.close()
                os.close(self._bell)

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run, name="rpcbackends-io", daemon=True)
        thread.start()
        self._threads.add(thread)
        self._free += 1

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
            self._taken += 1
            self._free -= 1
            if not (self._free or self._is_checking):
                self._check_later()
        try:
            task()
        except Exception as error:
            logger.failure("reading or writing failed in this worker", error)
        with self._lock:
            if self._free >= _THREADS:
                self._threads.discard(threading.current_thread())
                return False
            self._free += 1
        return True

    def _take(self, descriptor: int) -> Task | None:
        if descriptor != self._bell:
            return self._watched.pop(descriptor, None)
        with contextlib.suppress(BlockingIOError):  # another thread was first
            os.eventfd_read(self._bell)
            return self._tasks.popleft()
        return None

    def _check_later(self) -> None:
        self._is_checking, taken = True, self._taken
        self._timers.call_later(_STALL_SECONDS, lambda: self._check(taken))

    def _check(self, taken: int) -> None:
        with self._lock:
            self._is_checking = False
            if self._free or self._is_closed:
                return
            if taken == self._taken:
                with contextlib.suppress(RuntimeError, MemoryError):  # then later
                    self._start_thread()
            if not self._free:
                self._check_later()
