"""Inputs that once got past a parser. `python -m tests.group.fuzz` looks for more."""

import errno
import struct

import msgpack
import pytest

from rpcbackends._protocol import chunks
from rpcbackends._protocol.link import Link
from rpcbackends._wire.tensor_reader import read_tensor
from rpcbackends.errors import SerializationError
from rpcbackends.transports import Frame, Kind


@pytest.mark.parametrize("number", [float("inf"), 0.0])
def test_a_missing_frame_whose_number_is_no_integer(number):
    link = Link()
    link.add_small(Kind.CALL, b"body", (), 4)
    prefix = struct.pack("<BBQQQ", Kind.ACK, 0, 0, 0, 0)
    link.receive([Frame(prefix + msgpack.packb((None, ([number], []))))])
    assert link.take_frames() == []


def test_a_message_with_no_room_does_not_pass_for_a_broken_connection(monkeypatch):
    def allocate(size):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(chunks.pool, "allocate", allocate)
    assembler, piece = chunks.Assembler(), memoryview(bytes(4))
    assert assembler.add(Kind.CALL, msgpack.packb((b"body", [8])), [piece]) is None
    _, body, (missing,) = assembler.add(Kind.CHUNK, b"", [piece])
    assert body == b"body" and "no memory for 8 bytes" in missing.why


def test_a_composite_tensor_whose_part_repeats_a_few_bytes():
    part = ("float32", [1 << 26, 2], ([1, 0], [0], False), bytes(8))
    for layout, *parts in (
        ("nested", "float32", [part]),
        ("mkldnn", part),
        ("quantized", ("int32", *part[1:]), 1.0, 0),
    ):
        with pytest.raises(SerializationError, match="claims more than its data"):
            read_tensor((layout, None, False, *parts), [])
