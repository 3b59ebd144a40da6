"""A `Packet` of proto/link.proto, framed by hand: protobuf would copy it twice more.

Padding after the table aligns the first buffer, so that it can be used where it lands.
"""

import ctypes
from collections.abc import Sequence

import numpy

from rpcbackends._protocol import packets
from rpcbackends._wire.generated import link_pb2
from rpcbackends.transports.base import Frame

_FRAMES_TAG = bytes([link_pb2.Packet.FRAMES_FIELD_NUMBER << 3 | 2])
_ALIGNMENT = 16


def encode_packet(frames: Sequence[Frame]) -> bytes:
    table = packets.pack_table(
        [(frame.header, [len(b) for b in frame.buffers]) for frame in frames]
    )
    buffers = [buffer for frame in frames for buffer in frame.buffers]
    if not buffers:
        return _prefix(len(table)) + table
    size = len(table) + sum(map(len, buffers))
    padding = 0
    # More than once only if the padding makes the prefix longer.
    while more := -(len(_prefix(size + padding)) + len(table) + padding) % _ALIGNMENT:
        padding += more
    return b"".join([_prefix(size + padding), table, bytes(padding), *buffers])


def _prefix(size: int) -> bytes:
    prefix = bytearray(_FRAMES_TAG)
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)


def decode_packet(message: bytes) -> list[Frame]:
    """Take a message apart. Nothing else may read it afterwards."""
    if message[:1] != _FRAMES_TAG:
        raise packets.ProtocolError("a message is not a Packet")
    start = 2
    while start < min(len(message), 6) and message[start - 1] & 0x80:
        start += 1
    data = memoryview(message)[start:]
    end = packets.TABLE_LENGTH.size + packets.table_length(data)
    table = packets.unpack_table(data[packets.TABLE_LENGTH.size : end])
    total = sum([sum(sizes) for _, sizes in table])
    offset = len(data) - total
    is_padded = 0 <= offset - end < 2 * _ALIGNMENT and not (start + offset) % _ALIGNMENT
    if not (is_padded if total else offset == end):
        raise packets.ProtocolError(
            f"a packet of {len(data)} bytes claims {end + total}"
        )
    frames = []
    for header, sizes in table:
        buffers = []
        for size in sizes:
            buffer = data[offset : offset + size]
            # A small buffer is copied later, or it would keep all the rest alive.
            buffers.append(_in_place(buffer) if 2 * size > len(data) else buffer)
            offset += size
        frames.append(Frame(header, buffers))
    return frames


def _in_place(buffer: memoryview) -> memoryview:
    """Return a writable view of the same memory, if it is aligned for a tensor.

    gRPC hands over `bytes`, but a new object that only its buffers will refer to.
    """
    address = numpy.asarray(buffer).__array_interface__["data"][0]
    if address % _ALIGNMENT:
        return buffer
    array = (ctypes.c_ubyte * len(buffer)).from_address(address)
    array.owner = buffer  # type: ignore[attr-defined]
    return memoryview(array).cast("B")
