"""Keeps a run on one core. Its threads take turns, and waking another core is slow."""

import contextlib
import os
import sys

import psutil


def current_core() -> int | None:
    return psutil.Process().cpu_num() if sys.platform == "linux" else None


class Stay:
    """Holds this thread, and those that it starts, on `core` until `end`."""

    def __init__(self, core: int | None) -> None:
        self._before: set[int] = set()
        if core is not None:
            # A sandbox may refuse, which only makes the run slower.
            with contextlib.suppress(OSError):
                self._before = os.sched_getaffinity(0)
                os.sched_setaffinity(0, {core})

    def end(self) -> None:
        if self._before:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, self._before)


def stop_preempting() -> None:
    """Let a thread that wakes another reach its own wait first, and drop the GIL."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
