"""Shortens the turns that Python gives a computing thread, while RPC runs.

A message needs the GIL several times, and beside such a thread waits a turn for each.
"""

import math
import sys

_PYTHONS_OWN = 0.005


class ShortTurns:
    """Leaves alone an interval that the program has set, before or meanwhile."""

    _ours: float | None = None

    def begin(self, seconds: float) -> None:
        if seconds and math.isclose(sys.getswitchinterval(), _PYTHONS_OWN):
            sys.setswitchinterval(seconds)
            self._ours = sys.getswitchinterval()

    def restore(self) -> None:
        if sys.getswitchinterval() == self._ours:
            sys.setswitchinterval(_PYTHONS_OWN)
        self._ours = None
