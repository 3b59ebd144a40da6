"""The hand-written parts of framing must agree with protobuf."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service.frames import parse_frame, write_frames
from rpcbackends.service.payload import FrameError, Payload

REPEATABLE = settings(max_examples=150, deadline=None, derandomize=True, database=None)
FIELDS = st.builds(
    lambda name, size: pb.Frame(
        **{name: bytes([size % 256]) * size}
    ).SerializeToString(),
    st.sampled_from(["header", "signature", "data"]),
    st.integers(0, 300) | st.just(16_001),
)


@REPEATABLE
@given(st.lists(FIELDS | st.binary(max_size=3), max_size=5).map(b"".join))
def test_parsing_agrees_whatever_the_order_of_fields(message):
    try:
        expected = pb.Frame.FromString(message)
    except DecodeError:
        with pytest.raises(FrameError):
            parse_frame(message)
    else:
        assert parse_frame(message) == (
            expected.header,
            expected.signature,
            expected.data,
        )


@REPEATABLE
@given(st.lists(st.binary(max_size=200), max_size=4), st.integers(1, 200))
def test_chunks_are_bounded_and_add_up(pieces, chunk_bytes):
    written = write_frames(b"head", b"signed", Payload(pieces), chunk_bytes)
    first, *rest = frames = [pb.Frame.FromString(message) for message in written]
    assert (first.header, first.signature) == (b"head", b"signed")
    assert b"".join(frame.data for frame in frames) == b"".join(pieces)
    assert len(first.data) <= chunk_bytes
    assert all(
        0 < len(frame.data) <= chunk_bytes and not frame.header for frame in rest
    )
