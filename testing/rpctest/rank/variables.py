"""Notes which environment variables the tests' modules read as they are imported.

A forked rank inherits those modules, and so would keep what the server saw: with
`RANK = int(os.environ.get("RANK", 0))`, every rank would take itself for rank 0.
"""

import os
import sys
from typing import Any

from rpctest.usercode import frames, is_library

# For these an installed library counts too: it may be the project under test.
_PLACE_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_KNOW_BETTER = ("torch", "rpcbackends", "rpctest")


class VariableReads:
    """Records from its creation until `stop`."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._environ: Any = type(os.environ)
        self._get = get = self._environ.__getitem__

        def get_and_note(environ: Any, name: Any) -> Any:
            if isinstance(name, str) and _matters(name):
                self._names.add(name)
            return get(environ, name)

        self._environ.__getitem__ = get_and_note  # type: ignore[method-assign]

    def stop(self) -> list[str]:
        self._environ.__getitem__ = self._get
        return sorted(self._names)


def _matters(name: str) -> bool:
    """Judge a read by the module whose import makes it."""
    for frame in frames(sys._getframe()):
        if not is_library(frame.f_code.co_filename):
            return True
        if frame.f_code.co_name == "<module>":
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            return name in _PLACE_VARIABLES and package not in _KNOW_BETTER
    return False
