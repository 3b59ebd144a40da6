"""The reading side of a peer's slabs: private mappings, which are copied on writing.

Mapping a slab's pages anew makes a repeated broadcast much slower, so an idle mapping
is kept. It can be used again only if the program wrote to none of its pages, as those
no longer follow the slab. Only /proc/self/pagemap tells that.
"""

import collections
import mmap
import os
import threading
import time
from typing import NamedTuple

import numpy

from rpcbackends._process import on_fork
from rpcbackends._protocol.frames import ProtocolError
from rpcbackends._wire.buffers import Lease, Missing, address_of, lend
from rpcbackends.transports.local.memory_files import copy_range, map_range
from rpcbackends.transports.local.shared_memory import WARM_SECONDS

_MOST_MAPPED = 256  # a program may keep what it receives; past this, it gets copies
_MOST_IDLE = 4
# The top three bits of an entry in /proc/self/pagemap: present, swapped, from a file.
_PAGE_STATE_SHIFT, _PRESENT_AND_SHARED = 61, 0b101

_Range = tuple[int, int, int]  # a file's inode, and a range in it


class _Forks:
    count = 0

    @classmethod
    def note(cls) -> None:
        cls.count += 1


on_fork(before=_Forks.note, in_parent=_Forks.note)


class _View(NamedTuple):
    loan: int
    range_: _Range
    memory: mmap.mmap
    forks: int


class SlabViews:
    """One connection's mappings. Its reader borrows, and any thread may collect."""

    def __init__(self, returned: collections.deque[int]) -> None:
        self._returned = returned
        self._lock = threading.Lock()
        self._leases: set[Lease] = set()
        self.ended: collections.deque[Lease] = collections.deque()
        self._idle: dict[_Range, tuple[mmap.mmap, float]] = {}

    def borrow(
        self, loan: int, descriptor: int | None, start: int, end: int
    ) -> memoryview | Missing:
        """Return that range of a slab. `loan` is returned once the bytes are unused."""
        self.collect()
        try:
            if descriptor is None:
                raise OSError("it has too many open files")
            file = os.fstat(descriptor)
            if start % mmap.PAGESIZE or not 0 <= start < end <= file.st_size:
                raise ProtocolError(f"no slab has bytes from {start} to {end}")
            if len(self._leases) < _MOST_MAPPED:
                return self._in_place(loan, descriptor, (file.st_ino, start, end))
            found: memoryview | Missing = copy_range(descriptor, start, end - start)
        except ProtocolError:
            raise
        except (OSError, MemoryError) as error:
            found = Missing(end - start, f"it cannot map shared memory: {error}")
        self._returned.append(loan)
        return found

    def _in_place(self, loan: int, descriptor: int, range_: _Range) -> memoryview:
        _, start, end = range_
        forks = _Forks.count
        with self._lock:
            memory, _ = self._idle.pop(range_, (None, 0))
        if memory is None or not _is_unwritten(memory):
            memory = map_range(descriptor, start, end - start, mmap.MAP_PRIVATE)
        view = _View(loan, range_, memory, forks)
        buffer, lease = lend(memory, 0, end - start, self.ended.append, view)
        self._leases.add(lease)
        return buffer

    def collect(self) -> None:
        with self._lock:
            while self.ended:
                self._leases.discard(lease := self.ended.popleft())
                view = lease.subject
                # A forked child may read it for ever, so it must never be rewritten.
                if view.forks == _Forks.count:
                    self._returned.append(view.loan)
                    self._idle[view.range_] = view.memory, time.monotonic()
                    if len(self._idle) > _MOST_IDLE:
                        del self._idle[next(iter(self._idle))]

    def clean_up(self) -> bool:
        """Unmap what has long been unused, and say whether more is left to do."""
        self.collect()
        cold = time.monotonic() - WARM_SECONDS
        with self._lock:
            self._idle = {k: idle for k, idle in self._idle.items() if idle[1] > cold}
            return bool(self._idle or self._leases)

    def close(self) -> None:
        with self._lock:
            self._leases.clear()
            self.ended.clear()
            self._idle.clear()


def _is_unwritten(memory: mmap.mmap) -> bool:
    """Say whether the kernel vouches that no page has become a private copy."""
    first = address_of(memoryview(memory)) // mmap.PAGESIZE
    entries = numpy.zeros(-(-len(memory) // mmap.PAGESIZE), numpy.uint64)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pages:
            count = os.preadv(pages.fileno(), [entries.data], first * entries.itemsize)
    except OSError:
        return False
    states = entries >> numpy.uint64(_PAGE_STATE_SHIFT)
    shared = states == _PRESENT_AND_SHARED
    is_clean = shared.any() and (shared | (states == 0)).all()
    return count == entries.nbytes and bool(is_clean)
