"""Segmented digests, checked against the definition in the .proto file."""

import itertools
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service import ReturnCode, serialize
from rpcbackends.service.payload import IncomingPayload, Payload, SegmentHasher
from tests.service.support import code_of, echo, sha256

SEGMENT = 256 << 10
LARGE = torch.arange(300_000.0)
REQUEST = serialize([[LARGE], {}])
NOISE = os.urandom(4 * SEGMENT + 1)
OFFSETS = st.builds(
    lambda segments, more: max(segments * SEGMENT + more, 0),
    st.integers(0, 4),
    st.sampled_from([-1, 0, 1]),
) | st.integers(0, len(NOISE))


def segmented(data):
    starts = range(0, len(data), SEGMENT)
    return sha256(b"".join(sha256(data[i : i + SEGMENT]) for i in starts))


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(OFFSETS, min_size=1, max_size=5).map(sorted), st.booleans())
def test_the_digest_does_not_depend_on_the_cuts(ends, has_helpers):
    data = NOISE[: ends[-1]]
    first, *rest = [data[a:b] for a, b in itertools.pairwise([0, *ends])]
    hasher = SegmentHasher()
    if not has_helpers:
        hasher.close()
    expected = (segmented(data), True) if len(data) > SEGMENT else (sha256(data), False)
    assert Payload([first, *rest]).digest(hasher) == expected
    header = pb.ReplyHeader(
        payload_size=len(data), payload_sha256=segmented(data), segmented_digest=True
    )
    with IncomingPayload(header, first, hasher) as assembly:
        assembly.accept()
    for piece in rest:
        assembly.add(piece)
    assert assembly.is_intact() and assembly.buffer == data
    hasher.close()


@pytest.mark.parametrize("accepts", [False, True])
def test_a_reply_is_segmented_only_for_a_caller_that_accepts_that(accepts, serve, raw):
    client = raw(serve({"f": echo}))
    frame = client.frame(REQUEST, accepts_segmented_digest=accepts)
    [reply] = map(pb.Frame.FromString, client.start([frame]))
    header = pb.ReplyHeader.FromString(reply.header)
    assert header.code == pb.SUCCESS and header.segmented_digest == accepts
    assert header.payload_sha256 == (segmented if accepts else sha256)(reply.data)


@pytest.mark.parametrize("accepts", [False, True])
def test_a_request_is_segmented_only_for_a_server_that_accepts_that(
    accepts, rogue, connect
):
    seen = []

    def answer(reply, request, context):
        seen.append((request.segmented_digest, request.payload_sha256))
        return reply(accepts_segmented_digest=accepts)

    module = connect(rogue(answer)).module("f")
    module(LARGE), module(LARGE)
    digest = (segmented if accepts else sha256)(REQUEST)
    assert seen == [(False, sha256(REQUEST)), (accepts, digest)]


@pytest.mark.parametrize("cut", [len(REQUEST), SEGMENT + 5])
def test_a_change_to_any_segment_of_a_request_is_refused(cut, serve, raw):
    ran = []
    client = raw(serve({"f": lambda x: ran.append(x) or x}))

    def send(data):
        digest = segmented(REQUEST)
        first = client.frame(data, payload_sha256=digest, segmented_digest=True)
        first.data = data[:cut]
        return client.send(first, pb.Frame(data=data[cut:])).code

    head, rest = REQUEST[:SEGMENT], REQUEST[SEGMENT:]
    swapped = head + rest[SEGMENT : 2 * SEGMENT] + rest[:SEGMENT] + rest[2 * SEGMENT :]
    changed = [flipped(REQUEST, i) for i in range(99, len(REQUEST), SEGMENT)]
    assert {send(data) for data in [*changed, swapped]} == {pb.UNAUTHENTICATED}
    assert not ran and send(REQUEST) == pb.SUCCESS


@pytest.mark.parametrize("index", [None, 99, -2])
def test_a_change_to_a_segmented_reply_is_refused(index, rogue, connect):
    payload = serialize(LARGE)
    fields = {"payload_sha256": segmented(payload), "segmented_digest": True}
    data = payload if index is None else flipped(payload, index)
    module = connect(rogue(lambda reply, *_: reply(data, **fields))).module("f")
    expected = ReturnCode.SUCCESS if index is None else ReturnCode.INVALID_RESPONSE
    assert code_of(module, LARGE) is expected
