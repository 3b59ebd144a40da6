"""An arena: the memory that a worker writes for one peer on its host to read in place.

It is a sparse file in memory, whose descriptor only that peer gets, so it is gone when
both workers are. Each side maps it a segment at a time, as needed. A segment runs from
a power of two to the next.
"""

import bisect
import mmap
import os

from rpcbackends._wire.buffers import address_of
from rpcbackends.transports.local.memory_files import create_file, free_pages, map_range

ARENA_BYTES = 32 << 30  # only blocks in use have pages
FIRST_SEGMENT = 16 << 20
_SEGMENTS = [1 << n for n in range(64) if FIRST_SEGMENT <= 1 << n < ARENA_BYTES]


def segment_of(offset: int) -> int:
    """Return where the offset's segment starts, which is also the segment's size."""
    return 1 << offset.bit_length() - 1


def map_segment(descriptor: int, segment: int) -> mmap.mmap:
    return map_range(descriptor, segment, segment, mmap.MAP_SHARED)


class Arena:
    """The sender's side: allocates blocks by first fit, and frees their pages.

    `SharedMemory` calls it under its lock. Any thread may call `offset_of`.
    """

    def __init__(self) -> None:
        self.descriptor = create_file(b"rpcbackends-arena", ARENA_BYTES)
        self.is_closed = False
        self.segments: dict[int, mmap.mmap] = {}
        self._addresses: dict[int, int] = {}  # by segment; replaced, never changed
        self._gaps = {start: [(start, 2 * start)] for start in _SEGMENTS}  # in order

    def offset_of(self, buffer: memoryview) -> int | None:
        if buffer.readonly:
            return None
        address = address_of(buffer)
        for segment, start in self._addresses.items():
            if 0 <= address - start < segment:
                return segment + address - start
        return None

    def reserve(self, size: int) -> int:
        for segment, gaps in self._gaps.items():
            for index, (start, end) in enumerate(gaps):
                if end - start >= size:
                    self._allocate_pages(segment, start, size)
                    rest = [(start + size, end)] if start + size < end else []
                    gaps[index : index + 1] = rest
                    return start
        raise OSError(f"no room for {size} bytes in an arena of {ARENA_BYTES}")

    def release(self, start: int, size: int) -> None:
        segment, end = segment_of(start), start + size
        free_pages(self.descriptor, start, end)
        gaps = self._gaps[segment]
        first = last = bisect.bisect(gaps, (start, end))
        if last < len(gaps) and gaps[last][0] == end:
            end, last = gaps[last][1], last + 1
        if first and gaps[first - 1][1] == start:
            start, first = gaps[first - 1][0], first - 1
        gaps[first:last] = [(start, end)]
        if end - start == segment:
            self._addresses = {s: a for s, a in self._addresses.items() if s != segment}
            del self.segments[segment]

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._addresses, self.segments = {}, {}
            os.close(self.descriptor)

    def _allocate_pages(self, segment: int, start: int, size: int) -> None:
        memory = self.segments.get(segment) or map_segment(self.descriptor, segment)
        # Or a shortage would show itself later, as SIGBUS.
        os.posix_fallocate(self.descriptor, start, size)
        if segment not in self.segments:
            self.segments[segment] = memory
            self._addresses = {
                **self._addresses,
                segment: address_of(memoryview(memory)),
            }
