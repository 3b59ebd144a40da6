"""Writing a file so that a crash leaves its old contents or its new, never a mix."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, partial: Path) -> Iterator[BinaryIO]:
    """Yield `partial` for writing, and rename it to `path` if the block succeeds.

    Both must be in one folder, and no other writer may use `partial` meanwhile. The
    new file has the mode and group of the one that it replaces, from its first byte.
    """
    old = path.stat() if path.exists() else None
    partial.unlink(missing_ok=True)  # left by a writer that was killed
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with open(os.open(partial, flags, 0o600 if old else 0o666), "wb") as file:
            if old is not None:
                _copy_access(old, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    new, mode = os.fstat(descriptor), stat.S_IMODE(old.st_mode)
    if new.st_gid != old.st_gid:
        try:
            os.fchown(descriptor, -1, old.st_gid)
        except PermissionError:  # Another group must not inherit the old one's access.
            mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(new.st_mode):  # Some mounts have one mode, and no chmod.
        os.fchmod(descriptor, mode)


def sync_folder(folder: Path) -> None:
    """Make the folder's new names outlast a power cut, where its filesystem can."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF):  # as on some network mounts
            raise
    finally:
        os.close(descriptor)
