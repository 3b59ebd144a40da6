"""SHA-256 on several cores. One core hashes more slowly than a fast network carries."""

import collections
import contextlib
import hashlib
import queue
import threading
import weakref
from collections.abc import Iterable, Iterator

from rpcbackends._environment import usable_cores

SEGMENT_BYTES = 256 << 10
_MOST_THREADS = 8

Piece = bytes | memoryview


def sha256_of(pieces: Iterable[Piece]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def cut(pieces: Iterable[Piece], size: int) -> Iterator[list[memoryview]]:
    """Regroup bytes, uncopied, into runs of `size`. The last may be shorter."""
    run: list[memoryview] = []
    room = size
    for whole in pieces:
        piece = memoryview(whole)
        while len(piece) >= room:
            yield [*run, piece[:room]]
            piece, run, room = piece[room:], [], size
        if piece:
            run.append(piece)
            room -= len(piece)
    if run:
        yield run


class Hashing:
    """The segments of some bytes, which any number of threads hash together."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._left = collections.deque(enumerate(cut(pieces, SEGMENT_BYTES)))
        self._done: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self.count = len(self._left)

    def work(self) -> None:
        while True:
            try:
                index, segment = self._left.popleft()
            except IndexError:
                return
            self._done.put((index, sha256_of(segment)))

    def abandon(self) -> None:
        self._left.clear()

    def finish(self) -> bytes:
        """Return the segments' digests, joined. Waits for no helper yet to begin."""
        self.work()
        done = sorted([self._done.get() for _ in range(self.count)])
        return b"".join([digest for _, digest in done])


class SegmentHasher:
    """Helper threads, which start when they are first needed.

    A hand-off through `ThreadPoolExecutor` would cost half of what a helper saves.
    """

    def __init__(self) -> None:
        self._most = min(usable_cores(), _MOST_THREADS) - 1
        self._lock = threading.Lock()
        self._helpers: list[threading.Thread] = []
        self._calls: queue.SimpleQueue[Hashing | None] = queue.SimpleQueue()
        # Helpers also end if nobody closes this, since they hold only the queue.
        weakref.finalize(self, self._calls.put, None)

    def begin(self, pieces: Iterable[Piece]) -> Hashing:
        hashing = Hashing(pieces)
        wanted = min(self._most, hashing.count - 1)
        if wanted > len(self._helpers):
            self._grow(wanted)
        for _ in range(min(wanted, len(self._helpers))):
            self._calls.put(hashing)
        return hashing

    def _grow(self, wanted: int) -> None:
        # Python starts no thread while it exits. `finish` then does all the work.
        with self._lock, contextlib.suppress(RuntimeError):
            while len(self._helpers) < min(wanted, self._most):
                name = "rpcbackends-service-hash"
                helper = threading.Thread(None, _help, name, [self._calls], daemon=True)
                helper.start()
                self._helpers.append(helper)

    def close(self) -> None:
        with self._lock:
            self._most = 0
            self._calls.put(None)
            for helper in self._helpers:
                helper.join()


def _help(calls: "queue.SimpleQueue[Hashing | None]") -> None:
    while (hashing := calls.get()) is not None:
        hashing.work()
    calls.put(None)  # for the next helper
