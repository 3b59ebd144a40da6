"""Tells how a rank uses files, for `rpctest.checks.order`.

Python's audit events show most uses. `stat`, by which a rank waits for a file, has no
event, and neither have the writers of torch and safetensors, so those are patched.
"""

import contextlib
import fcntl
import functools
import os
import socket
import stat
import sys
import threading
from collections.abc import Callable
from typing import Any

from rpctest.checks.events import Acquired, FileUsed, Released, Untraceable, Use
from rpctest.imports import when_imported
from rpctest.usercode import frames, is_library, user_stack
from rpctest.watching.reporter import Reporter, hide_from_compiler, surround

_NOT_FILES = ("/dev/null", "/proc/", "/sys/")
_INCIDENTAL = (
    *("importlib.", "linecache", "hypothesis."),
    *("rpctest.usercode", "rpctest.rank.leaks"),
)
_LINKS = "symbolic links"
# No rank listens there.
_PUBLIC_PORTS = (53, 80, 443)
_real_stat = os.stat


@functools.cache
def audit_native_files() -> None:
    """Have torch's and safetensors' native code raise the audit event of `open`."""

    def opening(position: int, flags: int) -> Callable[..., None]:
        def audit(*args: Any, **kwargs: Any) -> None:
            path = args[position] if position < len(args) else kwargs.get("filename")
            sys.audit("open", path, None, flags)

        return audit

    creating = os.O_WRONLY | os.O_CREAT

    def watch_torch(module: Any) -> None:
        writing = opening(1, creating | os.O_TRUNC)
        surround(module._open_zipfile_writer_file, "__init__", writing)

    def watch_safetensors(module: Any) -> None:
        surround(module, "serialize_file", opening(1, creating))  # it renames a draft
        surround(module, "safe_open", opening(0, os.O_RDONLY))

    when_imported("torch.serialization", watch_torch)
    when_imported("safetensors.torch", watch_safetensors)


class FileWatcher:
    """Any thread's uses count as the rank's. Watching never makes a use fail."""

    def __init__(self, reporter: Reporter, uses_rpc: Callable[[], bool]) -> None:
        self._reporter = reporter
        self._uses_rpc = uses_rpc
        self._thread = threading.local()
        self._locks: dict[int, str] = {}  # by descriptor
        self._new_locks: set[str] = set()
        handlers: dict[str, Callable[..., None]] = {
            "open": self._open,
            "os.remove": self._remove,
            "os.rename": self._rename,
            "os.link": self._rename,
            "os.symlink": self._link,
            "os.mkdir": self._make_folder,
            "os.rmdir": self._remove,
            "os.listdir": self._list,
            "os.scandir": self._list,
            "fcntl.flock": self._lock,
            "fcntl.lockf": self._lock,
            "socket.connect": self._connect,
        }

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                self._handle(handlers[event], *arguments)

        sys.addaudithook(audit)
        audit_native_files()
        for name in ("stat", "access"):
            self._watch_looking(name)
        when_imported("torch", lambda _: hide_from_compiler(audit))

    def check_for_rpc(self) -> None:
        if self._uses_rpc():
            self._reporter.tell(Untraceable())

    def _watch_looking(self, name: str) -> None:
        original = getattr(os, name)

        @functools.wraps(original)
        def look(path: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            try:
                return original(path, *args, **kwargs)
            finally:
                self._handle(self._tell, path, Use.LOOK, kwargs.get("dir_fd"))

        # Like a built-in function, it must not become a method in a class.
        setattr(os, name, patched := functools.partial(look))
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if original in able:
                able.add(patched)
        when_imported("torch", lambda _: hide_from_compiler(look))

    def _handle(self, handler: Callable[..., None], *arguments: Any) -> None:
        if not self._reporter.is_open or getattr(self._thread, "is_busy", False):
            return
        self._thread.is_busy = True
        try:
            # The call itself will raise the right error for a bad path.
            with contextlib.suppress(OSError, TypeError, ValueError):
                if not _is_incidental():
                    handler(*arguments)
        finally:
            self._thread.is_busy = False

    def _open(self, path: Any, _: object, flags: int) -> None:
        if isinstance(path, int):
            return
        mode = _mode_of(path)
        if flags & os.O_TRUNC and (mode is None or stat.S_ISREG(mode)):
            self._tell(path, Use.WRITE)
        elif flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            # Ranks may each fill their own part of a file.
            self._tell(path, Use.PUBLISH)
        else:
            self._tell(path, Use.READ if stat.S_ISREG(mode or 0) else Use.LOOK)

    def _remove(self, path: Any, folder: int | None) -> None:
        status = os.lstat(name := _name_of(path, folder))
        has_content = stat.S_ISREG(status.st_mode) and status.st_size
        self._tell(name, Use.REMOVE if has_content else Use.PUBLISH)

    def _rename(self, source: Any, target: Any, *folders: int | None) -> None:
        names = list(map(_name_of, (source, target), folders))
        if os.path.islink(names[0]):
            self._reporter.tell(Released(_LINKS))
        for name in names:
            self._tell(name, Use.PUBLISH)

    def _link(self, _: Any, link: Any, folder: int | None) -> None:
        self._reporter.tell(Released(_LINKS))
        self._tell(link, Use.PUBLISH, folder)

    def _make_folder(self, path: Any, _: int, folder: int | None) -> None:
        exists = _mode_of(name := _name_of(path, folder)) is not None
        self._tell(name, Use.LOOK if exists else Use.MAKE)

    def _list(self, path: Any) -> None:
        self._tell("." if path is None else path, Use.LIST)

    def _lock(self, descriptor: int, command: int, *_: object) -> None:
        path = _name_of(descriptor, None)
        self._reporter.tell(FileUsed(path, Use.LOCK))
        self._reporter.tell(Released(("lock", path)))
        if command & fcntl.LOCK_UN:
            self._locks.pop(descriptor, None)
        else:
            self._locks[descriptor] = path
        # It has not been granted yet, so it is acquired at the next use of a file.
        self._new_locks.add(path)

    def _connect(self, connection: socket.socket, address: Any) -> None:
        is_public = connection.family != socket.AF_UNIX and address[1] in _PUBLIC_PORTS
        modules = (f.f_globals.get("__name__", "") for f in frames(sys._getframe()))
        followed = ("multiprocessing.connection", "rpcbackends.", "logging.")
        if not (is_public or any(name.startswith(followed) for name in modules)):
            self._reporter.tell(Untraceable())

    def _tell(self, path: Any, use: Use, folder: int | None = None) -> None:
        name = _name_of(path, folder)
        real = os.path.realpath(name)
        if real.startswith(_NOT_FILES):
            return
        tell = self._reporter.tell
        # Closing a file gives up its lock, and raises no event.
        for descriptor, locked in list(self._locks.items()):
            if _name_of(descriptor, None) != locked:
                self._locks.pop(descriptor, None)
        held = set(self._locks.values())
        new, self._new_locks = self._new_locks, set()
        for locked in held | new:
            tell(Acquired(("lock", locked)))
        if real != name:
            tell(Acquired(_LINKS))
        if use in (Use.READ, Use.WRITE, Use.REMOVE, Use.MAKE):
            self.check_for_rpc()
            tell(FileUsed(real, use, user_stack()))
        else:
            tell(FileUsed(real, use))
        for locked in held:
            tell(Released(("lock", locked)))


def _name_of(path: Any, folder: int | None) -> str:
    """Return the absolute name of a path, or of a descriptor."""
    if isinstance(path, int):
        return os.path.realpath(f"/dev/fd/{path}")
    start = "" if folder in (None, -1) else _name_of(folder, None)
    return os.path.abspath(os.path.join(start, os.fsdecode(path)))


def _mode_of(path: Any) -> int | None:
    try:
        return _real_stat(path).st_mode
    except OSError:
        return None


def _is_incidental() -> bool:
    """Say whether the use loads source code, or is the kit's or Hypothesis's own."""
    for frame in frames(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_INCIDENTAL):
            return True
        if not is_library(frame.f_code.co_filename):
            return False
    return False
