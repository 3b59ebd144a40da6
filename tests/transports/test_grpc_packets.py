"""The hand-framed packets are what proto/link.proto describes."""

import os

import numpy
import pytest

from rpcbackends._wire.buffers import address_of
from rpcbackends._wire.generated.link_pb2 import Packet
from rpcbackends.transports import Frame
from rpcbackends.transports.grpc_packets import decode_packet, encode_packet


@pytest.mark.parametrize("size", [1, 120, 20_000, 3_000_000])
def test_protobuf_reads_and_writes_the_same_bytes(size):
    frames = [Frame(b"first", [memoryview(bytes(size))]), Frame(b"second", [])]
    encoded = encode_packet(frames)
    rewritten = Packet(frames=Packet.FromString(encoded).frames).SerializeToString()
    assert rewritten == encoded
    assert decode_packet(rewritten) == frames


def test_padding_holds_where_the_length_gains_a_byte():
    for size in [*range(80, 130), *range(16_330, 16_390)]:
        frames = [Frame(b"header", [memoryview(bytes(size))])]
        assert decode_packet(encode_packet(frames)) == frames


def test_a_large_buffer_stays_where_it_landed_and_outlives_the_message():
    large, small = os.urandom(1 << 20), os.urandom(20_000)
    message = encode_packet([Frame(b"header", [memoryview(large), memoryview(small)])])
    [(_, (first, second), _)] = decode_packet(message)
    assert second.readonly and not first.readonly and address_of(first) % 16 == 0
    assert numpy.shares_memory(first, numpy.frombuffer(message, numpy.uint8))
    del message, second
    reuse = [bytes([1]) * len(large) for _ in range(4)]
    assert first == large != reuse[0]
