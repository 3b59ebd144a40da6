"""Tells the test's code from the runtime's, and both from everything else."""

import os
import sys
import sysconfig
from types import FrameType

import rpcbackends
import rpctest
from rpctest.simulation.choices import Point, Site
from rpctest.usercode import is_library


class Zone:
    """No enum, for the same reason as `Point`."""

    TESTS = "tests"  # the test, and the rest of the user's project
    RUNTIME = "runtime"
    SYNCHRONIZATION = "synchronization"  # which takes locks on its caller's behalf
    LIBRARY = "library"


def _folder(*parts: str) -> str:
    return os.path.join(*parts, "")


_KIT, _STANDARD = rpctest.__path__[0], sysconfig.get_path("stdlib")
_PREFIXES = [
    (_folder(_KIT, "conformance", "cases"), Zone.TESTS),
    (_folder(_KIT, "simulation"), Zone.SYNCHRONIZATION),
    (_folder(_KIT), Zone.LIBRARY),
    (_folder(rpcbackends.__path__[0]), Zone.RUNTIME),
    *(
        (os.path.join(_STANDARD, name), Zone.SYNCHRONIZATION)
        for name in ("threading.py", "queue.py", "contextlib.py", "concurrent")
    ),
]
NOWHERE = Site("", 0, "", Point.WAKE)


class _Zones(dict[str, str]):
    def __missing__(self, file: str) -> str:
        is_users = os.path.isabs(file) and not is_library(file)  # or it is generated
        zone = Zone.TESTS if is_users else Zone.LIBRARY
        self[file] = next((z for start, z in _PREFIXES if file.startswith(start)), zone)
        return self[file]


zones = _Zones({"": Zone.LIBRARY})


def classify_loaded_modules() -> None:
    """Do in the server what each rank would do again."""
    for module in list(sys.modules.values()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            zones[file]


def site_of(frame: FrameType, point: int) -> Site:
    code = frame.f_code
    return tuple.__new__(Site, (code.co_filename, frame.f_lineno, code.co_name, point))


def nearest(frame: FrameType | None, *wanted: str) -> FrameType | None:
    while frame and zones[frame.f_code.co_filename] not in wanted:
        frame = frame.f_back
    return frame


def callers_site() -> Site:
    """Return the closest line of the test's own code on this thread's stack."""
    frame = nearest(sys._getframe(1), Zone.TESTS)
    return site_of(frame, Point.LINE) if frame else NOWHERE


def show(site: Site) -> str:
    return f"{site.function} ({os.path.basename(site.file)}:{site.line})"
