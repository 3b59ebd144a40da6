"""Delivers a real SIGINT at each line in turn that an operation runs.

CI takes a seeded sample of the lines. `make signals` takes every one.
"""

import os
import random
import signal
import sys
import threading
from pathlib import Path

import rpcbackends
from rpcbackends._scheduling.signals import _is_shielded, _rescued
from rpcbackends._scheduling.waiting import wait_with

EVERY_LINE = os.environ.get("TESTS_SWEEP") == "all"
PACKAGE = str(Path(rpcbackends.__file__).parent)


class Shot:
    """Signals at the given line, counting those of the package on this thread.

    With `distinct`, a run of shielded lines counts once: its handler runs at its end.
    """

    def __init__(self, line, distinct=False):
        self.line, self.lines_run, self.place = line, 0, None
        self._distinct, self._was_shielded = distinct, False

    def __enter__(self):
        self._outer = sys.gettrace()
        sys.settrace(self._trace)
        return self

    def __exit__(self, *exception):
        sys.settrace(self._outer)
        if _rescued:  # it met a finalizer, so a thread is sending it again
            wait_with(threading.Event().wait, 10)

    def _trace(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and not (self._distinct and self._is_like_the_last(frame)):
            self.lines_run += 1
            if self.lines_run == self.line:
                self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                signal.raise_signal(signal.SIGINT)
        return self._trace

    def _is_like_the_last(self, frame):
        was_shielded, self._was_shielded = self._was_shielded, _is_shielded(frame)
        return was_shielded and self._was_shielded


def hit(operation, line, expected, distinct=False):
    """Run an operation with a signal at that line, which must reach the program.

    Return whether the operation got as far as that line.
    """
    shot = Shot(line, distinct)
    try:
        with shot:
            operation()
    except expected:
        assert shot.place, "it was raised with no signal"
        return True
    except BaseException as error:
        error.add_note(f"after a signal at {shot.place}")
        raise
    assert shot.place is None, f"the signal at {shot.place} was lost"
    return False


def count_lines(operation, distinct=False):
    with Shot(None, distinct) as shot:
        operation()
    return shot.lines_run


def lines_to_hit(count, sample, seed):
    lines = range(1, count + 1)
    if EVERY_LINE or count <= sample:
        return list(lines)
    return sorted(random.Random(seed).sample(lines, sample))
