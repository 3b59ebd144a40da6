"""One timer for all the calls in flight, since few of them ever expire."""

import math
import threading
import time
from collections.abc import Callable

from rpcbackends._scheduling.timers import Timer, Timers

_SHORTEST_PAUSE = 0.001
_PAUSE_AFTER_FAILURE = 0.5
_PAUSE_PER_SWEEP = 4  # so that sweeping a huge table takes a fifth of a core at most


class Deadlines:
    """`sweep` ends whatever is overdue, and returns the earliest deadline left."""

    def __init__(self, timers: Timers, sweep: Callable[[], float]) -> None:
        self._timers = timers
        self._sweep = sweep
        self._lock = threading.Lock()
        self._next = math.inf
        self._timer: Timer | None = None

    def watch(self, deadline: float) -> None:
        """Sweep by then. What is due must already be where `sweep` looks."""
        if deadline >= self._next:
            return
        with self._lock:
            if deadline < self._next:
                if self._timer is not None:
                    self._timer.cancel()
                delay = deadline - time.monotonic()
                self._timer = self._timers.call_later(delay, self._fire)
                self._next = deadline

    def _fire(self) -> None:
        with self._lock:
            self._next = math.inf
        started = time.thread_time()
        earliest = time.monotonic() + _PAUSE_AFTER_FAILURE
        try:
            earliest = self._sweep()
        finally:
            pause = _SHORTEST_PAUSE + _PAUSE_PER_SWEEP * (time.thread_time() - started)
            self.watch(max(earliest, time.monotonic() + pause))
