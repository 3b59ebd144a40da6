"""Every return code, over a real socket."""

import pickle
import socket
from types import SimpleNamespace

import grpc
import pytest
import torch

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service import (
    TEXT,
    Backoff,
    Endpoint,
    Handler,
    Identity,
    Limits,
    ReturnCode,
    ServiceError,
    serialize,
)
from tests.service.support import X, code_of, echo, enqueue, fail_with

ME = Identity.generate()


@pytest.fixture
def kit(serve, connect, raw, rogue, held, make_pool):
    def call(handler=echo, x=X, name="f", **options):
        server = serve({"f": handler}, **options)
        return code_of(connect(server, identity=ME).module(name), x)

    def send(payload=None, **fields):
        client = raw(serve({"f": echo}))
        return client.send(client.frame(payload, **fields)).code

    def answer(*args, **fields):
        server = rogue(lambda reply, *_: reply(*args, **fields))
        return code_of(connect(server).module("f"), X)

    return SimpleNamespace(**locals())


def timeout(kit):
    client = kit.connect(kit.serve({"f": kit.held}))
    return code_of(client.module("f", timeout=0.2), X)


def unavailable(kit, calls=1):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = Endpoint(f"127.0.0.1:{deaf.getsockname()[1]}", ME.public_key)
        client = kit.connect(endpoint, backoff=Backoff(failures=1, initial=60))
        return [code_of(client.module("f"), X) for _ in range(calls)][-1]


def overloaded(kit):
    server = kit.serve({"f": kit.held}, limits=Limits(max_queue=1))
    module = kit.connect(server).module("f")
    kit.held.occupy(module)
    enqueue(server, module, X)
    return code_of(module, X)


def rate_limited(kit):
    module = kit.connect(kit.serve({"f": echo}, limits=Limits(rate=1e-4))).module("f")
    module(X)
    return code_of(module, X)


def replayed(kit):
    client = kit.raw(kit.serve({"f": echo}))
    frame = client.frame()
    return [client.send(frame).code for _ in range(2)][-1]


def cancelled(kit):
    server = kit.serve({"slow": kit.held, "quick": echo})
    endpoints = [server.endpoint] * 2
    return kit.make_pool().forward(endpoints, ["slow", "quick"], X, quorum=1).codes[0]


def unknown_error(kit):
    server = kit.rogue(lambda *a: a[-1].abort(grpc.StatusCode.DATA_LOSS, "lost"))
    return code_of(kit.connect(server).module("f"), X)


CAUSES = {
    "NO_RETURN": lambda kit: kit.answer(code=0),
    "SUCCESS": lambda kit: kit.call(),
    "TIMEOUT": timeout,
    "BACKOFF": lambda kit: unavailable(kit, calls=2),
    "UNAVAILABLE": unavailable,
    "NOT_IMPLEMENTED": lambda kit: kit.call(fail_with(NotImplementedError())),
    "EMPTY_REQUEST": lambda kit: kit.send(serialize([[torch.ones(0, 3)], {}])),
    "EMPTY_RESPONSE": lambda kit: kit.call(lambda x: None),
    "INVALID_RESPONSE": lambda kit: kit.answer(signer=ME),
    "INVALID_REQUEST": lambda kit: kit.send(serialize([X])),
    "REQUEST_SHAPE": lambda kit: kit.call(Handler(echo, schema=TEXT)),
    "RESPONSE_SHAPE": lambda kit: kit.call(Handler(echo, schema=TEXT), X.long()),
    "REQUEST_SERIALIZATION": lambda kit: kit.call(x={1, 2}),
    "RESPONSE_SERIALIZATION": lambda kit: kit.call(lambda x: object()),
    "REQUEST_DESERIALIZATION": lambda kit: kit.send(serialize([[X], {}])[:-1]),
    "RESPONSE_DESERIALIZATION": lambda kit: kit.answer(b"not a payload"),
    "NOT_SERVING": lambda kit: kit.call(name="missing"),
    "HANDLER_TIMEOUT": lambda kit: kit.call(
        kit.held, limits=Limits(forward_timeout=0.1)
    ),
    "OVERLOADED": overloaded,
    "WRONG_VERSION": lambda kit: kit.send(version=3),
    "WRONG_RESPONSE_VERSION": lambda kit: kit.answer(version=1),
    "SENDER_UNKNOWN": lambda kit: kit.call(allow=[]),
    "HANDLER_ERROR": lambda kit: kit.call(fail_with(KeyError("x"))),
    "UNAUTHENTICATED": lambda kit: kit.send(sender=bytes.fromhex(ME.public_key)),
    "RATE_LIMITED": rate_limited,
    "DENIED": lambda kit: kit.call(deny=[ME.public_key]),
    "REPLAYED": replayed,
    "STALE": lambda kit: kit.send(deadline_ms=1),
    "MISADDRESSED": lambda kit: kit.send(recipient=bytes(32)),
    "TOO_LARGE": lambda kit: kit.call(limits=Limits(max_request_bytes=10)),
    "NON_FINITE": lambda kit: kit.call(lambda x: x / 0),
    "CANCELLED": cancelled,
    "UNKNOWN_ERROR": unknown_error,
}


@pytest.mark.parametrize("name", pb.ReturnCode.keys())
def test_each_code_has_its_cause(name, kit):
    assert CAUSES[name](kit) == ReturnCode[name] == pb.ReturnCode.Value(name)


def test_a_code_from_a_later_release_is_an_unknown_error(kit):
    assert kit.answer(code=999) is ReturnCode.UNKNOWN_ERROR


@pytest.mark.parametrize("error", [KeyError("no such row"), SystemExit("no such row")])
def test_the_handlers_own_error_reaches_the_caller(serve, connect, error):
    server = serve({"f": fail_with(error)}, priority=lambda request: 1, workers=1)
    module = connect(server).module("f")
    for _ in range(2):
        with pytest.raises(ServiceError, match="no such row") as caught:
            module(X)
    assert type(error).__name__ in module.last_forward.message
    assert __file__ not in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).code is ReturnCode.HANDLER_ERROR


def test_a_strangers_message_is_cut_short_and_escaped(rogue, connect):
    server = rogue(lambda reply, *_: reply(code=pb.DENIED, message="\x1b[2J\n" * 2000))
    module = connect(server).module("f")
    assert code_of(module, X) is ReturnCode.DENIED
    message = module.last_forward.message
    assert message.isprintable() and len(message) <= 1000
