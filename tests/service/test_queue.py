"""Priority, overload, expiry and batching."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rpcbackends.service import (
    Handler,
    Identity,
    Limits,
    ModuleHandler,
    ReturnCode,
    current_requests,
)
from tests.service.support import PATIENCE, X, code_of, enqueue, in_thread, wait_until


@pytest.fixture
def ranked(serve, connect, held):
    """Returns a busy server, and a function that calls it at a priority."""
    priorities = {}

    def start(**options):
        server = serve({"f": held}, priority=lambda r: priorities[r.caller], **options)

        def call(priority, x):
            identity = Identity.generate()
            priorities[identity.public_key] = priority
            return code_of(connect(server, identity=identity).module("f"), x)

        held.occupy(lambda x: call(0, x), "first")
        return server, call

    return start


def test_higher_priority_goes_first_and_ties_keep_their_order(ranked, held):
    server, call = ranked(workers=2)
    priorities = [0, 0.001, -5, 9, 0, 9, 0.001, 0, 9, 0, -5, 0]
    calls = [enqueue(server, call, p, index) for index, p in enumerate(priorities)]
    held.let_go()
    assert {future.result(PATIENCE) for future in calls} == {ReturnCode.SUCCESS}
    assert held.seen[1:] == sorted(range(12), key=lambda index: -priorities[index])


def test_waiting_raises_priority(ranked, held):
    server, call = ranked(priority_ageing=1e9)
    calls = [enqueue(server, call, priority, priority) for priority in (0, 100)]
    held.let_go()
    assert all(future.result(PATIENCE) is ReturnCode.SUCCESS for future in calls)
    assert held.seen[1:] == [0, 100]


@pytest.mark.parametrize(
    "limits", [Limits(max_queue=2), Limits(max_queue_bytes=25_000)]
)
def test_a_full_queue_sheds_its_lowest_and_newest(limits, ranked, held):
    server, call = ranked(limits=limits)
    old, new, equal, high = (torch.full((2500,), float(n)) for n in range(4))
    first, second = enqueue(server, call, 1, old), enqueue(server, call, 1, new)
    assert call(1, equal) is ReturnCode.OVERLOADED
    favoured = in_thread(call, 2, high)
    assert second.result(PATIENCE) is ReturnCode.OVERLOADED
    assert server.queue_depth == 2
    held.let_go()
    assert first.result(PATIENCE) is favoured.result(PATIENCE) is ReturnCode.SUCCESS
    assert_close(held.seen[1:], [high, old])
    wait_until(lambda: call(0, torch.ones(6000)) is ReturnCode.SUCCESS)


def test_expired_work_is_dropped(serve, connect, held):
    server = serve({"f": held})
    client = connect(server)
    held.occupy(client.module("f"), "first")

    def expires_in_queue():
        assert code_of(client.module("f", timeout=0.2), "late") is ReturnCode.TIMEOUT
        return server.stats().peers

    wait_until(expires_in_queue)
    wait_until(lambda: server.queue_depth == 0)
    held.let_go()
    client.module("f")("next")
    assert held.seen == ["first", "next"]


def test_a_busy_handler_blocks_no_other_and_obeys_its_concurrency(serve, connect, held):
    server = serve({"f": Handler(held, concurrency=2), "g": torch.neg})
    client = connect(server)
    for _ in range(3):
        in_thread(client.module("f"), X)
    wait_until(lambda: len(held.seen) == 2 and server.queue_depth == 1)
    assert client.module("g").call(X).ok and len(held.seen) == 2


def test_only_like_requests_are_joined_up_to_the_limit(together):
    batches = []

    def double(x):
        batches.append((tuple(x.shape), len(current_requests())))
        return x * 2

    shapes = [(1, 3), (2, 3), (1, 5), (), (1, 3), (2, 3), (9, 3)]
    inputs = [torch.randn(shape) for shape in shapes]
    assert_close(
        together(Handler(double, max_batch_size=4, check_batches=False), inputs),
        [x * 2 for x in inputs],
    )
    assert batches == [((4, 3), 3), ((1, 5), 1), ((), 1), ((2, 3), 1), ((9, 3), 1)]


def test_one_bad_request_fails_alone(together):
    module = nn.Embedding(5, 2)
    tokens = [torch.tensor([token]) for token in (0, 1, 99, 3, 4)]
    results = together(ModuleHandler(module, max_batch_size=8), tokens)
    assert results.pop(2).code is ReturnCode.HANDLER_ERROR
    assert_close(torch.cat(results), module.weight[[0, 1, 3, 4]])


@pytest.mark.parametrize("summary", [lambda x: x.sum(), lambda x: x.sum().item()])
def test_an_output_without_rows_is_never_shared(summary, together):
    inputs = [torch.tensor([1.0]), torch.tensor([2.0])]
    assert together(Handler(summary, max_batch_size=8), inputs) == [1, 2]


@pytest.mark.parametrize("last, steps", [(3.0, [6]), (float("nan"), [1, 2])])
def test_batched_backward(last, steps, together):
    module = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(module.parameters(), lr=0)
    seen = []
    optimizer.register_step_pre_hook(lambda *_: seen.append(module.weight.grad.item()))

    def prepare(remote, scale):
        x = torch.ones(1, 1, requires_grad=True)
        loss = remote(x).sum() * scale
        return lambda: torch.autograd.grad(loss, x)[0]

    handler = ModuleHandler(module, optimizer, max_batch_size=8)
    *good, final = together(handler, [1.0, 2.0, last], prepare)
    assert_close(good, [module.weight * 1, module.weight * 2])
    assert seen == steps and isinstance(final, Exception) == (last != 3)


def test_a_lone_request_waits_for_company(serve, connect):
    handler = Handler(
        lambda x: x * len(x), max_batch_size=2, batch_wait=PATIENCE, check_batches=False
    )
    module = connect(serve({"f": handler})).module("f")
    first = in_thread(module, torch.ones(1))
    assert module(torch.ones(1)) == first.result(PATIENCE) == 2
