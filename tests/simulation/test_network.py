"""What the trace records of the messages that the network carries."""

from rpctest.simulation import turns
from rpctest.simulation.choices import Plan
from rpctest.simulation.conducting.network import Network
from rpctest.simulation.conducting.timeline import Timeline
from rpctest.simulation.rank.sites import NOWHERE


class Host:
    def __init__(self, number):
        self.number = number


def trace_of(kind, content):
    timeline = Timeline(Plan(seed=0), stage=0)
    network = Network(timeline, on_packet=lambda: None)
    listener, dialler, connection = Host(0), Host(1), (1, 0)
    network.handle(listener, turns.Listen("there", True), timeline.now)
    network.handle(dialler, turns.Dial(connection, "there"), timeline.now)
    packet = turns.Packet(connection, [(content, [])], (kind,), NOWHERE)
    network.handle(dialler, packet, timeline.now)
    return list(map(str, timeline.events))


def test_calls_that_differ_make_traces_that_differ():
    assert trace_of("CALL", b"one") != trace_of("CALL", b"another")


def test_a_process_id_in_a_handshake_does_not_spoil_a_replay():
    """A joiner whose handshake broke off asks for its peer's status, which has one."""
    assert trace_of("HELLO", b"pid 1") == trace_of("HELLO", b"pid 2")
