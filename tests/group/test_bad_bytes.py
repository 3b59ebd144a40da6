"""Bad bytes close one connection, are logged, and leave the worker serving."""

import contextlib
import logging
import random
import socket
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import grpc
import msgpack
import pytest

from rpcbackends import rpc
from rpcbackends._protocol import handshake
from rpcbackends._protocol.frames import PROTOCOL_VERSION
from rpcbackends._protocol.handshake import Conversation, Hello
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.packets import pack_table
from rpcbackends._wire.generated import link_pb2
from rpcbackends.transports import Frame, Kind
from rpcbackends.transports.grpc_packets import encode_packet
from tests.group.support import (
    BACKENDS,
    SECRET,
    Log,
    count_run,
    dialler,
    get_runs,
    join,
    leave,
    listening,
    starts_itself,
    worker_names,
)

SERVICE = link_pb2.DESCRIPTOR.services_by_name["Link"].full_name
NOISE = random.Random(0).randbytes(100_000)
# Lists within lists, each of which claims as many items as there are bytes.
NESTED_CLAIMS = (b"\xdc\xea\x60" * 1000).ljust(60_000, b"\0")


@contextlib.contextmanager
def unharmed(cluster, backend):
    """On rank 0, yield the log. Rank 1, the other member, only serves."""
    log = Log()
    join(backend, dynamic=True, secret=SECRET, reconnect_grace=0)
    cluster.wait_until(lambda: len(worker_names()) >= 2, "the other member", 60)
    cluster.barrier()
    tracemalloc.start()
    yield log
    assert tracemalloc.get_traced_memory()[1] < 32 << 20
    tracemalloc.stop()
    cluster.barrier()
    assert rpc.rpc_sync(1 - cluster.rank, get_runs) == {}
    assert not [record for record in log.records if record.exc_info]
    leave()


def expect_closed(connection):
    with pytest.raises(OSError):
        for _ in range(100):
            connection.receive()


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_from_a_stranger(cluster, backend):
    cases = [
        (NOISE[:100], "not a handshake"),
        (NOISE, "not a handshake"),
        (b"", "not a handshake"),
        (NESTED_CLAIMS[:4000], "not a handshake"),
        (msgpack.packb({"version": PROTOCOL_VERSION})[:-1], "not a handshake"),
        (msgpack.packb({"version": PROTOCOL_VERSION}), "has no valid name"),
        (msgpack.packb({"refused": "one line\nand another"}), r"one line\nand"),
        (msgpack.packb({"version": 99}), f"differ: 99 and {PROTOCOL_VERSION}"),
    ]
    with unharmed(cluster, backend) as log:
        if cluster.rank == 0:
            with dialler(rpc.get_address()) as dial:
                for header, complaint in cases:
                    log.records.clear()
                    connection = dial()
                    connection.send([Frame(header)])
                    expect_closed(connection)
                    assert log.lines(complaint, logging.WARNING)


def frame(kind, body, lane=0, number=0, acknowledged=0, buffers=()):
    prefix = struct.pack("<BBQQQ", kind, lane, number, acknowledged, 0)
    return Frame(prefix + body, [memoryview(bytearray(b)) for b in buffers])


def call_with(tensor):
    fields = (0, f"{count_run.__module__}:count_run", 0, None, None, None)
    description = ("dense", None, False, tensor)
    content = (1, ["ran", (0,)], [description])
    return frame(Kind.CALL, msgpack.packb(("Call", fields, content, None)))


def chunk(sizes, *buffers):
    return frame(Kind.CALL, msgpack.packb((b"", sizes)), lane=1, buffers=buffers)


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_from_a_member(cluster, backend):
    cases = [
        (Frame(b"\x06\x00\x00"), "a frame is malformed"),
        (frame(200, b""), "a frame is malformed"),
        (frame(Kind.CALL, b"", number=1 << 40), "beyond the window"),
        (frame(Kind.CALL, b"", acknowledged=1 << 40), "what was never sent"),
        (frame(Kind.CALL, NOISE[:999]), "a CALL message is malformed"),
        (frame(Kind.CHUNK, b"", lane=1), "a chunk is out of place"),
        (chunk([1 << 50]), "beyond the limits"),
        (chunk([10], bytes(20)), "more data than its message declared"),
        (Frame(b"x", [memoryview(bytearray(9 << 20))]), "a packet claims"),
        (call_with(("float32", [1 << 40], None, bytes(8))), "8 bytes are not a"),
    ]
    with unharmed(cluster, backend) as log:
        if cluster.rank == 0:
            with dialler(rpc.get_address()) as dial:
                for number, (bad, complaint) in enumerate(cases, 2):
                    name = f"broken{number}"
                    connection = dial()
                    hello = Hello("join", Member(name, number, number), "", None)
                    handshake.introduce(
                        Conversation(connection), hello, SECRET.encode()
                    )
                    # As in a member, only the reader is sure to see a hang-up.
                    with ThreadPoolExecutor(1) as writer:
                        writer.submit(connection.send, [bad])
                        expect_closed(connection)
                        connection.close()
                    (line,) = log.lines(f"connection to {name}:", logging.ERROR)
                    assert complaint in line


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_on_every_listening_socket(cluster, backend):
    with unharmed(cluster, backend):
        places = [(socket.AF_INET, place) for place in listening()]
        name, at, _ = rpc.get_address().partition("://")[2].partition("@")
        if at:
            places.append((socket.AF_UNIX, f"\0{name}"))
        assert places
        for family, place in places:
            for data in b"", NOISE[:3], NOISE, b"GET / HTTP/1.0\r\n\r\n", b"\xff" * 64:
                with socket.socket(family) as raw:
                    raw.connect(place)
                    with contextlib.suppress(ConnectionError):
                        raw.sendall(data)


@starts_itself()
def test_as_grpc_messages(cluster):
    def packet(content):
        return b"\x0a\x01" + content

    good = encode_packet([Frame(b"header", [memoryview(bytes(9))])])
    cases = [
        (b"", "not a Packet"),
        (packet(b"\x01"), "too short"),
        (good[:-1], "a packet of"),
        (good + b"!", "a packet of"),
        (packet(b"\xff\xff\xff\xff"), "table claims 4294967295 bytes"),
        (packet(pack_table([(b"", [1 << 40])])), "bytes of buffers"),
        (packet(pack_table([(b"", [])] * 70_000)), "frames and buffers"),
        (packet(struct.pack("<I", 60_000) + NESTED_CLAIMS), "table is malformed"),
        (bytes(17 << 20), "refused a connection"),
    ]
    with unharmed(cluster, "grpc") as log:
        if cluster.rank == 0:
            address = rpc.get_address().partition("://")[2]
            options = [("grpc.enable_http_proxy", 0)]
            for message, complaint in cases:
                log.records.clear()
                with grpc.insecure_channel(address, options) as channel:
                    exchange = channel.stream_stream(f"/{SERVICE}/Exchange")
                    with contextlib.suppress(grpc.RpcError):
                        assert not list(exchange(iter([message]), timeout=60))
                log.wait_for(complaint, level=logging.WARNING)
