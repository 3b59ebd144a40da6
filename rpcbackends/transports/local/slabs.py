"""A slab: the one copy of a broadcast's data, which all receivers on the host map.

It is a sparse file in memory, whose descriptor goes with the message. Receivers map it
copy-on-write. The sender writes to it again only when all have returned it; one that
stays out for long is left to the kernel, which frees it after its last reader.
"""

import mmap
import os
import threading
import time
import weakref

import numpy

from rpcbackends._scheduling.signals import finalize
from rpcbackends._wire.buffers import address_of
from rpcbackends.transports.local.memory_files import create_file, map_range

_SLAB_BYTES = 1 << 30  # only what is used has pages
_MOST_KEPT = 4


class Slab:
    """One file in memory. It is free once no buffer here, and no peer, refers to it."""

    def __init__(self, size: int) -> None:
        self.descriptor = create_file(b"rpcbackends-broadcast", size)
        finalize(self, os.close, self.descriptor).atexit = False
        self.memory = map_range(self.descriptor, 0, size, mmap.MAP_SHARED)
        self.address = address_of(memoryview(self.memory))
        self.loans: set[int] = set()
        self.used = self.backed = 0
        self.last_needed = time.monotonic()
        self._anchor: weakref.ref[_Anchor] | None = None

    def is_free(self) -> bool:
        # In this order: a loan is made while its buffers are alive.
        return (self._anchor is None or self._anchor() is None) and not self.loans

    def begin(self) -> memoryview:
        anchor = numpy.frombuffer(self.memory, numpy.uint8).view(_Anchor)
        anchor.slab, self._anchor, self.used = self, weakref.ref(anchor), 0
        return anchor.data

    def reserve(self, size: int) -> int:
        start, end = self.used, self.used + size + -size % mmap.PAGESIZE
        if end > self.backed:
            # Or a shortage would show itself later, as SIGBUS.
            os.posix_fallocate(self.descriptor, self.backed, end - self.backed)
            self.backed = end
        if 2 * end >= self.backed:
            self.last_needed = time.monotonic()
        self.used = end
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

    def take(self, size: int) -> tuple[Slab, memoryview]:
        with self._lock:
            fitting = (s for s in self._kept if s.is_free() and len(s.memory) >= size)
            slab = max(fitting, key=lambda s: s.backed, default=None)
            if slab is None:
                slab = Slab(max(_SLAB_BYTES, size + -size % mmap.PAGESIZE))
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
