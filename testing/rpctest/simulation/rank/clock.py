"""The functions of `time`, on the virtual clock."""

import itertools
import sys
import time
import types
from collections.abc import Callable
from typing import Any

from rpctest.simulation import turns
from rpctest.simulation.rank import scheduler
from rpctest.simulation.rank.scheduler import STEP_SECONDS, Waiters, here
from rpctest.simulation.rank.sites import Zone, nearest

_EPOCH = 1_800_000_000
_READINGS: dict[str, Callable[[Any], float]] = {
    "monotonic": lambda running: running.now,
    "perf_counter": lambda running: running.now,
    "time": lambda running: _EPOCH + running.now,
    "process_time": lambda running: running.steps * STEP_SECONDS,
    "thread_time": lambda running: running.steps * STEP_SECONDS,
}
_real_sleep = time.sleep
_EARLY_READINGS_A_SECOND = 1000


def sleep(seconds: float) -> None:
    if (running := here()) is None or seconds < 0:
        _real_sleep(seconds)
    elif seconds:
        Waiters().wait_for(bool, float(seconds))
    else:
        running.wait(0)


class _Clock:
    """No function, since the real ones do not bind as a class's attributes."""

    def __init__(self, name: str) -> None:
        self.__name__ = self.__qualname__ = name
        self.__module__ = "time"
        self._real = getattr(time, name)
        self._read = _READINGS[name.removesuffix("_ns")]
        self._is_in_nanoseconds = name.endswith("_ns")
        self._early_readings = itertools.count()

    def __call__(self) -> float:
        running: Any = scheduler.active
        if running is None:
            if nearest(sys._getframe(), Zone.TESTS) is None:
                return self._real()
            # The tests are being imported. It moves only so that a loop can end.
            passed = next(self._early_readings) // _EARLY_READINGS_A_SECOND
            running = types.SimpleNamespace(now=turns.START + passed, steps=0)
        seconds = self._read(running)
        return round(seconds * 1e9) if self._is_in_nanoseconds else seconds

    def __reduce__(self) -> str:
        return self.__name__


def replacements() -> dict[str, Any]:
    """Return what to put in `time`, by name."""
    sleep.__module__ = "time"
    names = [*_READINGS, *(f"{name}_ns" for name in _READINGS)]
    return {name: _Clock(name) for name in names} | {"sleep": sleep}
