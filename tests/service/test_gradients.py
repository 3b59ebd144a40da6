"""Local autograd defines what is right."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service import (
    TENSOR,
    TEXT,
    Handler,
    Limits,
    ModuleHandler,
    ReturnCode,
    ServiceError,
    serialize,
)
from tests.service.support import PATIENCE, X, code_of, echo, fail_with, leaf


def adam(module):
    return torch.optim.Adam(module.parameters(), lr=0.05)


def test_a_model_split_over_two_servers_trains_as_a_local_one(serve, connect):
    torch.manual_seed(0)
    parts = [
        nn.Linear(4, 8),
        nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8, False), nn.BatchNorm1d(8)),
        nn.Sequential(nn.Tanh(), nn.Linear(8, 8)),
        nn.Linear(8, 1),
    ]
    local = copy.deepcopy(nn.Sequential(*parts))
    initial = copy.deepcopy(local)
    remotes = [
        connect(serve({"f": ModuleHandler(part, adam(part))})).module("f")
        for part in parts[1:3]
    ]
    split = nn.Sequential(parts[0], *remotes, parts[3])
    optimizers = {split: adam(split), local: adam(local)}
    for _ in range(4):
        x, gradients = leaf(16, 4), []
        for model, optimizer in optimizers.items():
            optimizer.zero_grad()
            x.grad = None
            model(x).square().mean().backward()
            gradients.append([x.grad, model[0].weight.grad, model[3].weight.grad])
            optimizer.step()
        assert_close(*gradients)
    assert_close(nn.Sequential(*parts).state_dict(), local.state_dict())
    assert not torch.equal(parts[1][1].weight, initial[1][1].weight)
    assert all(remote.last_backward.ok for remote in remotes)


def test_integer_tokens_train_a_remote_embedding(serve, connect):
    remote = nn.Embedding(10, 4, sparse=True)
    local = copy.deepcopy(remote)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.5) for m in (remote, local)]
    server = serve({"f": ModuleHandler(remote, optimizers[0], schema=TEXT)})
    tokens = torch.tensor([[1, 2, 2]])
    for model in connect(server).module("f"), local:
        model(tokens).square().sum().backward()
    optimizers[1].step()
    assert_close(remote.weight, local.weight)


class Nested(nn.Module):
    def forward(self, pair, unused, *, scale, label):
        a, b = pair
        return {"sum": (a + b) * scale, "more": (a.argmax(), b * 3), "label": label}


def test_nested_values_and_unused_inputs(serve, connect):
    results = []
    for model in connect(serve({"f": Nested()})).module("f"), Nested():
        torch.manual_seed(0)
        a, b, unused, scale = leaf(3), leaf(3), leaf(2), leaf(1)
        output = model([a, b], unused, scale=scale, label=7)
        output["sum"].mul_(2).sum().backward()
        assert not output["more"][0].requires_grad and type(output["more"]) is tuple
        results.append([output, a.grad, b.grad, unused.grad, scale.grad])
    assert_close(*results)


def test_gradcheck_passes_through_callbacks_and_complex_modules(serve, connect):
    product = Handler(lambda x, y: x * y, lambda x, y, dz: (dz * y, dz * x))
    client = connect(serve({"f": product, "g": nn.Linear(2, 2, dtype=torch.cdouble)}))
    x, y = (torch.randn(2, dtype=torch.double, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(client.module("f"), (x, y))
    z = torch.randn(2, dtype=torch.cdouble, requires_grad=True)
    assert torch.autograd.gradcheck(client.module("g"), (z,))


def test_dropout_is_drawn_the_same_in_backward(serve, connect):
    module = connect(
        serve({"f": ModuleHandler(nn.Dropout(), max_batch_size=999)})
    ).module("f")
    x = torch.ones(200, requires_grad=True)
    state = torch.get_rng_state()
    first, second = module(x), module(x)
    first.sum().backward()
    assert torch.equal(x.grad, first) and not torch.equal(first, second)
    assert torch.equal(state, torch.get_rng_state())


def test_a_changed_input_is_caught_as_in_local_autograd(serve, connect):
    x = leaf(3) * 1
    output = connect(serve({"f": nn.Tanh()})).module("f")(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_what_a_module_handler_does_with_its_weights(serve, connect):
    frozen, kept, stepped = (nn.Linear(3, 1, bias=False) for _ in range(3))
    before = stepped.weight.detach().clone()
    optimizer = torch.optim.SGD(stepped.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    handlers = {
        "frozen": frozen,
        "kept": ModuleHandler(kept, accumulate_gradients=True),
        "stepped": ModuleHandler(
            stepped, optimizer, scheduler=scheduler, max_gradient_norm=1
        ),
    }
    client = connect(serve(handlers))
    for name in [*handlers] * 2:
        client.module(name)(X).sum().backward()
    assert frozen.weight.grad is None
    assert kept.weight.grad.tolist() == [[4, 4, 4]]
    assert_close((before - stepped.weight).norm().item(), 1.5, atol=1e-5, rtol=0)


def test_bad_gradients_never_reach_the_weights(serve, connect, raw):
    module = nn.Linear(3, 3)
    before = copy.deepcopy(module.state_dict())
    server = serve({"f": ModuleHandler(module, adam(module))})
    output = connect(server).module("f")(X)
    assert code_of(output.backward, X / 0) is ReturnCode.NON_FINITE
    client = raw(server)
    for gradients in [X[0]], [X.double()], [X, X]:
        frame = client.frame(serialize([[X], {}, gradients]), method=pb.METHOD_BACKWARD)
        assert client.send(frame, method="Backward").code == pb.REQUEST_SHAPE
    assert_close(module.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("size", [30.0, 3e37])
def test_clipping_bounds_the_gradient_that_comes_back(size, serve, connect):
    server = serve({"f": Handler(echo, lambda x, dy: dy * size)})
    for limit, expected in (2, 1.0), (1e39, size):
        x = leaf(4)
        module = connect(server).module("f", gradients="clip", max_gradient_norm=limit)
        module(x).sum().backward()
        assert_close(x.grad, torch.full((4,), expected))


def test_discarding_does_not_wait_and_records_the_real_outcome(serve, connect, held):
    def backward(x, dy):
        held(dy)
        raise ValueError("too late")

    client = connect(serve({"f": Handler(lambda x: x.sum(1), backward)}))
    x, dy = leaf(2, 3), torch.ones(2)
    result = client.module("f", gradients="discard").call(x)
    result.output.backward(dy)
    dy.zero_()
    assert torch.equal(x.grad, torch.zeros(2, 3)) and not result.backward.done()
    held.let_go()
    client.close()
    outcome = result.backward.result(0)
    assert outcome.code is ReturnCode.HANDLER_ERROR and "too late" in outcome.message
    assert held.seen[0].tolist() == [1, 1] and 0 < outcome.seconds < PATIENCE


def test_gradients_can_be_kept_at_home(serve, connect):
    server = serve({"f": nn.Linear(3, 5)})
    x = leaf(2, 3)
    result = connect(server).module("f", send_gradients=False).call(x)
    result.output.sum().backward()
    assert torch.equal(x.grad, torch.zeros(2, 3))
    assert result.backward.result(0) is None and server.stats().total.backwards == 0


def test_a_failed_forward_gives_zeros_and_sends_no_backward(serve, connect):
    schema = TENSOR.bind(features=3)
    server = serve({"f": Handler(fail_with(ValueError()), echo, schema=schema)})
    x = leaf(4, 2, 3)
    result = connect(server).module("f", on_failure="zeros").call(x)
    result.output.sum().backward()
    assert result.code is ReturnCode.HANDLER_ERROR
    assert_close([result.output, x.grad], [torch.zeros(4, 2, 3)] * 2)
    assert server.stats().total.backwards == 0


def test_zeros_need_a_shape_of_bounded_size(serve, connect):
    huge = Handler(fail_with(ValueError()), schema=TEXT.bind(features=2**40))
    client = connect(serve({"huge": huge}))
    for name in "huge", "missing":
        with pytest.raises(ServiceError, match="pass a schema"):
            client.module(name, on_failure="zeros")(X.long())
    module = client.module("missing", schema=TEXT.bind(features=5), on_failure="zeros")
    assert module(X.long()).shape == (2, 3, 5)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_one_policy_for_non_finite_values(bad, serve, connect):
    values = torch.tensor([1.0, bad])
    client = connect(
        serve({"f": lambda x: values, "b": Handler(echo, lambda *a: values)})
    )

    def gradient(**policy):
        x = leaf(2)
        return torch.autograd.grad(client.module("b", **policy)(x).sum(), x)[0]

    for produce in gradient, lambda **policy: client.module("f", **policy)(X):
        assert code_of(produce) is ReturnCode.NON_FINITE
        assert produce(non_finite="zero").tolist() == [1, 0]
        assert_close(produce(non_finite="allow"), values, equal_nan=True)
    assert client.stats().total.non_finite == 6


def test_large_finite_values_are_not_taken_for_infinity(serve, connect):
    module = connect(serve({"f": echo})).module("f")
    assert module.call(torch.full((9,), 3e38)).ok


@pytest.mark.parametrize("shape", [(), (2, 3), (2, 3, 5), (2, 3, 4, 1), (1, 3, 4)])
def test_the_whole_shape_of_a_reply_is_checked(shape, serve, connect):
    client = connect(serve({"f": lambda x: torch.ones(shape)}))
    module = client.module("f", schema=TEXT.bind(features=4))
    assert code_of(module, X.long()) is ReturnCode.RESPONSE_SHAPE


@pytest.mark.parametrize("gradients", [[X[0]], [X.double()], [], X, ["text"]])
def test_a_gradient_must_be_shaped_like_its_input(gradients, rogue, connect):
    def answer(reply, request, context):
        return reply(
            serialize(gradients if request.method == pb.METHOD_BACKWARD else X)
        )

    output = connect(rogue(answer)).module("f")(leaf(2, 3))
    assert code_of(output.sum().backward) is ReturnCode.RESPONSE_SHAPE


def test_a_handler_without_backward(serve, connect):
    module = connect(serve({"f": lambda x: x.float()})).module("f")
    module(X.long()).sum().backward()
    assert code_of(module(leaf(2)).sum().backward) is ReturnCode.NOT_IMPLEMENTED


def test_backward_has_its_own_timeouts(serve, connect, held):
    handlers = {"f": Handler(echo, held)}
    output = connect(serve(handlers)).module("f", backward_timeout=0.1)(X)
    assert code_of(output.sum().backward) is ReturnCode.TIMEOUT
    output = connect(serve(handlers, limits=Limits(backward_timeout=0.1))).module("f")(
        X
    )
    assert code_of(output.sum().backward) is ReturnCode.HANDLER_TIMEOUT
