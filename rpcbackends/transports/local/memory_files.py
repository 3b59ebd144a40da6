"""Files that exist only in memory, and their mappings. Arenas and slabs are such files.

They come from `memfd_create`, so they take nothing from /dev/shm, which a container
keeps small and a `DataLoader` needs. With no name, none can be opened by another user,
or be left behind.
"""

import ctypes
import mmap
import os

from rpcbackends._wire.buffers import address_of, pool

_CLOSE_ON_EXEC = 1  # of memfd_create
_FIXED, _NO_RESERVE = 0x10, 0x4000  # flags of mmap
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

libc = ctypes.CDLL(None, use_errno=True)


def create_file(label: bytes, size: int) -> int:
    """Return the descriptor of a sparse file. `label` shows in /proc."""
    # Not through `os`: conda's Pythons are built without it.
    if (descriptor := libc.memfd_create(label, _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def map_range(descriptor: int, start: int, size: int, sharing: int) -> mmap.mmap:
    """Map part of a file. `sharing` is `MAP_SHARED` or `MAP_PRIVATE`."""
    # Over anonymous memory, since Python's own mapping of a file costs a descriptor.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    address = ctypes.c_void_p(address_of(memoryview(memory)))
    length, offset = ctypes.c_int64(size), ctypes.c_int64(start)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, sharing | _FIXED | _NO_RESERVE
    if libc.mmap(address, length, access, flags, descriptor, offset) == -1:
        raise OSError(ctypes.get_errno(), "cannot map shared memory")
    memory.madvise(mmap.MADV_DONTDUMP)  # a core dump would fill in every hole
    return memory


def copy_range(descriptor: int, start: int, size: int) -> memoryview:
    copy, filled = pool.allocate(size), 0
    while filled < size:
        filled += os.preadv(descriptor, [copy[filled:]], start + filled)
    return copy


def free_pages(descriptor: int, start: int, end: int) -> None:
    span = ctypes.c_int64(start), ctypes.c_int64(end - start)
    if start < end and libc.fallocate(descriptor, _PUNCH_HOLE, *span):
        raise OSError(ctypes.get_errno(), "cannot free shared memory")
