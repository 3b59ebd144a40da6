"""A client dials again when its connection goes silent, and tells its reporter."""

import contextlib

import pytest

from rpcbackends.service import (
    TENSOR,
    Handler,
    Policy,
    ReturnCode,
    ServiceError,
    TensorClient,
)
from rpcbackends.service.calling import channels
from tests.service.support import (
    PATIENCE,
    Relay,
    X,
    code_of,
    echo,
    fail_with,
    wait_until,
)


@pytest.fixture
def relayed(serve, stack):
    def relayed(handlers):
        return stack.enter_context(contextlib.closing(Relay(serve(handlers).endpoint)))

    return relayed


@pytest.mark.parametrize("probe", ["call", "health", "quorum"])
def test_a_silent_connection_is_replaced(probe, relayed, serve, connect, make_pool):
    relay = relayed({"f": echo})
    client, pool = connect(relay, policy=Policy(timeout=1)), make_pool()
    endpoints = [relay.endpoint, serve({"f": echo}).endpoint]
    is_answered = {
        "call": lambda: code_of(client.module("f"), X) is ReturnCode.SUCCESS,
        "health": client.is_serving,
        "quorum": lambda: pool.forward(endpoints, "f", X, quorum=1, grace=0.5)[0].ok,
    }[probe]
    wait_until(is_answered)
    relay.forget()
    assert not is_answered()
    wait_until(is_answered)


def test_an_idle_connection_costs_no_call(relayed, connect, monkeypatch):
    relay = relayed({"f": echo})
    module = connect(relay).module("f")
    module(X)
    relay.forget()
    monkeypatch.setattr(channels, "_IDLE_SECONDS", 0)
    assert module.call(X).ok


def test_dialling_again_spares_calls_that_are_only_slow(relayed, connect, held):
    relay = relayed({"slow": held, "f": echo})
    client = connect(relay)
    slow = held.occupy(client.module("slow"))
    assert code_of(client.module("slow", timeout=1.1), X) is ReturnCode.TIMEOUT
    assert client.module("f").call(X).ok
    held.let_go()
    assert slow.exception(PATIENCE) is None


def test_the_reporter_hears_of_each_failure_once(serve):
    broken = fail_with(ValueError("broken"))
    server = serve({"f": broken, "b": Handler(echo, broken)})
    reports = []
    with (
        pytest.raises(ServiceError) as caught,
        TensorClient(server.endpoint, reporter=reports.append) as client,
    ):
        result = client.module("b", gradients="discard").call(X)
        result.output.sum().backward()
        result.backward.result(PATIENCE)
        client.module("f", schema=TENSOR, on_failure="zeros")(X[None])
        client.module("f")(X)
    methods = [report.message.split()[0] for report in reports]
    assert methods == ["Backward", "Forward", "Forward"] and reports[2] is caught.value
