"""Reusable memory for large messages. Fresh pages cost several times a copy."""

import ctypes
import functools
import mmap
import threading
import weakref
from collections.abc import Callable

import numpy

_SMALLEST_POOLED = 128 << 10
_HUGE_PAGE = 2 << 20
_MOST_IDLE_BYTES = 256 << 20

_leases: dict[int, tuple[weakref.ref[numpy.ndarray], Callable[[], None]]] = {}


def lease(
    memory: mmap.mmap, offset: int, size: int, give_back: Callable[[], None]
) -> memoryview:
    """View part of `memory`, and call `give_back` once nothing refers to that part.

    It is called from a finalizer, on any thread, so it must not wait for a lock.
    """
    # Every slice of the view, and every tensor over one, keeps this array alive.
    anchor = numpy.frombuffer(memory, numpy.uint8, size, offset)
    watcher = weakref.ref(anchor, _end_lease)
    _leases[id(watcher)] = (watcher, give_back)
    return anchor.data


def _end_lease(watcher: object, leases: dict = _leases) -> None:
    # `leases` is bound early because globals are cleared at interpreter exit.
    leases.pop(id(watcher))[1]()


def size_class(size: int) -> int:
    """Round up by at most an eighth, so that similar sizes share blocks."""
    step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))
    return -(-size // step) * step


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class BufferPool:
    """Hands out writable buffers, and takes each back when its last user is gone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[mmap.mmap] = []  # the most recently used last
        self._idle_bytes = 0

    def allocate(self, size: int) -> memoryview:
        if size < _SMALLEST_POOLED:
            return numpy.empty(size, numpy.uint8).data
        block = self._take(size_class(size))
        return lease(block, 0, size, lambda: self._keep(block))

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()
            self._idle_bytes = 0

    def _take(self, size: int) -> mmap.mmap:
        # Never waits: a forked child may have inherited the lock held.
        if self._lock.acquire(blocking=False):
            try:
                for index in range(len(self._idle) - 1, -1, -1):
                    if len(self._idle[index]) == size:
                        self._idle_bytes -= size
                        return self._idle.pop(index)
            finally:
                self._lock.release()
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if size >= _HUGE_PAGE:
            advise_huge_pages(block)
        return block

    def _keep(self, block: mmap.mmap) -> None:
        if len(block) > _MOST_IDLE_BYTES or not self._lock.acquire(blocking=False):
            return
        try:
            self._idle.append(block)
            self._idle_bytes += len(block)
            while self._idle_bytes > _MOST_IDLE_BYTES:
                self._idle_bytes -= len(self._idle.pop(0))
        finally:
            self._lock.release()


def advise_huge_pages(block: mmap.mmap) -> None:
    try:
        block.madvise(mmap.MADV_HUGEPAGE)
    except (AttributeError, OSError):
        return  # only a hint, which this system does not take


@functools.cache
def keep_freed_memory_warm() -> None:
    """Make glibc reuse the memory of gRPC's messages, not hand it back to the kernel.

    Faulting those pages in again costs more than copying them. Freeing one large
    block, as any program may, raises glibc's thresholds to that size.
    """
    numpy.empty(30 << 20, numpy.uint8)


pool = BufferPool()
