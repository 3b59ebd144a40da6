"""A slab: the one copy of a broadcast's data, which all receivers on the host map.

It is a sparse file in memory, whose descriptor goes with the message. Receivers map it
copy-on-write. The sender writes to it again only when all have returned it; one that
stays out for long is cut down to its last message, and left to the kernel, which frees
it after its last reader.
"""

import mmap
import os
import threading
import time
import weakref

import numpy

from rpcbackends._scheduling.signals import finalize
from rpcbackends._wire.buffers import address_of
from rpcbackends.transports.local.memory_files import create_file, free_pages, map_range

_SLAB_BYTES = 1 << 30  # only what is used has pages
_MOST_KEPT = 4
_MOST_OPEN = 32  # each takes a descriptor, until its receivers have read the message


class _Fill:
    used = backed = 0  # the bytes of the last message, and those that have pages

    def __init__(self) -> None:
        self.pid = os.getpid()


def _let_go(descriptor: int, fill: _Fill) -> None:
    """A receiver may keep the last message, and must not pin a larger, earlier one."""
    try:
        if fill.pid == os.getpid():  # a forked child's figures are stale
            free_pages(descriptor, fill.used, fill.backed)
    finally:
        os.close(descriptor)


class Slab:
    """One file in memory. It is free once no buffer here, and no peer, refers to it."""

    def __init__(self, size: int) -> None:
        self.descriptor = create_file(b"rpcbackends-broadcast", size)
        self._fill = _Fill()
        finalize(self, _let_go, self.descriptor, self._fill).atexit = False
        self.memory = map_range(self.descriptor, 0, size, mmap.MAP_SHARED)
        self.address = address_of(memoryview(self.memory))
        self.loans: set[int] = set()
        self.last_needed = time.monotonic()
        self._anchor: weakref.ref[_Anchor] | None = None

    @property
    def used(self) -> int:
        return self._fill.used

    @property
    def backed(self) -> int:
        return self._fill.backed

    def is_free(self) -> bool:
        # In this order: a loan is made while its buffers are alive.
        return (self._anchor is None or self._anchor() is None) and not self.loans

    def begin(self) -> memoryview:
        anchor = numpy.frombuffer(self.memory, numpy.uint8).view(_Anchor)
        anchor.slab, self._anchor, self._fill.used = self, weakref.ref(anchor), 0
        return anchor.data

    def reserve(self, size: int) -> int:
        start, end = self.used, self.used + size + -size % mmap.PAGESIZE
        if end > self.backed:
            # Or a shortage would show itself later, as SIGBUS.
            os.posix_fallocate(self.descriptor, self.backed, end - self.backed)
            self._fill.backed = end
        if 2 * end >= self.backed:
            self.last_needed = time.monotonic()
        self._fill.used = end
        return start


class _Anchor(numpy.ndarray):
    """Every buffer in a slab keeps this alive."""

    slab: Slab


def slab_of(buffer: memoryview) -> Slab | None:
    return buffer.obj.slab if type(buffer.obj) is _Anchor else None


class Slabs:
    """Keeps the slabs that were used lately, as fresh pages cost several copies."""

    def __init__(self, warm_seconds: float) -> None:
        self._warm_seconds = warm_seconds
        self._lock = threading.Lock()
        self._kept: list[Slab] = []
        self._open: weakref.WeakSet[Slab] = weakref.WeakSet()

    def take(self, size: int) -> tuple[Slab, memoryview] | None:
        """Return None if too many broadcasts are still unread."""
        with self._lock:
            fitting = (s for s in self._kept if s.is_free() and len(s.memory) >= size)
            slab = max(fitting, key=lambda s: s.backed, default=None)
            if slab is None:
                if len(self._open) >= _MOST_OPEN:
                    return None
                slab = Slab(max(_SLAB_BYTES, size + -size % mmap.PAGESIZE))
                self._open.add(slab)
                self._kept = [*self._kept[1 - _MOST_KEPT :], slab]
            return slab, slab.begin()

    def clean_up(self) -> bool:
        """Let go of those that were not needed lately, and say whether any is left."""
        cold = time.monotonic() - self._warm_seconds
        with self._lock:
            self._kept = [slab for slab in self._kept if slab.last_needed > cold]
            return bool(self._kept)

    def close(self) -> None:
        self._kept = []
