"""The fault wrapper, around a connection that only records."""

import queue
import time

import pytest

from rpcbackends.transports import Connection, Faults, Frame, Kind


class Recording(Connection):
    def __init__(self):
        self.sent = queue.SimpleQueue()
        self.incoming = queue.SimpleQueue()

    def send(self, frames):
        for frame in frames:
            self.sent.put(frame)

    def try_send(self, frame):
        self.sent.put(frame)
        return True

    def receive(self):
        if self.incoming.empty():
            raise OSError("closed")
        return [self.incoming.get()]

    def close(self):
        pass


class Line:
    """A wrapped connection whose frames are numbers."""

    def __init__(self, faults, peer):
        self.inner = Recording()
        self.wrapped = faults.wrap(self.inner, peer)

    def send(self, *numbers, kind=Kind.CALL):
        for number in numbers:
            frame = Frame(b"%d" % number, kind=kind)
            if not self.wrapped.try_send(frame):
                self.wrapped.send([frame])

    def arrived(self, at_least=0):
        frames = []
        while len(frames) < at_least or not self.inner.sent.empty():
            frames.append(self.inner.sent.get(timeout=30))
        return [int(frame.header) for frame in frames]


@pytest.fixture
def faults():
    return Faults()


@pytest.fixture
def connect(faults):
    lines = []

    def connect(peer, faults=faults):
        lines.append(Line(faults, peer))
        return lines[-1]

    yield connect
    for line in lines:
        line.wrapped.close()


def test_a_rule_selects_by_kind_peer_and_count(faults, connect):
    chosen, other = connect("a"), connect("b")
    with faults.drop(Kind.CALL, to="a", skip=1, count=2) as fault:
        other.send(1, 2, 3)
        chosen.send(0, kind=Kind.ACK)
        chosen.send(1, 2, 3, 4)
    assert (chosen.arrived(), other.arrived(), fault.hits) == ([0, 1, 4], [1, 2, 3], 2)


def test_a_rule_ends_with_its_block(faults, connect):
    line = connect("a")
    with faults.duplicate():
        line.send(1)
    line.send(2)
    assert line.arrived() == [1, 1, 2]


def test_a_delayed_frame_comes_late(faults, connect):
    line = connect("a")
    start = time.monotonic()
    with faults.delay(seconds=0.2):
        line.send(1)
    assert line.arrived(1) == [1]
    assert time.monotonic() - start >= 0.2


def test_a_reordered_frame_is_overtaken_but_never_lost(faults, connect):
    line = connect("a")
    with faults.reorder():
        line.wrapped.send([Frame(b"%d" % number) for number in range(5)])
        assert line.arrived(5) == [1, 0, 3, 2, 4]


def test_held_frames_come_in_order_and_unaltered_when_released(faults, connect):
    line = connect("a")
    reused = bytearray(b"before")
    with faults.hold(Kind.CALL) as held:
        line.wrapped.send([Frame(b"0", [memoryview(reused)], Kind.CALL)])
        reused[:] = b"after!"
        line.send(1, 2)
        line.send(9, kind=Kind.ACK)
        held.wait(hits=3)
        faults.drop(Kind.RREF).end()
        assert line.arrived() == [9]
    assert line.inner.sent.get(timeout=30).buffers[0] == b"before"
    assert line.arrived(2) == [1, 2]


def test_a_partition_cuts_both_directions_until_healed(faults, connect):
    line = connect("a")
    faults.partition("a")
    line.send(1)
    line.inner.incoming.put(Frame(b"lost"))
    with pytest.raises(OSError):
        line.wrapped.receive()
    faults.heal()
    line.send(2)
    line.inner.incoming.put(Frame(b"kept"))
    assert (line.arrived(), line.wrapped.receive()) == ([2], [Frame(b"kept")])


def test_chaos_follows_its_seed_and_never_falls_below_its_floor(connect):
    def survivors(seed):
        faults = Faults()
        line = connect("a", faults)
        fault = faults.chaos(seed)
        for number in range(500):
            line.send(number)
            assert fault.hits >= 0.05 * (number + 1)
        counts = faults.counts()
        assert counts.keys() == {
            "frames",
            "dropped",
            "delayed",
            "duplicated",
            "reordered",
        }
        return sorted(line.arrived(500 - counts["dropped"] + counts["duplicated"]))

    assert survivors(1) == survivors(1) != survivors(2)


def test_bad_rules_are_refused(faults):
    with pytest.raises(TypeError, match="Kind"):
        faults.drop("worker1")
    with pytest.raises(TypeError, match="worker names"):
        faults.drop(to=1)
    with pytest.raises(ValueError, match="count"):
        faults.drop(count=0)
    with pytest.raises(ValueError, match="seconds"):
        faults.delay(seconds=-1)
    with pytest.raises(TimeoutError, match="hit 0 frames"):
        faults.drop().wait(timeout=0.01)
