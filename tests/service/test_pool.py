import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rpcbackends.errors import ShutdownError
from rpcbackends.service import (
    Backoff,
    Handler,
    ReturnCode,
    Schema,
    ServiceError,
    TensorSpec,
)
from rpcbackends.service.calling import policy
from tests.service.support import (
    PATIENCE,
    X,
    code_of,
    echo,
    fail_with,
    in_thread,
    wait_until,
)

ROWS = TensorSpec(("rows", 3))
SCHEMA = Schema([ROWS], ROWS)


def test_a_fan_out_is_one_node_with_local_gradients(serve, make_pool):
    modules = [nn.Linear(3, width) for width in (1, 2, 4)]
    endpoints = [serve({"f": module}).endpoint for module in modules]
    x = torch.randn(5, 3, requires_grad=True)
    results = make_pool().forward(endpoints, "f", x)
    expected = [module(x) for module in modules]
    assert_close(results.outputs, expected)
    assert len({output.grad_fn for output in results.outputs}) == 1
    assert results.codes == [ReturnCode.SUCCESS] * 3 and min(results.times) > 0
    assert_close(
        *(
            torch.autograd.grad(outputs[0].sum() + outputs[2].square().sum(), x)
            for outputs in (results.outputs, expected)
        )
    )
    assert [r.backward.result(0) is None for r in results] == [False, True, False]


def test_calls_run_at_once_in_both_directions(serve, make_pool):
    everyone = threading.Barrier(3, timeout=PATIENCE)

    def meet(x, *gradients):
        everyone.wait()
        return x

    server = serve({"f": Handler(meet, meet, concurrency=3)})
    results = make_pool().forward([str(server.endpoint)] * 3, "f", X)
    sum(results.outputs).sum().backward()
    assert all(result.backward.result(0).ok for result in results)


@pytest.mark.parametrize("on_failure", ["raise", "zeros"])
def test_bad_peers_spoil_no_other(on_failure, serve, rogue, make_pool):
    handlers = {
        "good": Handler(lambda x: x * 2, lambda x, dy: dy * 2),
        "flat": lambda x: x.sum(),
        "nan": lambda x: x * torch.nan,
        "cheat": Handler(echo, lambda x, dy: dy * torch.inf),
    }
    server, gone = serve(handlers), serve({})
    gone.stop()
    liar = rogue(lambda reply, *_: reply(b"junk"))
    endpoints = [server.endpoint] * 4 + [gone.endpoint, liar.endpoint]
    inputs = [torch.ones(rows, 3, requires_grad=True) for rows in range(1, 7)]
    results = make_pool().forward(
        endpoints, [*handlers, "f", "f"], inputs, schema=SCHEMA, on_failure=on_failure
    )
    assert [code.name for code in results.codes] == [
        "SUCCESS",
        "RESPONSE_SHAPE",
        "NON_FINITE",
        "SUCCESS",
        "UNAVAILABLE",
        "RESPONSE_DESERIALIZATION",
    ]
    for index in (~results.mask).nonzero().flatten().tolist():
        zeros = torch.zeros_like(inputs[index]) if on_failure == "zeros" else None
        assert_close(results.outputs[index], zeros)
    loss = sum(out.sum() for out in results.outputs if out is not None)
    if on_failure == "raise":
        assert code_of(loss.backward) is ReturnCode.NON_FINITE
        assert all(x.grad is None for x in inputs)
    else:
        loss.backward()
        assert_close([inputs[0].grad, inputs[3].grad], [inputs[0] * 2, inputs[3] * 0])
    assert results[3].backward.result(0).code is ReturnCode.NON_FINITE
    assert server.stats().total.backwards == 2
    if on_failure == "zeros":
        assert all(x.grad.shape == x.shape for x in inputs)


def test_without_a_schema_zeros_follow_a_peer_that_answered(serve, make_pool):
    endpoints = [serve({"f": nn.Linear(3, 7)}).endpoint] * 2
    results = make_pool().forward(endpoints, ["missing", "f"], X, on_failure="zeros")
    assert torch.equal(results.outputs[0], torch.zeros(2, 7))


def test_a_quorum_cancels_stragglers_at_the_server_too(serve, connect, make_pool, held):
    slow = serve({"f": held})
    held.occupy(connect(slow).module("f"), "first")
    quick = serve({"f": lambda x: wait_until(lambda: slow.queue_depth) or x})
    results = make_pool().forward([slow.endpoint, quick.endpoint], "f", X, quorum=1)
    assert results.codes == [ReturnCode.CANCELLED, ReturnCode.SUCCESS]
    wait_until(lambda: slow.stats().total.codes[ReturnCode.CANCELLED])
    assert slow.queue_depth == 0 and held.seen == ["first"]


@pytest.mark.parametrize(
    "options, gradient",
    [({}, None), ({"quorum": 1, "grace": PATIENCE}, None), ({"backward_quorum": 1}, 2)],
)
def test_a_lost_backward_raises_unless_a_backward_quorum_allows_it(
    options, gradient, serve, make_pool
):
    servers = [
        serve({"f": Handler(lambda x: x * 2, lambda x, dy: dy * 2)}) for _ in "ab"
    ]
    x = torch.ones(1, requires_grad=True)
    results = make_pool().forward([s.endpoint for s in servers], "f", x, **options)
    servers[1].stop()
    code = code_of(sum(results.outputs).backward)
    assert x.grad == gradient and (code is ReturnCode.SUCCESS) == bool(gradient)


def test_grace_and_the_backward_quorum(serve, make_pool, held):
    pool = make_pool()
    late = Handler(lambda x: wait_until(lambda: pool.stats().total.calls) or x, held)
    endpoints = [serve({"late": late, "quick": nn.Identity()}).endpoint] * 2
    names = ["late", "quick"]
    assert pool.forward(endpoints, names, X, quorum=1, grace=PATIENCE).mask.all()
    results = pool.forward(endpoints, names, X, backward_quorum=1)
    sum(results.outputs).sum().backward()
    assert [r.backward.result(0).code.name for r in results] == ["CANCELLED", "SUCCESS"]


def test_a_missed_quorum_raises_with_each_reason(serve, make_pool):
    endpoints = [serve({"f": echo, "g": fail_with(KeyError("oops"))}).endpoint] * 2
    with pytest.raises(ServiceError, match="(?s)1 of 2 .* 2 had to.*'g'.*oops"):
        make_pool().forward(endpoints, ["f", "g"], X, quorum=2)
    assert code_of(make_pool().forward, endpoints, "g", X) is ReturnCode.HANDLER_ERROR


def test_discarded_backward_calls_are_tracked_to_their_end(serve, make_pool, held):
    endpoints = [serve({"f": Handler(echo, held)}).endpoint] * 2
    pool = make_pool()
    results = pool.forward(endpoints, "f", X, gradients="discard")
    sum(results.outputs).sum().backward()
    assert not any(result.backward.done() for result in results)
    held.let_go()
    assert all(result.backward.result(PATIENCE).ok for result in results)


def test_the_channel_cache_is_bounded_and_spares_the_busy(serve, make_pool, held):
    busy = serve({"f": held}).endpoint
    others = [serve({"f": echo}).endpoint for _ in range(3)]
    pool = make_pool(max_channels=2, max_concurrency=2)
    waiting = held.occupy(lambda x: pool.forward([busy], "f", x))
    assert pool.forward(others, "f", X).mask.all()
    pool.forward(others[:1], "f", X)
    assert pool.channels == [busy, others[0]]
    held.let_go()
    assert waiting.result(PATIENCE).mask.all()


def test_bad_arguments_are_named_and_nothing_is_contacted(serve, make_pool):
    pool, one = make_pool(), [serve({}).endpoint]
    for args, options, text in [
        (([], "f", X), {}, "at least one"),
        ((one, "f", [X, X]), {}, "2 inputs for 1 endpoints"),
        ((one, "f", X), {"quorum": 2}, "quorum must be from 1 to 1"),
        ((one, "f", X), {"gradients": "keep"}, "gradients must be one of"),
        ((["127.0.0.1:1"], "f", X), {}, "PUBLIC_KEY@HOST:PORT"),
    ]:
        with pytest.raises(ValueError, match=text):
            pool.forward(*args, **options)
    assert pool.channels == []


def test_closing_ends_calls_in_flight(serve, make_pool, held):
    pool, endpoints = make_pool(), [serve({"f": held}).endpoint] * 2
    waiting = in_thread(code_of, pool.forward, endpoints, "f", X)
    wait_until(lambda: held.seen)
    pool.close(wait=False)
    assert waiting.result(PATIENCE) is ReturnCode.CANCELLED
    with pytest.raises(ShutdownError, match="closed"):
        pool.forward(endpoints, "f", X)


def test_the_breaker_counts_only_the_peers_faults(serve, connect):
    server = serve(
        {"f": echo, "raises": fail_with(ValueError()), "nan": lambda x: x / 0}
    )
    client = connect(server, backoff=Backoff(failures=2, initial=PATIENCE))
    for name, x in [("f", object()), ("f", X[:0]), ("f", X / 0), ("raises", X)] * 3:
        assert code_of(client.module(name), x) not in (
            ReturnCode.BACKOFF,
            ReturnCode.SUCCESS,
        )
    codes = [code_of(client.module(name), X).name for name in ("nan", "nan", "f")]
    assert codes == ["NON_FINITE", "NON_FINITE", "BACKOFF"]


def test_the_breaker_is_timed_jittered_and_lets_one_probe_through(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(policy, "time", SimpleNamespace(monotonic=lambda: clock.now))
    circuit = policy.Breaker(Backoff(failures=1, initial=100, maximum=400))
    is_probe, pauses = circuit.enter(), []
    for _ in range(9):
        circuit.leave(is_probe, ReturnCode.TIMEOUT, is_fault=True)
        failed_at = clock.now
        while code_of(circuit.enter) is ReturnCode.BACKOFF:
            clock.now += 1
        pauses.append(clock.now - failed_at)
        is_probe = True
        assert code_of(circuit.enter) is ReturnCode.BACKOFF
    for pause, nominal in zip(pauses, [100, 200] + [400] * 7, strict=True):
        assert 0.8 * nominal <= pause <= nominal
    assert len(set(pauses[2:])) > 1
    circuit.leave(is_probe, ReturnCode.SUCCESS, is_fault=False)
    assert [circuit.enter(), circuit.enter()] == [False, False]
