"""Feed each parser damaged copies of what it normally reads.

    python -m tests.group.fuzz [--inputs N] [--seed N]

A parser may accept an input, or raise the error that its caller expects, and no other.
"""

import argparse
import collections
import contextlib
import copy
import functools
import random
import resource
import socket
import sys
import tempfile
import threading

import msgpack
import torch

from rpcbackends import rpc
from rpcbackends._group.peer import Myself
from rpcbackends._protocol import handshake
from rpcbackends._protocol.frames import PROTOCOL_VERSION, ProtocolError
from rpcbackends._protocol.link import Link
from rpcbackends._protocol.members import Member
from rpcbackends._runtime.current import current_agent
from rpcbackends._wire.buffers import pool
from rpcbackends._wire.values import Encoded, Payload
from rpcbackends.errors import AuthenticationError, SerializationError
from rpcbackends.transports import Frame, Kind
from rpcbackends.transports.grpc_packets import decode_packet, encode_packet
from rpcbackends.transports.local.arenas import Arena
from rpcbackends.transports.local.shared_memory import SharedMemory
from rpcbackends.transports.local.unix import UnixConnection

ODDITIES = (
    *(None, True, 0, 1, -1, 7, 2**26, 2**31, 2**39, 2**63 - 1, -(2**63), 2**64 - 1),
    *(0.5, float("inf"), float("nan"), "", "x", b"", b"\xff" * 8, [], [[]], [0], {}),
    msgpack.ExtType(1, b""),
)
MOST_GROWTH_MIB = 64  # of the peak, on one input


def reshape(value, chance):
    """Return a copy of plain data with one part replaced, dropped or repeated."""
    if not (value and isinstance(value, list | tuple | dict)) or chance.random() < 0.05:
        return copy.deepcopy(chance.choice(ODDITIES))
    if isinstance(value, dict):
        key = chance.choice(list(value))
        return {**value, key: reshape(value[key], chance)}
    at = chance.randrange(len(value))
    part = [reshape(value[at], chance)]
    (middle,) = chance.choices([part, [], [value[at]] * 2], [14, 1, 1])
    return [*value[:at], *middle, *value[at + 1 :]]


def scratch(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.choice([0, 1, 1, 1, 99])] = chance.randbytes(
            chance.choice([0, 1, 1, 1, 4])
        )
    return bytes(data)


def damage(value, chance):
    if chance.random() < 0.3:
        return scratch(msgpack.packb(value), chance)
    for _ in range(chance.randint(1, 2)):
        value = reshape(value, chance)
    return msgpack.packb(value)


def buffer(size):
    return memoryview(bytearray(size))


class Script:
    """A connection that receives these headers, and sends nowhere."""

    def __init__(self, *headers):
        self._headers = list(headers)

    def send(self, frames):
        pass

    def receive(self):
        return [Frame(self._headers.pop(0))]


def handshakes(chance):
    hello = {
        "version": PROTOCOL_VERSION,
        "nonce": bytes(32),
        "purpose": "join",
        "address": "",
    }
    hello |= {"target": None, "name": "a", "rank": 1, "id": 2}
    said = [hello, {"proof": bytes(32)}]
    which = chance.randrange(2)
    headers = [msgpack.packb(fields) for fields in said]
    headers[which] = damage(said[which], chance)
    conversation = handshake.Conversation(Script(*headers))
    handshake.interview(conversation, Member("b", 0, 1), "", b"secret")
    raise AssertionError("it was let in")


def packets(chance):
    good = encode_packet([Frame(b"one", [buffer(3), buffer(5)]), Frame(b"two")])
    table = damage([(b"one", [3, 5]), (b"two", [])], chance)
    framed = b"\x0a\x01" + len(table).to_bytes(4, "little") + table + bytes(8)
    decode_packet(chance.choice([framed, scratch(good, chance)]))


def unix_packets(chance):
    table = damage(([], [(b"one", [3, (0, 5)]), (b"two", [])]), chance)
    packet = len(table).to_bytes(4, "little") + table + bytes(3)
    ours, theirs = socket.socketpair()
    arena = Arena()
    with theirs, contextlib.closing(arena):
        socket.send_fds(theirs, [b"rpcbackends-unix"], [arena.descriptor])
        theirs.sendall(b"y" + chance.choice([packet, scratch(packet, chance)]))
        theirs.shutdown(socket.SHUT_WR)
        with contextlib.closing(UnixConnection(ours, SharedMemory())) as connection:
            connection.receive()


def link_frames(chance):
    sender, receiver = Link(), Link()
    receiver.add_small(Kind.CALL, b"body", (), 4)
    sender.add_small(Kind.CALL, b"body", (), 4)
    sender.not_sent()
    sender.add_bulk(Kind.CALL, b"body", [buffer(9)])
    sender.not_sent(small=False)
    sender.probe()
    frames = sender.take_frames()
    at = chance.randrange(len(frames))
    header = frames[at].header
    if frames[at].kind is Kind.ACK and chance.random() < 0.8:
        header = header[:26] + damage([[1, 1], [[0], [0]]], chance)
    else:
        header = scratch(header, chance)
    frames[at] = frames[at]._replace(header=header)
    receiver.receive(frames)
    receiver.take_frames()  # what it read must not break the writer either


def chunks(chance):
    sender, link = Link(), Link()
    prefix = sender.add_bulk(Kind.CALL, b"", []).header[:26]
    link.receive([Frame(prefix + damage((b"body", [4, 9]), chance), [buffer(4)] * 2)])


def messages(chance):
    agent = current_agent()
    member = Member("other", 1, 5)
    peer = agent.directory.by_id[5] = Myself(member, lambda *message: None)
    nothing, header = (0, [None], ()), (3, (5, 0), False, [(5, b"\x01")])
    rref, one = [(tuple(agent.me), (5, 1), (5, 2))], (1, [1], ())
    notes = {"autograd": (3, 5, 1, None)}
    kind, *body = chance.choice(
        [
            (Kind.CALL, "Call", (0, "builtins:abs", 0, None, None, 1.0), one, None),
            (Kind.CALL, "Call", (0, "a:b", 0, None, notes, None), nothing, 0),
            (Kind.REMOTE, "Create", (0, "builtins:abs", 0, (5, 1), None, 1), one, rref),
            (Kind.FETCH, "Fetch", (0, "", 0, (5, 1), None, None), nothing, None),
            (Kind.RESULT, "Result", (-1, None), nothing, [(member, (5, 1), (5, 2))]),
            (Kind.CREDIT, "Credit", (9,), nothing, None),
            (Kind.SHUTDOWN, "Ballot", (0, True), nothing, None),
            (Kind.MEMBERSHIP, "View", ([member], [6], [7]), nothing, None),
            (Kind.RREF, "Bookkeeping", ([(0, (5, 1), (5, 2), 5)],), nothing, None),
            (Kind.GRADIENT, "Gradient", (header, 0, False), nothing, None),
            (Kind.BACKWARD, "Abort", (3, (5, 0)), nothing, None),
            (Kind.CONTEXT, "Release", (5, [3], (4, ())), nothing, None),
        ]
    )
    agent.router.deliver(peer, kind, damage(body, chance), ())


@functools.cache
def describe_tensors():
    square = torch.eye(2)
    tensors = [
        *(square, square.t(), torch.ones(1, 2).expand(3, 2), torch.ones(4, 4)[:, ::2]),
        *(square.to_sparse(), square.to_sparse_csr(), square.to("meta")),
        torch.nested.nested_tensor([torch.ones(1).expand(2)], layout=torch.jagged),
        torch.quantize_per_tensor(square, 0.1, 0, torch.qint8),
        square.to_mkldnn(),
    ]
    contents = [Encoded(tensor, pool.allocate).content for tensor in tensors]
    described = [content[2][0] for content in contents]
    # The parts of a composite can be views too.
    view = described[2][3]
    return [*described, ("nested", None, False, True, "float32", [view, view])]


def tensor_descriptions(chance):
    packed = msgpack.packb(reshape(chance.choice(describe_tensors()), chance))
    content = (0, [(0,)], [msgpack.unpackb(packed, use_list=False)])
    Payload(content, [buffer(16)], (), 0, trusted=False).load()


PARSERS = {
    handshakes: (ConnectionError, AuthenticationError),
    packets: ProtocolError,
    unix_packets: ConnectionError,
    link_frames: ProtocolError,
    chunks: ProtocolError,
    messages: ProtocolError,
    tensor_descriptions: SerializationError,
}


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def fuzz(inputs, seed):
    """Return each finding, with the first input to show it. RPC must be running."""
    findings = {}
    describe_tensors()  # this imports a lot
    for parser, expected in PARSERS.items():
        for number in range(inputs):
            label, before = f"{parser.__name__} {seed} {number}", peak_mib()
            try:
                parser(random.Random(label))
            except expected:
                pass
            except Exception as error:
                findings.setdefault(f"{parser.__name__}: {error!r:.60}", label)
            if peak_mib() - before > MOST_GROWTH_MIB:
                findings.setdefault(f"{parser.__name__}: it allocated a lot", label)
    return findings


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--inputs", type=int, default=20_000, help="for each parser")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    deaths = collections.Counter()
    threading.excepthook = lambda died: deaths.update([f"a thread died: {died[1]!r}"])
    with tempfile.TemporaryDirectory() as folder:
        url = f"file://{folder}/rendezvous"
        options = rpc.RpcBackendOptions(init_method=url, allowlist=[abs])
        rpc.init_rpc("fuzzed", None, 0, 1, options)
        findings = {**fuzz(arguments.inputs, arguments.seed), **deaths}
        assert rpc.rpc_sync(0, abs, (-1,)) == 1
        rpc.shutdown(graceful=False)
    sys.exit("\n".join(f"{what}  [{label}]" for what, label in findings.items()) or 0)


if __name__ == "__main__":
    main()
