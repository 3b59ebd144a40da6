"""Large messages as a run of chunks, so that small ones can pass between them.

A chunk is a head and pieces of the message's buffers. The first chunk's head is `(body,
sizes)`, where `sizes` are those of all the buffers; later heads are empty. A body too
large for the head travels as one more buffer, at the end.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgpack

from rpcbackends._protocol.frames import Kind, ProtocolError
from rpcbackends._wire.buffers import Missing, pool, why_no_memory

CHUNK_BYTES = 4 << 20
MOST_MESSAGE_BYTES = 1 << 40
MOST_BUFFERS = 500_000
MOST_PIECES = 1024  # in one frame
_MOST_INLINE_BODY = 64 << 10


def split(
    body: bytes, buffers: Sequence[memoryview]
) -> Iterator[tuple[bytes, list[memoryview]]]:
    """Yield each chunk's head and pieces. Only buffers above a chunk's size are cut."""
    inline = len(body) <= _MOST_INLINE_BODY
    if not inline:
        buffers = [*buffers, memoryview(body)]
    head = msgpack.packb((body if inline else None, [len(b) for b in buffers]))
    pieces: list[memoryview] = []
    room = CHUNK_BYTES
    for buffer in buffers:
        for start in range(0, len(buffer), CHUNK_BYTES):
            piece = buffer[start : start + CHUNK_BYTES]
            if len(piece) > room or len(pieces) == MOST_PIECES:
                yield head, pieces
                head, pieces, room = b"", [], CHUNK_BYTES
            pieces.append(piece)
            room -= len(piece)
    yield head, pieces


def writable(buffer: memoryview) -> memoryview:
    """Return the buffer itself, or a copy if it cannot be a tensor's storage."""
    if not buffer.readonly:
        return buffer
    copy = pool.allocate(len(buffer))
    copy[:] = buffer
    return copy


class Assembler:
    """Joins chunks, given in order, into messages.

    A buffer for which there is no memory is skipped, and stands in its message as
    `Missing`, so that only the call that it belongs to fails.
    """

    def __init__(self) -> None:
        self._kind: Kind | None = None
        self._body: bytes | None = None
        self._sizes: Sequence[int] = ()
        self._buffers: list[Any] = []  # each a memoryview or `Missing`
        self._why_no_memory: str | None = None
        self._filled = 0  # bytes in the last buffer, if that is incomplete

    def add(
        self, kind: Kind, head: bytes | memoryview, pieces: Sequence[memoryview]
    ) -> tuple[Kind, bytes | memoryview, list[memoryview]] | None:
        """Return the message's kind, body and buffers, if this chunk completes it."""
        if (kind is Kind.CHUNK) != (self._kind is not None):
            raise ProtocolError("a chunk is out of place")
        if self._kind is None:
            self._body, self._sizes = msgpack.unpackb(head)
            if not (
                all(type(size) is int and size > 0 for size in self._sizes)
                and sum(self._sizes) <= MOST_MESSAGE_BYTES
                and len(self._sizes) <= MOST_BUFFERS + 1
            ):
                raise ProtocolError("a message's sizes are beyond the limits")
            self._kind, self._why_no_memory = kind, why_no_memory(sum(self._sizes))
        for piece in pieces:
            self._place(piece)
        if self._filled or len(self._buffers) < len(self._sizes):
            return None
        kind, buffers, body = self._kind, self._buffers, self._body
        self._kind, self._buffers, self._body = None, [], None
        if body is None and isinstance(buffers[-1], Missing):
            raise MemoryError(buffers[-1].why)  # without a body, no call can be named
        return kind, buffers.pop() if body is None else body, buffers

    def _place(self, piece: memoryview) -> None:
        if not self._filled:
            self._buffers.append(self._begin_buffer(piece))
            if len(piece) == len(self._buffers[-1]):
                return
        buffer, end = self._buffers[-1], self._filled + len(piece)
        if end > len(buffer):
            raise ProtocolError("a chunk holds more data than its message declared")
        if isinstance(piece, Missing):
            self._buffers[-1] = Missing(len(buffer), piece.why)
        elif not isinstance(buffer, Missing):
            buffer[self._filled : end] = piece
        self._filled = end % len(buffer)

    def _begin_buffer(self, piece: memoryview) -> memoryview | Missing:
        size = self._sizes[len(self._buffers)]
        is_body = self._body is None and len(self._buffers) == len(self._sizes) - 1
        if self._why_no_memory is not None and not is_body:
            return Missing(size, self._why_no_memory)
        try:
            # Only address space: pages are backed as the data arrives.
            return writable(piece) if len(piece) == size else pool.allocate(size)
        except (OSError, MemoryError) as error:
            self._why_no_memory = f"it has no memory for {size} bytes: {error}"
            return Missing(size, self._why_no_memory)
