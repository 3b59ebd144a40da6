"""A batch of frames as bytes, for transports that carry only bytes.

A packet is the length of its table (4 bytes, little-endian), the table, then each
frame's buffers in order. The table is a msgpack list of `(header, buffer sizes)`.
"""

import struct
from collections.abc import Sequence

import msgpack

from rpcbackends._protocol.frames import ProtocolError

TABLE_LENGTH = struct.Struct("<I")
# The link layer stays far below these. They bound what bad bytes can make us allocate.
MOST_TABLE_BYTES = 8 << 20
MOST_BUFFER_BYTES = 8 << 20
MOST_PARTS = 1 << 16  # frames and buffers together

Table = Sequence[tuple[bytes, Sequence[int]]]


def pack_table(table: Table) -> bytes:
    packed = msgpack.packb(table)
    return TABLE_LENGTH.pack(len(packed)) + packed


def table_length(start: bytes | bytearray | memoryview, offset: int = 0) -> int:
    if len(start) - offset < TABLE_LENGTH.size:
        raise ProtocolError("a packet is too short to hold its own length")
    (length,) = TABLE_LENGTH.unpack_from(start, offset)
    if length > MOST_TABLE_BYTES:
        raise ProtocolError(f"a packet's table claims {length} bytes")
    return length


def unpack_table(data: bytes | bytearray | memoryview) -> Table:
    # Not `unpackb`, which allocates for whatever length a nested list claims.
    room = len(data) + 1
    reader = msgpack.Unpacker(
        read_size=room, max_buffer_size=room, max_array_len=0, max_map_len=0
    )
    reader.feed(data)
    count, unpack = reader.read_array_header, reader.unpack
    table = []
    total = parts = 0
    try:
        for _ in range(count()):
            if count() != 2 or type(header := unpack()) is not bytes:
                raise ValueError("an entry is not a header and sizes")
            parts += (length := count()) + 1
            if parts > MOST_PARTS:
                raise ValueError(f"it has over {MOST_PARTS} frames and buffers")
            sizes = [unpack() for _ in range(length)] if length else ()
            for size in sizes:
                if type(size) is not int or size <= 0:
                    raise ValueError(f"a buffer's size is {size!r:.40}")
                total += size
            table.append((header, sizes))
        if reader.tell() != len(data):
            raise ValueError("bytes follow its end")
    except (ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a packet's table is malformed: {error!r}") from error
    if total > MOST_BUFFER_BYTES:
        raise ProtocolError(f"a packet claims {total} bytes of buffers")
    return table
