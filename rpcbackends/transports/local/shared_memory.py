"""Hands out blocks of a worker's arenas.

Fresh pages cost several copies, so a freed block stays warm, with its pages, for a few
seconds. A thread then frees it, so that an idle worker holds no shared memory.
"""

import collections
import functools
import queue
import threading
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import psutil

from rpcbackends._environment import memory_limit
from rpcbackends._scheduling.threads import start_thread
from rpcbackends._wire.buffers import Lease, lend, size_class
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports.local.arenas import Arena, segment_of
from rpcbackends.transports.local.slabs import Slab, Slabs

logger = RuntimeLogger(__name__)

WARM_SECONDS = 3.0
_CLEANUP_SECONDS = 0.5


@functools.cache
def most_idle_bytes() -> float:
    """Return how much is kept warm, over all of a worker's arenas."""
    return min(psutil.virtual_memory().total / 16, memory_limit() / 16, 2 << 30)


class _Block(NamedTuple):
    arena: Arena
    offset: int
    size: int


class SharedMemory:
    """The shared memory that one worker sends from, over all its local connections.

    Any thread may allocate. A shortage is no error: `allocate` returns None, and the
    buffer goes through the socket. The cleanup thread sleeps while nothing is lent.
    """

    def __init__(self) -> None:
        # The cleanup thread calls these. Each says whether it must be called again.
        self.cleanups: set[Callable[[], bool]] = set()
        self._slabs = Slabs(WARM_SECONDS)
        self.cleanups.add(self._slabs.clean_up)
        self._lock = threading.Lock()
        self._lent: set[Lease] = set()
        self._ended: collections.deque[Lease] = collections.deque()
        self._idle: dict[_Block, float] = {}  # since when; the oldest first
        self._warm: dict[tuple[Arena, int], list[_Block]] = {}  # the same, by size
        self._idle_bytes = 0
        self._has_warned = self._is_cleanup_due = False
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends it
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = start_thread("memory", self._run_cleanups)

    def close(self) -> None:
        self._wakeups.put(False)
        self._slabs.close()
        if self._thread is not None:
            self._thread.join(timeout=1)

    def new_arena(self) -> Arena | None:
        try:
            return Arena()
        except OSError as error:
            self.warn(error)
            return None

    def warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "large tensors are taking the slower socket, since shared memory "
                f"is short or unusable: {error}",
                RuntimeWarning,
                stacklevel=2,
            )

    def allocate(self, arena: Arena, size: int) -> memoryview | None:
        rounded = size_class(size)
        try:
            with self._lock:
                if self._ended:
                    self._collect_freed()
                if arena.is_closed:
                    return None
                if warm := self._warm.get((arena, rounded)):
                    block = warm.pop()
                    del self._idle[block]
                    self._idle_bytes -= rounded
                else:
                    block = _Block(arena, self._reserve(arena, rounded), rounded)
                segment = segment_of(block.offset)
                memory, start = arena.segments[segment], block.offset - segment
                buffer, lease = lend(memory, start, size, self._ended.append, block)
                self._lent.add(lease)
        except OSError as error:
            self.warn(error)
            return None
        self.schedule_cleanup()
        return buffer

    def common_allocator(self) -> Callable[[int], memoryview | None]:
        """Return a function that lays one message's buffers end to end in slabs."""
        taken: list[tuple[Slab, memoryview]] = []

        def allocate(size: int) -> memoryview | None:
            try:
                if not taken or taken[-1][0].used + size > len(taken[-1][1]):
                    if (fresh := self._slabs.take(size)) is None:
                        return None
                    taken.append(fresh)
                slab, whole = taken[-1]
                start = slab.reserve(size)
                return whole[start : start + size]
            except OSError as error:
                self.warn(error)
                return None
            finally:
                self.schedule_cleanup()

        return allocate

    def close_arena(self, arena: Arena) -> None:
        """Free its idle blocks. The rest are the peer's, which may be reading them."""
        with self._lock:
            self._collect_freed()
            for block in [block for block in self._idle if block.arena is arena]:
                self._evict(block)
            self._warm = {key: of for key, of in self._warm.items() if of}
            self._lent = {it for it in self._lent if it.subject.arena is not arena}
            arena.close()

    def schedule_cleanup(self) -> None:
        if not self._is_cleanup_due:
            self._is_cleanup_due = True
            self._wakeups.put(True)

    def _run_cleanups(self) -> None:
        timeout = None
        while True:
            try:
                if not self._wakeups.get(timeout=timeout):
                    return
                timeout = _CLEANUP_SECONDS
            except queue.Empty:
                self._is_cleanup_due = False  # first, so that no new use goes unseen
                if self._clean_up():
                    self._is_cleanup_due = True
                else:
                    timeout = None

    def _clean_up(self) -> bool:
        """Give back what has long been idle, and say whether more is left."""
        try:
            are_unfinished = [cleanup() for cleanup in list(self.cleanups)]
            with self._lock:
                self._collect_freed()
                cold = time.monotonic() - WARM_SECONDS
                for block in [b for b, since in self._idle.items() if since < cold]:
                    self._evict(block)
                return bool(self._lent or self._idle) or any(are_unfinished)
        except Exception as error:
            logger.failure("freeing shared memory failed", error)
            return True

    def _reserve(self, arena: Arena, size: int) -> int:
        try:
            return arena.reserve(size)
        except OSError:
            for block in list(self._idle):
                self._evict(block)
            return arena.reserve(size)

    def _collect_freed(self) -> None:
        now = time.monotonic()
        while self._ended:
            lease = self._ended.popleft()
            self._lent.discard(lease)
            block = lease.subject
            if block.arena.is_closed:
                continue
            if block.size > most_idle_bytes():
                block.arena.release(block.offset, block.size)
                continue
            self._warm.setdefault((block.arena, block.size), []).append(block)
            self._idle[block] = now
            self._idle_bytes += block.size
            while self._idle_bytes > most_idle_bytes():
                self._evict(next(iter(self._idle)))

    def _evict(self, block: _Block) -> None:
        del self._idle[block]
        self._idle_bytes -= block.size
        self._warm[block.arena, block.size].remove(block)
        block.arena.release(block.offset, block.size)
