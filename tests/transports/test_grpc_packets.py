"""The hand-framed packets are what proto/link.proto describes."""

import pytest

from rpcbackends.transports import Frame
from rpcbackends.transports.grpc import decode_packet, encode_packet
from rpcbackends.wire.generated.link_pb2 import Packet


@pytest.mark.parametrize("size", [1, 120, 20_000, 3_000_000])
def test_protobuf_reads_and_writes_the_same_bytes(size):
    frames = [Frame(b"first", [memoryview(bytes(size))]), Frame(b"second", [])]
    encoded = encode_packet(frames)
    rewritten = Packet(frames=Packet.FromString(encoded).frames).SerializeToString()
    assert rewritten == encoded
    assert decode_packet(rewritten) == frames
