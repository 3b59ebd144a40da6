"""Tells the test's code from the runtime's, and both from everything else."""

import os
import site
import sys
import sysconfig
from types import FrameType

import rpcbackends
import rpctest
from rpctest.simulation.choices import Point, Site


class Zone:
    """No enum, for the same reason as `Point`."""

    TESTS = "tests"  # the test, and the rest of the user's project
    RUNTIME = "runtime"
    SYNCHRONIZATION = "synchronization"  # which takes locks on its caller's behalf
    LIBRARY = "library"


def _folder(*parts: str) -> str:
    return os.path.join(*parts, "")


_KIT, _STANDARD = rpctest.__path__[0], sysconfig.get_path("stdlib")
_INSTALLED = [*site.getsitepackages(), site.getusersitepackages()]
_PREFIXES = [
    (_folder(_KIT, "conformance", "cases"), Zone.TESTS),
    (_folder(_KIT, "simulation"), Zone.SYNCHRONIZATION),
    (_folder(_KIT), Zone.LIBRARY),
    (_folder(rpcbackends.__path__[0]), Zone.RUNTIME),
    *(
        (os.path.join(_STANDARD, name), Zone.SYNCHRONIZATION)
        for name in ("threading.py", "queue.py", "contextlib.py", "concurrent")
    ),
    *((_folder(path), Zone.LIBRARY) for path in [_STANDARD, *_INSTALLED]),
]
NOWHERE = Site("", 0, "", Point.WAKE)


class _Zones(dict[str, str]):
    def __missing__(self, file: str) -> str:
        zone = Zone.TESTS if os.path.isabs(file) else Zone.LIBRARY  # or it is generated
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


def show(site: Site) -> str:
    return f"{site.function} ({os.path.basename(site.file)}:{site.line})"
