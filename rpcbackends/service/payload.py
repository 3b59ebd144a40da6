"""A payload's bytes on their way out and on their way in, and their digest."""

import hashlib
import threading
from collections.abc import Sequence
from typing import Self

import numpy

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service.segments import (
    SEGMENT_BYTES,
    Hashing,
    Piece,
    SegmentHasher,
    sha256_of,
)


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


class Assembly:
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
        self._ahead: Hashing | None = None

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
