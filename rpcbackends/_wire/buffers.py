"""Reusable memory for large messages.

Touching fresh pages costs several times a copy, so blocks are used again. But a
received buffer becomes a tensor's storage, which the program may keep for as long as it
likes. So a block is lent through a NumPy array that every view of it keeps alive, and a
weak reference to that array, a `Lease`, tells when the block is free.
"""

import collections
import ctypes
import functools
import mmap
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import psutil

from rpcbackends._environment import memory_below_limit, memory_limit

_SMALLEST_POOLED = 128 << 10
_HUGE_PAGE = 2 << 20
_MOST_POOLED_BYTES = int(min(512 << 20, memory_limit() / 8))  # in use or idle
WORTH_CHECKING_BYTES = 32 << 20
_WAIT_FOR_MEMORY, _PAUSE = 30.0, 0.05  # seconds
_QUICK_COPY_BYTES = 512 << 10

_ADDRESS = ctypes.c_void_p
copy_holding_gil = ctypes.PYFUNCTYPE(_ADDRESS, _ADDRESS, _ADDRESS, ctypes.c_size_t)(
    ("memmove", ctypes.PyDLL(None))
)


class Missing:
    """Stands in a received message for a buffer that there was no memory for."""

    def __init__(self, size: int, why: str) -> None:
        self.why = why
        self._size = size

    def __len__(self) -> int:
        return self._size


class Lease(weakref.ref[numpy.ndarray]):
    """Ends when no view of the lent memory is left.

    `subject` is the lender's own record of what it lent.
    """

    __slots__ = ("subject",)
    __hash__, __eq__ = object.__hash__, object.__eq__
    subject: Any


def lend(
    memory: mmap.mmap,
    start: int,
    size: int,
    on_end: Callable[[Lease], Any],
    subject: Any,
) -> tuple[memoryview, Lease]:
    """View part of `memory`. If the lease is kept, it goes to `on_end` when it ends.

    The collector calls `on_end` in the middle of any code, where a lock may be held or
    a signal may land. So it must not be a Python function: a deque's `append` serves.
    """
    # Every slice of the view, and every tensor over one, keeps this array alive.
    anchor = numpy.frombuffer(memory, numpy.uint8, size, start)
    lease = Lease(anchor, on_end)
    lease.subject = subject
    return anchor.data, lease


def why_no_memory(size: int) -> str | None:
    """Say why this process cannot take that many more bytes, if it cannot.

    The kernel would promise them all the same, and kill us as they arrived.
    """
    if size < WORTH_CHECKING_BYTES:
        return None
    if size > (free := room_in_cgroup(size)):
        return f"its cgroup's limit leaves only {free} bytes of memory free"
    try:
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
        if size <= _MOST_POOLED_BYTES:
            return None
        free = psutil.virtual_memory().available + psutil.swap_memory().free
    except OSError as error:
        return f"it has no memory for {size} bytes: {error}"
    return None if size <= free else f"its host has only {free} bytes of memory free"


def room_in_cgroup(wanted: int) -> float:
    """Return the bytes left below the limit, emptying the pool if they are too few."""
    if wanted <= (free := memory_below_limit()):
        return free
    pool.clear()
    return memory_below_limit()


def size_class(size: int) -> int:
    """Round up by at most an eighth, so that similar sizes share blocks."""
    step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))
    return -(-size // step) * step


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def copy_memory(target: int, source: int | bytes, size: int) -> None:
    """Copy bytes. A short copy keeps the GIL, as getting it back would take longer."""
    move = copy_holding_gil if size <= _QUICK_COPY_BYTES else ctypes.memmove
    move(target, source, size)


class BufferPool:
    """Hands out writable buffers, and reuses each when its last view is gone.

    Any thread may allocate. One that finds the lock taken gets fresh memory instead.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._leases: dict[Lease, None] = {}  # each block's last; the oldest first
        self._ended: collections.deque[Lease] = collections.deque()
        self._idle: dict[int, dict[Lease, None]] = collections.defaultdict(dict)
        self._bytes = 0

    def allocate(self, size: int) -> memoryview:
        if size < _SMALLEST_POOLED:
            return numpy.empty(size, numpy.uint8).data
        rounded = size_class(size)
        # Never waits: a forked child may have inherited the lock held.
        if rounded > _MOST_POOLED_BYTES or not self._lock.acquire(blocking=False):
            return memoryview(_new_block(rounded))[:size]
        try:
            block = self._take(rounded)
            buffer, lease = lend(block, 0, size, self._ended.append, block)
            self._leases[lease] = None
            self._bytes += rounded
            return buffer
        finally:
            self._lock.release()

    def allocate_or_wait(self, size: int) -> memoryview:
        """Wait out a shortage: failing inside a packet would lose the peer."""
        deadline = time.monotonic() + _WAIT_FOR_MEMORY
        while True:
            try:
                return self.allocate(size)
            except (OSError, MemoryError) as error:
                if time.monotonic() > deadline:
                    raise MemoryError(f"no memory for {size} bytes: {error}") from None
                self.clear()
                time.sleep(_PAUSE)

    def clear(self) -> None:
        if self._lock.acquire(timeout=1):
            self._leases.clear()
            self._ended.clear()
            self._idle.clear()
            self._bytes = 0
            self._lock.release()

    def _take(self, size: int) -> mmap.mmap:
        while self._ended:
            if (lease := self._ended.popleft()) in self._leases:
                self._idle[len(lease.subject)][lease] = None
        if idle := self._idle.get(size):
            return self._forget(next(reversed(idle)))
        while self._bytes + size > _MOST_POOLED_BYTES:
            self._forget(next(iter(self._leases)))  # one in use is freed when it ends
        return _new_block(size)

    def _forget(self, lease: Lease) -> mmap.mmap:
        block = lease.subject
        del self._leases[lease]
        self._idle[len(block)].pop(lease, None)
        self._bytes -= len(block)
        return block


def _new_block(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE:
        advise_huge_pages(block)
    return block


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
