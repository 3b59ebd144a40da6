"""The memory that a worker writes for one peer on its host to read in place.

An arena is a sparse file in /dev/shm that never has a name: only its descriptor is
passed. So no other user can open it, and it is gone when both workers are.
"""

import bisect
import collections
import mmap
import os
import threading
import warnings
from typing import NamedTuple

from rpcbackends.wire.buffers import address_of, lease, size_class

FOLDER = "/dev/shm"
ARENA_BYTES = 16 << 30  # of address space; only blocks in use have pages
MOST_IDLE_BYTES = 256 << 20  # kept warm, over all of a worker's arenas


class _Block(NamedTuple):
    arena: "Arena"
    offset: int
    size: int


class SharedMemory:
    """A worker's arenas, and the idle blocks that it keeps in them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._freed: collections.deque[_Block] = collections.deque()
        self._idle: dict[_Block, None] = {}  # the least recently used first
        self._idle_bytes = 0
        self._has_warned = False

    def new_arena(self) -> "Arena | None":
        try:
            return Arena()
        except OSError as error:
            self.warn(error)
            return None

    def warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"large tensors are taking the slower socket, since shared memory in "
                f"{FOLDER} is short or unusable: {error}",
                RuntimeWarning,
                stacklevel=2,
            )

    def allocate(self, arena: "Arena", size: int) -> memoryview | None:
        rounded = size_class(size)
        try:
            with self._lock:
                self._absorb_freed()
                if warm := arena.warm.get(rounded):
                    block = warm.pop()
                    del self._idle[block]
                    self._idle_bytes -= rounded
                elif arena.is_closed:
                    return None
                else:
                    block = _Block(arena, self._reserve(arena, rounded), rounded)
        except OSError as error:
            self.warn(error)
            return None
        return lease(arena.memory, block.offset, size, lambda: self._free(block))

    def close_arena(self, arena: "Arena") -> None:
        with self._lock:
            self._absorb_freed()
            for block in [block for block in self._idle if block.arena is arena]:
                self._evict(block)
            arena.close()

    def _reserve(self, arena: "Arena", size: int) -> int:
        try:
            return arena.reserve(size)
        except OSError:
            for block in list(self._idle):
                self._evict(block)
            return arena.reserve(size)

    def _free(self, block: _Block) -> None:
        self._freed.append(block)
        if self._lock.acquire(blocking=False):  # a finalizer must not wait
            try:
                self._absorb_freed()
            finally:
                self._lock.release()

    def _absorb_freed(self) -> None:
        while self._freed:
            block = self._freed.popleft()
            if block.arena.is_closed:
                continue  # the peer may still be using it
            if block.size > MOST_IDLE_BYTES:
                block.arena.release(block.offset, block.size)
                continue
            block.arena.warm.setdefault(block.size, []).append(block)
            self._idle[block] = None
            self._idle_bytes += block.size
            while self._idle_bytes > MOST_IDLE_BYTES:
                self._evict(next(iter(self._idle)))

    def _evict(self, block: _Block) -> None:
        del self._idle[block]
        self._idle_bytes -= block.size
        block.arena.warm[block.size].remove(block)
        block.arena.release(block.offset, block.size)


class Arena:
    def __init__(self) -> None:
        self.descriptor = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600)
        try:
            os.ftruncate(self.descriptor, ARENA_BYTES)
            self.memory = map_arena(self.descriptor)
        except OSError:
            os.close(self.descriptor)
            raise
        self.is_closed = False
        self.warm: dict[int, list[_Block]] = {}  # by size
        self._start = address_of(memoryview(self.memory))
        self._gaps = [(0, ARENA_BYTES)]  # (start, end), in order

    def offset_of(self, buffer: memoryview) -> int | None:
        if buffer.readonly:
            return None
        offset = address_of(buffer) - self._start
        return offset if 0 <= offset < ARENA_BYTES else None

    def reserve(self, size: int) -> int:
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                # Or a full /dev/shm would show itself later, as SIGBUS.
                os.posix_fallocate(self.descriptor, start, size)
                rest = [(start + size, end)] if start + size < end else []
                self._gaps[index : index + 1] = rest
                return start
        raise OSError(f"no room for {size} bytes in an arena of {ARENA_BYTES}")

    def release(self, start: int, size: int) -> None:
        self.memory.madvise(mmap.MADV_REMOVE, start, size)
        gaps, end = self._gaps, start + size
        first = last = bisect.bisect(gaps, (start, end))
        if last < len(gaps) and gaps[last][0] == end:
            end, last = gaps[last][1], last + 1
        if first and gaps[first - 1][1] == start:
            start, first = gaps[first - 1][0], first - 1
        gaps[first:last] = [(start, end)]

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            os.close(self.descriptor)


def map_arena(descriptor: int) -> mmap.mmap:
    memory = mmap.mmap(descriptor, ARENA_BYTES)
    memory.madvise(mmap.MADV_DONTDUMP)  # a core dump would fill in every hole
    return memory
