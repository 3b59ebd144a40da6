"""One thread that runs short callbacks when they fall due."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable

from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.threads import start_thread
from rpcbackends.observe.logs import RuntimeLogger

logger = RuntimeLogger(__name__)

_LONGEST_SLEEP = 3600.0


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class Timers:
    """Callbacks must neither block nor run user code."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._sweep_at = 1024
        self._closed = False
        self._thread = start_thread("timers", self._run)

    @shielded
    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(callback)
        with self._lock:
            heap = self._heap
            if len(heap) >= self._sweep_at:
                heap[:] = [entry for entry in heap if entry[2].callback is not None]
                heapq.heapify(heap)
                self._sweep_at = 1024 + 2 * len(heap)
            heapq.heappush(heap, (time.monotonic() + seconds, next(self._order), timer))
            if heap[0][2] is timer:
                self._changed.notify()
        return timer

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._heap.clear()
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed:
            try:
                self._run_next()
            except Exception as error:
                logger.failure("a timer failed", error)

    def _run_next(self) -> None:
        if (timer := self._next_due()) is not None:
            callback, timer.callback = timer.callback, None
            if callback is not None:
                callback()

    def _next_due(self) -> Timer | None:
        with self._lock:
            while not self._closed:
                wait = self._heap[0][0] - time.monotonic() if self._heap else None
                if wait is not None and wait <= 0:
                    return heapq.heappop(self._heap)[2]
                self._changed.wait(wait and min(wait, _LONGEST_SLEEP))
        return None
