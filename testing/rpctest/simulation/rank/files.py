"""Makes each change to a file a step of the run, at which a fault can strike.

The rank ends its turn there. If it is killed, its files stay as they are at that
moment, and whatever it had buffered is lost.
"""

import builtins
import contextlib
import fcntl
import functools
import io
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from rpctest.imports import when_imported
from rpctest.simulation import turns
from rpctest.simulation.choices import LATENCY, Point
from rpctest.simulation.rank.scheduler import Waiters, here
from rpctest.simulation.rank.sites import callers_site
from rpctest.watching.files import audit_native_files
from rpctest.watching.reporter import hide_from_compiler, surround

# Audit events come before their operations.
_VERBS = {
    "os.link": "link",
    "os.mkdir": "make the folder",
    "os.remove": "remove",
    "os.rename": "rename",
    "os.rmdir": "remove the folder",
    "os.symlink": "link",
    "os.truncate": "truncate",
}
_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_LONGEST_POLL = 0.1


def _step(what: str, path: object) -> None:
    scheduler = here()
    if scheduler is None or scheduler.running.unswitchable:
        return
    if isinstance(path, str | bytes | os.PathLike) and scheduler.is_in_body:
        name = os.path.basename(os.fsdecode(path))
        scheduler.send(turns.FileStep(what, name, site := callers_site()))
        Waiters().wait_for(bool, LATENCY)
        scheduler.step(site._replace(point=Point.FILE), True)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _VERBS:
        _step(f"is about to {_VERBS[event]}", arguments[0])
        _mention_change(event, arguments)
    elif event == "open" and arguments[2] & _CHANGING:
        _step("is about to open", arguments[0])
        _mention_path(arguments[0])
    elif event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
        _mention_path(arguments[0], is_temporary=True)
    elif event == "sqlite3.connect" and arguments[0] not in ("", ":memory:"):
        _mention_path(arguments[0])


def _mention_change(event: str, arguments: tuple[Any, ...]) -> None:
    match event, arguments:
        case "os.mkdir", (path, _, folder) if not os.path.isdir(path):
            _mention_path(path, folder)
        case "os.remove" | "os.rmdir", (path, folder):
            _mention_path(path, folder)
        case "os.rename", (source, target, source_folder, target_folder):
            _mention_path(source, source_folder)
            _mention_path(target, target_folder)
        case "os.link" | "os.symlink", (_, link, *_, folder):
            _mention_path(link, folder)
        case "os.truncate", (path, _):
            _mention_path(path)


def _mention_path(path: Any, folder: int = -1, is_temporary: bool = False) -> None:
    """Seeds run side by side only while each keeps to files of its own."""
    scheduler = here()
    if scheduler is None or scheduler.running.unswitchable:
        return
    if isinstance(path, str | bytes | os.PathLike):
        start = "" if folder < 0 else f"/dev/fd/{folder}"
        real = os.path.realpath(os.path.join(start, os.fsdecode(path)))
        if real != os.devnull:
            scheduler.mention(turns.FileChange(real, is_temporary))


class _Open:
    """No function, since the real one does not bind as a class's attribute."""

    __name__ = __qualname__ = "open"
    __module__ = "io"
    _real: Any = staticmethod(io.open)

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        opened = self._real(file, mode, *args, **kwargs)
        if opened.writable():
            _step("has opened, and not yet written,", file)
        return opened

    def __reduce__(self) -> str:
        return "open"


def _polling(lock: Callable[..., None]) -> Callable[..., None]:
    """Wait for a file's lock in virtual time, so that its holder gets its turn."""

    @functools.wraps(lock)
    def take(file: Any, command: int, *args: Any) -> None:
        if here() is None or command & (fcntl.LOCK_NB | fcntl.LOCK_UN):
            return lock(file, command, *args)
        pause = LATENCY
        while True:
            with contextlib.suppress(BlockingIOError, PermissionError):
                return lock(file, command | fcntl.LOCK_NB, *args)
            Waiters().wait_for(bool, pause := min(2 * pause, _LONGEST_POLL))

    return take


def _watch_torch(serialization: Any) -> None:
    """`torch.save` writes to a path from C++."""

    def note_name(writer: Any, name: object) -> None:
        writer.simulated_name = name

    def step(writer: Any, *_: object) -> None:
        _step("has written a part of", writer.simulated_name)

    surround(serialization._open_zipfile_writer_file, "__init__", after=note_name)
    surround(serialization._open_zipfile_writer_file, "__exit__", before=step)
    hide_from_compiler(_audit, _Open.__call__)


def install() -> None:
    sys.addaudithook(_audit)
    audit_native_files()
    tempfile.gettempdir()  # or each rank would write a file, to find the folder
    fcntl.flock, fcntl.lockf = _polling(fcntl.flock), _polling(fcntl.lockf)
    builtins.open = io.open = _Open()
    when_imported("torch.serialization", _watch_torch)
