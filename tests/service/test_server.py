"""Handlers, schemas, limits, statistics and the life cycle."""

import copy
import gc
import socket
import subprocess
import sys
import threading
import weakref

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from torch import nn

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service import (
    IMAGE,
    TENSOR,
    TEXT,
    Handler,
    Limits,
    ReturnCode,
    Schema,
    ServiceError,
    TensorClient,
    TensorServer,
    TensorSpec,
    serialize,
)
from tests.service.support import (
    PATIENCE,
    X,
    code_of,
    echo,
    enqueue,
    fail_with,
    in_thread,
    wait_until,
)


def test_schemas_are_published_and_nothing_runs_unasked(serve, connect, held):
    nested = Schema(
        [{"ids": TensorSpec(("n", None), torch.int32)}, None],
        outputs=(TensorSpec(("n", 0)), [TensorSpec(())]),
        keywords={"mask": TensorSpec(("n",), torch.bool)},
    )
    schemas = {"text": TEXT.bind(features=8), "image": IMAGE, "nested": nested}
    handlers = {name: Handler(held, held, schema=s) for name, s in schemas.items()}
    described = connect(serve({**handlers, "free": held})).describe()
    assert described == {"free": (None, False)} | {
        n: (s, True) for n, s in schemas.items()
    }
    assert not held.seen


def test_a_schema_refuses_requests_by_name(serve, connect, held):
    client = connect(serve({"f": Handler(held, schema=TENSOR.bind(features=3))}))
    for args, kwargs, text in [
        ([X], {}, r"args\[0\] must have shape"),
        ([X[None].double()], {}, "must be torch.float32"),
        (["x"], {}, "must be a tensor"),
        ([X[None]] * 2, {}, "sequence of 1"),
        ([X[None]], {"self": 1}, "keyword 'self'"),
    ]:
        with pytest.raises(ServiceError, match=f"REQUEST_SHAPE.*{text}"):
            client.module("f").call(*args, **kwargs)
    assert (
        code_of(client.module("f", schema=TEXT), X.long()) is ReturnCode.NOT_IMPLEMENTED
    )
    assert not held.seen


def test_handlers_can_change_while_serving(serve, connect):
    server = serve({"f": Handler(echo, schema=TENSOR)})
    module = connect(server).module("f")
    module(X[None])
    server.add("f", torch.sum)
    assert copy.deepcopy(nn.Sequential(module))(X) == 6
    server.remove("f")
    assert code_of(module, X) is ReturnCode.NOT_SERVING


def test_large_tensors_travel_in_chunks_both_ways(serve, connect):
    client = connect(serve({"f": nn.Identity(), "grow": lambda x, n: x.repeat(n)}))
    x = torch.randn(3_000_001, requires_grad=True)
    y = client.module("f")(x)
    y.backward(x)
    assert torch.equal(y, x) and torch.equal(x.grad, x)
    for count in 1, 2_000_000, 2_000_000, 1:
        assert client.module("grow")(torch.ones(1), count).sum() == count


def test_both_sides_limit_sizes(serve, connect):
    grow = {"f": lambda x: x.repeat(1000, 1)}
    small = serve(grow, limits=Limits(max_request_bytes=3000))
    for module, x in [
        (connect(serve(grow), max_reply_bytes=1000).module("f"), X),
        (connect(serve(grow, limits=Limits(max_reply_bytes=1000))).module("f"), X),
        (connect(small).module("f"), torch.ones(3_000_000)),
        (connect(small).module("f", compression="float16"), torch.ones(1000)),
    ]:
        assert code_of(module, x) is ReturnCode.TOO_LARGE
    assert connect(small).module("f").call(X).ok


def test_statistics_count_what_happened(serve, connect, raw):
    server = serve({"f": nn.Identity(), "bad": fail_with(ValueError())})
    client = connect(server)
    client.module("f")(torch.ones(1000)).sum().backward()
    code_of(client.module("bad"), X)
    theirs = server.stats().peers[client.identity.public_key]
    ours = client.stats().peers[server.identity.public_key]
    for stats in theirs, ours:
        row = stats.as_dict()
        assert (row["calls"], row["successes"], row["backwards"]) == (3, 2, 1)
        assert row["code_handler_error"] == 1 and stats.latency.total() == 3
        assert 0 < stats.seconds <= sum(b * n for b, n in stats.latency.items())
        assert 0 < stats.calls_per_second <= 0.31
    assert (theirs.bytes_in, theirs.bytes_out) == (ours.bytes_out, ours.bytes_in)
    outsider = raw(server)
    frame = outsider.frame()
    outsider.send(frame)
    assert server.stats().total.bytes_in == theirs.bytes_in + frame.ByteSize()


def test_statistics_keep_only_recent_callers(serve, connect):
    server = serve({"f": echo}, limits=Limits(max_callers=2))
    a, b, c = (connect(server) for _ in range(3))
    for client in a, b, a, c:
        client.module("f")(X)
    stats = server.stats()
    assert list(stats.peers) == [a.identity.public_key, c.identity.public_key]
    assert stats.total.calls == 4


@pytest.mark.parametrize("fails", [False, True])
def test_a_finished_call_keeps_no_tensor_alive(fails, serve, connect):
    seen = []

    def handler(x):
        seen.append(weakref.ref(x))
        if fails:
            raise NotImplementedError
        return x

    module = connect(serve({"f": handler})).module("f")
    x = torch.ones(3)
    seen.append(weakref.ref(x))
    gc.disable()
    try:
        code_of(module, x)
        del x
        wait_until(lambda: [reference() for reference in seen] == [None, None])
    finally:
        gc.enable()


def test_it_listens_on_loopback_alone_and_shares_no_port(serve):
    host, _, port = serve({}).endpoint.address.rpartition(":")
    assert host == "127.0.0.1"
    with pytest.raises(OSError, match="cannot listen"):
        serve({}, port=int(port))


def test_proxy_variables_do_not_capture_calls(serve, connect, monkeypatch):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "")
        assert connect(serve({"f": echo})).module("f").call(X).ok


def test_leaving_the_block_drains(connect, held):
    def run(server):
        with server:
            pass

    server = TensorServer({"f": held}, drain_timeout=PATIENCE).start()
    client = connect(server)
    calls = [held.occupy(client.module("f")), enqueue(server, client.module("f"), X)]
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(server.endpoint.address, options) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest()
        )
    assert reply.status == reply.SERVING and client.is_serving()
    leaving = in_thread(run, server)
    wait_until(lambda: not client.is_serving())
    assert code_of(client.module("f"), X) is ReturnCode.NOT_SERVING
    assert not server.wait(0)
    held.let_go()
    assert all(torch.equal(call.result(PATIENCE), X) for call in calls)
    leaving.result(PATIENCE)
    server.stop()
    assert server.wait(0) and code_of(client.module("f"), X) is ReturnCode.UNAVAILABLE


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_exception_stops_is_reported_and_propagates(kind, connect, held, caplog):
    reported = []
    server = TensorServer({"f": held}, reporter=lambda e: 1 / len(reported.append(e)))
    with pytest.raises(kind, match="boom") as caught, server:
        module = connect(server).module("f")
        held.occupy(module)
        waiting = enqueue(server, code_of, module, X)
        raise kind("boom")
    assert reported == [caught.value] and server.wait(0)
    assert waiting.result(PATIENCE) is ReturnCode.NOT_SERVING and len(held.seen) == 1
    assert "block failed" in caplog.text and "boom" in caplog.text


def test_no_thread_outlives_a_server_and_its_client():
    before = set(threading.enumerate())
    with (
        TensorServer({"f": nn.Identity()}) as server,
        TensorClient(server.endpoint) as client,
    ):
        client.module("f", gradients="discard")(torch.ones(1 << 20)).sum().backward()
    assert not [
        t for t in set(threading.enumerate()) - before if "rpcbackends" in t.name
    ]
    with pytest.raises(RuntimeError, match="only once"):
        server.start()


def test_a_script_that_closes_nothing_exits_cleanly():
    script = """
import torch
from rpcbackends.service import TensorClient, TensorServer
server = TensorServer({"f": torch.nn.Linear(2, 2)}).start()
module = TensorClient(server.endpoint).module("f", gradients="discard")
module(torch.ones(2)).sum().backward()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("single_frame", [False, True])
def test_a_reply_that_is_not_read_gives_up_its_memory(
    single_frame, serve, raw, connect
):
    size = 32 << 20
    server = serve(
        {"f": lambda x: torch.zeros(size, dtype=torch.uint8), "g": echo},
        limits=Limits(max_queue_bytes=size, stall_timeout=0.1),
    )
    idle = raw(server)
    unread = idle.start([idle.frame(single_frame_reply=single_frame)])
    wait_until(lambda: server.stats().total.successes)
    module = connect(server).module("g")
    wait_until(lambda: code_of(module, X) is ReturnCode.SUCCESS)
    assert not unread.done()


def test_much_plain_data_is_served_too(serve, raw):
    client = raw(serve({"f": len}))
    assert client.send(client.frame(serialize([[[0] * 50_000], {}]))).code == pb.SUCCESS
