"""A payload's bytes on their way out and on their way in, and their digest.

The signed header holds the payload's SHA-256, and one core hashes more slowly than a
fast network carries. So a large payload is hashed in segments, which helper threads
share with the thread that needs the digest.
"""

import collections
import contextlib
import hashlib
import queue
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy

from rpcbackends._environment import usable_cores
from rpcbackends._wire.generated import service_pb2 as pb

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


class SegmentQueue:
    """The segments of some bytes, which any number of threads take and hash."""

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
    """The helper threads of one client or server. They start when first needed.

    Any thread may call `begin`. A hand-off through `ThreadPoolExecutor` would cost half
    of what a helper saves.
    """

    def __init__(self) -> None:
        self._most = min(usable_cores(), _MOST_THREADS) - 1
        self._lock = threading.Lock()
        self._helpers: list[threading.Thread] = []
        self._calls: queue.SimpleQueue[SegmentQueue | None] = queue.SimpleQueue()
        # Helpers also end if nobody closes this, since they hold only the queue.
        weakref.finalize(self, self._calls.put, None)

    def begin(self, pieces: Iterable[Piece]) -> SegmentQueue:
        hashing = SegmentQueue(pieces)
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


def _help(calls: "queue.SimpleQueue[SegmentQueue | None]") -> None:
    while (hashing := calls.get()) is not None:
        hashing.work()
    calls.put(None)  # for the next helper


class FrameError(ValueError):
    """Frames are malformed, or disagree with their header."""


class Payload:
    """Encoded bytes in pieces, which may be the memory of live tensors."""

    __slots__ = ("_digests", "_hashing", "pieces", "size")

    def __init__(self, pieces: Sequence[Piece] = ()) -> None:
        self.pieces = pieces
        self.size = sum(map(len, pieces))
        self._digests: dict[bool, bytes] = {}
        self._hashing = threading.Lock()

    def freeze(self) -> None:
        """Copy the bytes, so that the tensors may change before they are sent."""
        self.pieces = [b"".join(self.pieces)]

    def digest(self, hasher: SegmentHasher | None) -> tuple[bytes, bool]:
        """Return the digest, and whether it is segmented. That takes a `hasher`."""
        is_segmented = hasher is not None and self.size > SEGMENT_BYTES
        with self._hashing:  # A pool sends one payload to many peers at once.
            if (digest := self._digests.get(is_segmented)) is None:
                hashed = self.pieces
                if hasher is not None and is_segmented:
                    hashed = [hasher.begin(hashed).finish()]
                digest = self._digests[is_segmented] = sha256_of(hashed)
        return digest, is_segmented


class IncomingPayload:
    """A payload on its way in, under a header that need not be verified yet.

    As a context manager, it has helpers hash a payload that came in one frame while
    the caller checks the signature.
    """

    buffer: memoryview

    def __init__(
        self,
        header: pb.RequestHeader | pb.ReplyHeader,
        first: Piece,
        hasher: SegmentHasher,
    ) -> None:
        self.missing = header.payload_size
        self._first = first
        self._expected = header.payload_sha256
        self._hasher = hasher if header.segmented_digest else None
        self._digest = hashlib.sha256()
        self._ahead: SegmentQueue | None = None

    def __enter__(self) -> Self:
        if self._hasher is not None and len(self._first) == self.missing:
            self._ahead = self._hasher.begin([self._first])
        return self

    def __exit__(self, *exception: object) -> None:
        if self._ahead is not None:
            self._ahead.abandon()
        self._first, self._ahead = b"", None

    def accept(self) -> None:
        """Take in the first frame's data. Check the size against a limit first."""
        # Untouched pages cost nothing, so a claimed size alone uses no memory.
        self.buffer = numpy.empty(self.missing, numpy.uint8).data
        self.add(self._first)

    def add(self, data: Piece) -> None:
        if len(data) > self.missing:
            raise FrameError("the frames hold more data than the header announces")
        start = len(self.buffer) - self.missing
        end = start + len(data)
        self.buffer[start:end] = data
        self.missing -= len(data)
        if self._hasher is None:
            self._digest.update(data)
        elif data:
            start -= start % SEGMENT_BYTES
            end -= end % SEGMENT_BYTES if self.missing else 0
            hashing = self._ahead or self._hasher.begin([self.buffer[start:end]])
            self._digest.update(hashing.finish())

    def is_intact(self) -> bool:
        return self._digest.digest() == self._expected
