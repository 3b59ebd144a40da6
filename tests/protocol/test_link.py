import random

import pytest

from rpcbackends._protocol.chunks import CHUNK_BYTES
from rpcbackends._protocol.frames import Kind
from rpcbackends._protocol.link import BULK_WINDOW_BYTES, Link
from tests.protocol.network import Network


@pytest.mark.parametrize("seed", range(20))
def test_each_lane_delivers_once_and_in_order_over_a_bad_network(seed):
    chance, got, sent = random.Random(seed), [], []
    network = Network(chance, [0, 1], lambda source, _, message: got.append(message))
    for number in range(300):
        source, large = chance.randrange(2), chance.random() < 0.3
        sent.append((source, large, number))
        network.send(source, 1 - source, sent[-1], large)
        for _ in range(chance.randrange(3)):
            network.step()
    network.run_until(network.is_quiet)

    def by_lane(messages):
        return sorted(messages, key=lambda message: message[:2])

    assert by_lane(got) == by_lane(sent)
    assert min(network.harm[how] for how in ("dropped", "repeated", "reordered")) > 10
    assert [link.backlog for link in network.links.values()] == [0, 0]


def exchange(sender, receiver):
    messages = []
    while sender.has_frames() or receiver.has_frames():
        messages += receiver.receive(sender.take_frames())
        sender.receive(receiver.take_frames())
    return messages


@pytest.mark.parametrize(
    "body_size, sizes",
    [
        (10, [CHUNK_BYTES]),
        (10, [CHUNK_BYTES + 1, 1, CHUNK_BYTES - 1, 6 * CHUNK_BYTES + 7]),
        (3 * CHUNK_BYTES, []),
        (100_000, [20_000] * 300),
    ],
)
def test_a_large_message_arrives_whole(body_size, sizes):
    chance, sender, receiver = random.Random(0), Link(), Link()
    body, buffers = chance.randbytes(body_size), [chance.randbytes(n) for n in sizes]
    if sender.add_bulk(Kind.RESULT, body, [memoryview(data) for data in buffers]):
        sender.not_sent(small=False)
    (message,) = exchange(sender, receiver)
    assert (message.kind, bytes(message.body)) == (Kind.RESULT, body)
    assert [bytes(buffer) for buffer in message.buffers] == buffers
    assert not any(buffer.readonly for buffer in message.buffers)


def test_a_small_message_passes_bulk_that_waits_for_its_window():
    sender, receiver = Link(), Link()
    sender.add_bulk(Kind.CALL, b"large", [memoryview(bytes(10 * CHUNK_BYTES))])
    unread = []
    while sender.has_frames():
        unread += sender.take_frames()
    assert sum(len(b) for frame in unread for b in frame.buffers) <= BULK_WINDOW_BYTES
    small = sender.add_small(Kind.CALL, b"small", (), 5)
    assert [message.body for message in receiver.receive([*unread, small])] == [
        b"small"
    ]


def test_a_slow_peer_is_probed_but_sent_nothing_twice():
    sender, receiver = Link(), Link()
    frames = [sender.add_small(Kind.CALL, b"x", (), 1)]
    for _ in range(10):
        sender.tick()
        frames += sender.take_frames()
    assert [frame.kind for frame in frames] == [Kind.CALL] + [Kind.ACK] * 9
    receiver.receive(frames)
    assert exchange(sender, receiver) == [] and sender.is_drained()
