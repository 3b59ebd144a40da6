"""Frames over a stream.

Each is the length of its header and the number of its buffers, the size of each
buffer (all 4 bytes, little-endian), the header, and then the buffers.
"""

import socket
import struct
import threading
from collections.abc import Callable, Sequence

from rpcbackends._protocol import packets
from rpcbackends._protocol.frames import ProtocolError
from rpcbackends._wire.buffers import pool
from rpcbackends.transports.base import Connection, Frame
from rpcbackends.transports.tcp.byte_streams import Pieces, Stream, without_first
from rpcbackends.transports.tcp.paired_sockets import PairedSockets

_COUNTS = struct.Struct("<II")
_WITHOUT_WAITING = int(socket.MSG_DONTWAIT)
_new_tuple = tuple.__new__


class TcpConnection(Connection):
    """Frames over a pair of sockets, dialled on first use so `close` can stop that.

    One thread sends and one receives. `try_send` may write part of a frame, and the
    next `send` finishes it.
    """

    label = "tcp"
    resumable = True
    detects_silence = True
    is_reliable = True

    _stream: Stream

    def __init__(
        self, sockets: PairedSockets, open_stream: Callable[[], Stream]
    ) -> None:
        self._sockets = sockets
        self._open_stream: Callable[[], Stream] | None = open_stream
        self._opening = threading.Lock()
        self._sending = threading.Lock()
        self._unsent: Pieces = []
        self._half_sent: Sequence[memoryview] | None = None  # the buffers of that frame
        self._unread = b""

    def _open(self) -> None:
        with self._opening:
            if self._open_stream is not None:
                try:
                    self._stream = self._open_stream()
                    self._stream.shake_hands()
                except OSError:
                    self._sockets.close()
                    raise
                self._open_stream = None

    def send(self, frames: Sequence[Frame]) -> None:
        if self._open_stream is not None:
            self._open()
        with self._sending:
            # The link offers again the frame that `try_send` began: skip it.
            begun, self._half_sent = self._half_sent, None
            pieces = _pieces([frame for frame in frames if frame.buffers is not begun])
            rest, self._unsent = self._unsent + self._stream.encrypt(pieces), []
            while rest:
                rest = self._stream.write(rest)

    def try_send(self, frame: Frame) -> bool:
        if self._open_stream is not None or not self._sending.acquire(blocking=False):
            return False
        try:
            if self._unsent:
                return False
            self._unsent = self._stream.encrypt(_pieces((frame,)))
            self._unsent = self._stream.write(self._unsent, _WITHOUT_WAITING)
            if self._unsent and frame.buffers:
                self._half_sent = frame.buffers
            return not self._unsent
        finally:
            self._sending.release()

    def receive(self) -> Sequence[Frame]:
        if self._open_stream is not None:
            self._open()
        try:
            while not (frames := self._take_frames()):
                self._unread += self._stream.read()
        except OSError:
            if self._sockets.why_broken is None:
                raise
            raise ConnectionError(self._sockets.why_broken) from None
        self._sockets.has_heard = True
        return frames

    def _take_frames(self) -> list[Frame]:
        """Return all that have arrived whole, or else wait for the first's buffers."""
        data, start = self._unread, 0
        frames: list[Frame] = []
        while len(data) - start >= _COUNTS.size:
            length, count = _COUNTS.unpack_from(data, start)
            if length > packets.MOST_TABLE_BYTES or count > packets.MOST_PARTS:
                raise ProtocolError(f"a packet claims {length} bytes, {count} buffers")
            sizes_start = start + _COUNTS.size
            header_start = sizes_start + 4 * count
            if (end := header_start + length) > len(data):
                break
            header = data[header_start:end]
            buffers: Sequence[memoryview] = ()
            if count:
                sizes = struct.unpack_from(f"<{count}I", data, sizes_start)
                if (total := sum(sizes)) > packets.MOST_BUFFER_BYTES or 0 in sizes:
                    raise ProtocolError(f"a packet claims {total} bytes of buffers")
                if frames and end + total > len(data):
                    break
                buffers = self._read_buffers(sizes, memoryview(data)[end : end + total])
                end += total
            frames.append(_new_tuple(Frame, (header, buffers, None)))
            start = end
        self._unread = data[start:]
        return frames

    def _read_buffers(self, sizes: Sequence[int], arrived: memoryview) -> Pieces:
        buffers = [pool.allocate_or_wait(size) for size in sizes]
        empty = without_first(buffers, len(arrived))
        for buffer in buffers:
            part, arrived = arrived[: len(buffer)], arrived[len(buffer) :]
            buffer[: len(part)] = part
        self._stream.fill(empty)
        return buffers

    def descriptor(self) -> int | None:
        return self._stream.socket.fileno()

    def has_unread(self) -> bool:
        return bool(self._unread) or self._stream.has_unread()

    def close(self) -> None:
        self._sockets.close()


def _pieces(frames: Sequence[Frame]) -> Pieces:
    pieces: Pieces = []
    heads: list[bytes] = []
    for header, buffers, _ in frames:
        heads.append(_COUNTS.pack(len(header), len(buffers)))
        if buffers:
            heads += struct.pack(f"<{len(buffers)}I", *map(len, buffers)), header
            pieces += [b"".join(heads), *buffers]
            heads = []
        else:
            heads.append(header)
    return [*pieces, b"".join(heads)] if heads else pieces
