import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service import (
    Endpoint,
    Handler,
    Identity,
    Limits,
    ReturnCode,
    current_requests,
    serialize,
)
from tests.launching import run_python
from tests.service.support import (
    PATIENCE,
    X,
    code_of,
    echo,
    header_of,
    sha256,
    wait_until,
)

OTHER = serialize([[X * 2], {}])


@pytest.fixture
def ran():
    return []


@pytest.fixture
def server(serve, ran):
    def record(x, *gradients):
        ran.extend(current_requests())
        return x

    return serve({"f": Handler(record, record), "g": record})


@pytest.mark.parametrize(
    "change",
    [
        {"handler": "g"},
        {"method": pb.METHOD_BACKWARD},
        {"recipient": bytes(32)},
        {"session": b"other"},
        {"deadline_ms": 2**41},
        {"nonce": bytes(16)},
        {"payload_sha256": sha256(OTHER)},
        {"sender": b"short"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_signature_covers(change, server, raw, ran):
    client = raw(server)
    frame = client.frame()
    header = pb.RequestHeader.FromString(frame.header)
    header.MergeFrom(pb.RequestHeader(**change))
    frame.header = header.SerializeToString()
    assert client.send(frame).code == pb.UNAUTHENTICATED and not ran


def test_forgeries_do_not_lock_out_the_original(server, raw, ran):
    client = raw(server)
    frame = client.frame()
    altered = pb.Frame(header=frame.header, signature=frame.signature, data=OTHER)
    unsigned = pb.Frame(header=frame.header, signature=bytes(64), data=frame.data)
    refusals = [client.send(altered), client.send(unsigned)]
    assert [reply.code for reply in refusals] == [pb.UNAUTHENTICATED] * 2
    assert refusals[0].message != refusals[1].message
    assert not ran and not server.stats().peers
    assert client.send(frame).code == pb.SUCCESS


def test_an_altered_later_frame_is_refused(server, raw, ran):
    client = raw(server)
    frame = client.frame()
    frame.data = frame.data[:-4]
    assert client.send(frame, pb.Frame(data=bytes(4))).code == pb.UNAUTHENTICATED
    assert not ran


def test_a_request_is_good_for_one_server_and_one_method(server, serve, raw, ran):
    client = raw(server)
    frame = client.frame(serialize([[X], {}, [X]]))
    assert raw(serve({"f": ran.append})).send(frame).code == pb.MISADDRESSED
    assert client.send(frame, method="Backward").code == pb.MISADDRESSED
    assert not ran


def test_simultaneous_copies_run_once(server, raw, ran):
    client = raw(server)
    frame = client.frame()
    calls = [client.start([frame]) for _ in range(8)]
    codes = sorted(header_of(call).code for call in calls)
    assert codes == [pb.SUCCESS] + [pb.REPLAYED] * 7 and len(ran) == 1


def test_honest_calls_may_be_concurrent_and_out_of_order(server, raw, connect, ran):
    client = raw(server)
    frames = [client.frame() for _ in range(3)]
    assert {client.send(frame).code for frame in reversed(frames)} == {pb.SUCCESS}
    with ThreadPoolExecutor(16) as threads:
        outputs = threads.map(connect(server).module("f"), torch.arange(64.0))
        assert [output.item() for output in outputs] == list(range(64))


@pytest.mark.parametrize("seconds", [-1, 3600])
def test_a_deadline_outside_the_window_is_stale(seconds, server, raw, ran):
    client = raw(server)
    frame = client.frame(deadline_ms=int((time.time() + seconds) * 1000))
    assert client.send(frame).code == pb.STALE and not ran


def test_a_restart_revives_no_request_and_clients_carry_on(serve, raw, connect, ran):
    first = serve({"f": echo})
    client = connect(first)
    client.module("f")(X)
    frame = raw(first).frame()
    first.stop()
    port = int(first.endpoint.address.rpartition(":")[2])
    second = serve(
        {"f": lambda x: ran.append(x) or x}, identity=first.identity, port=port
    )
    assert raw(second).send(frame).code == pb.STALE and not ran
    wait_until(client.is_serving)
    assert client.module("f").call(X).ok and len(ran) == 1


@pytest.mark.parametrize("skew", [-7200, 7200])
def test_clocks_need_not_agree(skew, serve, connect, monkeypatch):
    now = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now() + skew)
        server = serve({"f": echo})
    assert connect(server).module("f", timeout=3600).call(X).ok


def test_nonces_are_bounded_and_expire(serve, raw):
    client = raw(serve({"f": echo}, limits=Limits(max_nonces=2)))

    def brief_call():
        deadline_ms = int((time.time() + 0.3) * 1000)
        return client.send(client.frame(deadline_ms=deadline_ms)).code

    for code in pb.SUCCESS, pb.OVERLOADED, pb.SUCCESS:
        wait_until(lambda code=code: brief_call() == code)


@pytest.mark.parametrize(
    "options, fields, code",
    [
        ({}, {"handler": "forbidden"}, pb.DENIED),
        ({}, {"handler": "absent"}, pb.NOT_SERVING),
        ({"rate": 1e-9, "burst": 1}, {}, pb.RATE_LIMITED),
    ],
)
def test_a_refused_caller_leaves_room_for_others_and_is_not_replayed(
    options, fields, code, serve, raw
):
    server = serve(
        {"f": echo},
        limits=Limits(max_nonces=2, **options),
        authorize=lambda request: request.handler != "forbidden",
    )
    pest = raw(server)
    assert pest.send(pest.frame()).code == pb.SUCCESS
    frames = [pest.frame(**fields) for _ in range(5)]
    assert {pest.send(frame).code for frame in frames} == {code}
    assert pest.send(frames[0]).code == pb.REPLAYED
    other = raw(server)
    assert other.send(other.frame()).code == pb.SUCCESS


FORKING = """
import sys, torch
from rpcbackends.service import TensorClient

with TensorClient(sys.argv[1]) as client:
    module = client.module("f")
    module(torch.ones(1))
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, multiprocessing_context="fork",
        collate_fn=lambda batch: module(torch.tensor(batch)),
    )
    print([int(x) for x in loader], int(module(torch.ones(1))))
"""


def test_a_client_works_in_the_workers_of_a_data_loader(serve, monkeypatch):
    monkeypatch.delenv("GRPC_ENABLE_FORK_SUPPORT", raising=False)
    output = run_python("-c", FORKING, serve({"f": torch.neg}).endpoint)
    assert "[0, -1, -2, -3] -1" in output


def test_one_verified_identity_reaches_callbacks_handlers_and_stats(serve, connect):
    seen = []
    server = serve(
        {"f": lambda x: seen.extend(current_requests()) or x},
        priority=lambda request: seen.append(request) or 0,
    )
    client = connect(server)
    client.module("f")(X)
    key = client.identity.public_key
    assert [(r.caller, r.method, r.handler) for r in seen] == [
        (key, "forward", "f")
    ] * 2
    assert list(server.stats().peers) == [key]


def test_lists_refuse_before_any_handler_runs(serve, connect, ran):
    friend, traitor, stranger = (Identity.generate() for _ in range(3))
    server = serve(
        {"f": lambda x: ran.append(x) or x},
        allow=[friend.public_key.upper(), traitor.public_key],
        deny=[traitor.public_key],
    )
    codes = [
        code_of(connect(server, identity=identity).module("f"), X).name
        for identity in (traitor, stranger, friend)
    ]
    assert codes == ["DENIED", "SENDER_UNKNOWN", "SUCCESS"] and len(ran) == 1


def test_authorize_sees_the_real_method(serve, connect, ran):
    server = serve(
        {"f": Handler(echo, lambda *args: ran.append(args))},
        authorize=lambda request: request.method != "backward",
    )
    output = connect(server).module("f")(X)
    assert code_of(output.sum().backward) is ReturnCode.DENIED and not ran


def test_a_broken_callback_lets_nobody_in(serve, connect, ran):
    for options in {"authorize": lambda r: 1 / 0}, {"priority": lambda r: float("nan")}:
        module = connect(serve({"f": ran.append}, **options)).module("f")
        assert code_of(module, X) is ReturnCode.HANDLER_ERROR and not ran


def test_the_rate_limit_is_per_caller_and_refills(serve, connect, raw):
    server = serve({"f": echo}, limits=Limits(rate=1e-4, burst=2))
    for _ in range(2):
        module = connect(server).module("f")
        codes = [code_of(module, X).name for _ in range(3)]
        assert codes == ["SUCCESS", "SUCCESS", "RATE_LIMITED"]
    module = connect(serve({"f": echo}, limits=Limits(rate=2, burst=1))).module("f")
    for code in ReturnCode.RATE_LIMITED, ReturnCode.SUCCESS:
        wait_until(lambda code=code: code_of(module, X) is code)


@pytest.mark.parametrize(
    "fields",
    [
        {"request_sha256": sha256(b"another request")},
        {"data": serialize(X * 2)},
        {"data": serialize(X)[:-1]},
        {"data": serialize(X) + b"!"},
        {"payload_size": 2**60},
        {"time_ms": 2**63 - 1},
    ],
)
def test_a_reply_must_be_whole_and_bound_to_its_request(fields, rogue, connect):
    module = connect(rogue(lambda reply, *_: reply(**fields))).module("f")
    assert code_of(module, X) is ReturnCode.INVALID_RESPONSE


def test_a_server_with_another_key_is_not_believed(server, connect, ran):
    endpoint = Endpoint(server.endpoint.address, Identity.generate().public_key)
    assert code_of(connect(endpoint).module("f"), X) is ReturnCode.MISADDRESSED
    assert not ran


def test_malformed_and_oversized_requests_are_refused(server, raw, ran):
    client = raw(server)
    cases = [
        ([], pb.INVALID_REQUEST),
        ([b"\xff" * 50], pb.INVALID_REQUEST),
        ([b""], pb.UNAUTHENTICATED),
        ([pb.Frame(header=b"\xff" * 50)], pb.INVALID_REQUEST),
        ([client.frame(handler="f" * 20_000)], pb.INVALID_REQUEST),
        ([client.frame(nonce=b"")], pb.INVALID_REQUEST),
        ([client.frame(payload_size=1)], pb.INVALID_REQUEST),
        ([client.frame(payload_size=999)], pb.INVALID_REQUEST),
        ([client.frame(payload_size=999), pb.Frame()], pb.INVALID_REQUEST),
        ([client.frame(payload_size=2**63)], pb.TOO_LARGE),
        ([client.frame(b"")], pb.EMPTY_REQUEST),
        ([client.frame(os.urandom(200))], pb.REQUEST_DESERIALIZATION),
        ([client.frame(serialize([[X], {1: 2}]))], pb.INVALID_REQUEST),
        ([client.frame(serialize([[X], {}, [X]]))], pb.INVALID_REQUEST),
    ]
    assert [client.send(*frames).code for frames, _ in cases] == [c for _, c in cases]
    with pytest.raises(grpc.RpcError) as caught:
        client.send(client.frame(bytes(5 << 20)))
    assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert not ran and client.send(client.frame()).code == pb.SUCCESS


@pytest.fixture
def stalling():
    """Makes a request stream that stays open after its frames."""
    finished = threading.Event()

    def stream(*frames):
        yield from frames
        finished.wait(PATIENCE)

    yield stream
    finished.set()


def test_an_oversized_request_is_refused_before_its_payload(server, raw, stalling):
    client = raw(server)
    call = client.start(stalling(client.frame(payload_size=1 << 40)))
    assert header_of(call).code == pb.TOO_LARGE


def test_stalled_callers_are_dropped(serve, raw, stalling):
    server = serve({"f": echo}, limits=Limits(stall_timeout=0.3))
    client = raw(server)
    calls = [
        client.start(stalling()),
        client.start(stalling(client.frame(payload_size=999))),
    ]
    assert [header_of(call).code for call in calls] == [pb.TIMEOUT] * 2
    assert server.queue_depth == 0


def test_silent_callers_cannot_keep_others_out(serve, raw, stalling):
    client = raw(serve({"f": echo}, limits=Limits(max_unverified=1)))
    first, _second = client.start(stalling()), client.start(stalling())
    assert client.send(client.frame()).code == pb.SUCCESS
    assert header_of(first).code == pb.OVERLOADED
