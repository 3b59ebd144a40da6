"""The reading side of a peer's arena: blocks become tensors without a copy."""

import collections
import mmap
import os
import time
import weakref

from rpcbackends._protocol.frames import ProtocolError
from rpcbackends._scheduling.signals import finalize
from rpcbackends._wire.buffers import Lease, Missing, why_no_memory
from rpcbackends.transports.local.arenas import (
    ARENA_BYTES,
    FIRST_SEGMENT,
    map_segment,
    segment_of,
)
from rpcbackends.transports.local.loans import Loan, loans
from rpcbackends.transports.local.memory_files import copy_range, free_pages
from rpcbackends.transports.local.shared_memory import WARM_SECONDS


class PeerArena:
    """Maps a peer's arena, and notes in `returned` the blocks that the peer may reuse.

    The connection's reader borrows, the cleanup thread unmaps, and any thread may
    close. A tensor over a block stays valid after `close`, and after the peer's death.
    """

    def __init__(self, descriptor: int) -> None:
        if os.fstat(descriptor).st_size != ARENA_BYTES:
            raise OSError("the peer's arena has the wrong size")
        self._descriptor = os.dup(descriptor)
        finalize(self, os.close, self._descriptor).atexit = False
        self._pid = os.getpid()
        self._segments: dict[int, weakref.ref[mmap.mmap]] = {}
        self._warm: dict[int, mmap.mmap] = {}  # mapped though no tensor needs them
        self._last_used = 0.0
        self._is_closed = False
        self.returned: collections.deque[int] = collections.deque()  # offsets

    def borrow(self, offset: int, size: int) -> memoryview | Missing:
        """Return a block's bytes. Its offset joins `returned` once they are unused."""
        is_inside = FIRST_SEGMENT <= offset < offset + size <= ARENA_BYTES
        if (
            offset % mmap.PAGESIZE
            or not is_inside
            or offset + size > 2 * segment_of(offset)
        ):
            raise ProtocolError(f"no block has {size} bytes at offset {offset}")
        with loans.lock:
            buffer = None if self._is_closed else self._in_place(offset, size)
        if buffer is not None:
            return buffer
        copy = self._copy(offset, size)
        if self._is_closed:  # which frees pages, so the copy may be of zeros
            raise ConnectionError("the connection is closed")
        self.returned.append(offset)
        return copy

    def clean_up(self) -> bool:
        """Unmap what has long been unused, and say whether more is left to do."""
        if time.monotonic() - self._last_used > WARM_SECONDS:
            self._warm = {}
        loans.collect()
        return bool(self._warm or loans.count)

    def close(self) -> None:
        """Free the pages of all blocks now, or as soon as their tensors are gone.

        The peer cannot do so: it may be dead, and does not know what is still in use
        here.
        """
        with loans.lock:
            if self._is_closed:
                return
            self._is_closed, self._warm = True, {}
            kept = loans.returning_to(self.returned)
        for lease in kept:
            if (anchor := lease()) is not None:
                finalize(anchor, self._free_all_but, kept).atexit = False
        anchor = None
        self._free_all_but(kept)

    def _free_all_but(self, leases: list[Lease]) -> None:
        if os.getpid() != self._pid:
            return
        start = 0
        for offset, size in sorted(it.subject[:2] for it in leases if it() is not None):
            free_pages(self._descriptor, start, offset)
            start = max(start, offset + size + -size % mmap.PAGESIZE)
        free_pages(self._descriptor, start, ARENA_BYTES)

    def _in_place(self, offset: int, size: int) -> memoryview | None:
        if not loans.may_lend():
            return None
        segment = segment_of(offset)
        mapped = self._segments.get(segment)
        if mapped is None or (memory := mapped()) is None:
            try:
                memory = map_segment(self._descriptor, segment)
            except OSError:  # a copy needs less address space
                return None
            mapped = self._segments[segment] = weakref.ref(memory)
        self._warm[segment], self._last_used = memory, time.monotonic()
        return loans.lend(memory, Loan(offset, size, mapped, self.returned))

    def _copy(self, offset: int, size: int) -> memoryview | Missing:
        if (why := why_no_memory(size)) is not None:
            return Missing(size, why)
        try:
            return copy_range(self._descriptor, offset, size)
        except (OSError, MemoryError) as error:
            return Missing(size, f"it has no memory for {size} bytes: {error}")
