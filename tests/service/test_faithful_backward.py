"""Backward gives the gradient of the Forward that ran, or fails."""

import copy
import gc
import random
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service import Handler, ModuleHandler, ReturnCode, serialize
from tests.service.support import Apply, X, code_of, echo, leaf, sgd, wait_until

OWN = torch.Generator()
NOISES = {
    "functional": lambda x: nn.functional.dropout(x, 0.5),
    "randn": lambda x: x * torch.randn_like(x),
    "generator": lambda x: x * torch.rand(x.shape, generator=OWN),
    "python": lambda x: x * random.SystemRandom().random(),
    "numpy": lambda x: x * torch.from_numpy(numpy.random.rand(len(x))).float(),
}


def ones():
    return torch.ones(200, requires_grad=True)


@pytest.mark.parametrize("noise", NOISES)
def test_any_randomness_is_that_of_the_forward(noise, serve, connect):
    module = connect(serve({"f": Apply(NOISES[noise])})).module("f")
    x = ones()
    first, second = module(x), module(x)
    for output in first, second, first:
        assert_close(torch.autograd.grad(output.sum(), x, retain_graph=True)[0], output)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("noise", NOISES)
def test_a_dropped_graph_is_rebuilt_exactly_or_refused(noise, serve, connect):
    handler = ModuleHandler(Apply(NOISES[noise]), max_kept_bytes=200_000)
    module = connect(serve({"f": handler})).module("f")
    x = torch.ones(20_000, requires_grad=True)
    output, _later = module(x), module(x)
    if noise in ("functional", "randn"):
        output.sum().backward()
        assert_close(x.grad, output)
    else:
        assert code_of(output.sum().backward) is ReturnCode.STALE


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def layers(kind=nn.Sequential):
    torch.manual_seed(0)
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 8))
    return kind(first, nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def gradient(model, x):
    return torch.autograd.grad(model(x).square().sum(), x)[0]


@pytest.mark.parametrize(
    "kind, options",
    [
        (nn.Sequential, {}),
        (Recomputed, {}),
        (nn.Sequential, {"max_kept_bytes": 80_000}),
    ],
)
def test_steps_in_between_do_not_change_the_gradient(kind, options, serve, connect):
    served = layers(kind)
    local = copy.deepcopy(served)
    server = serve({"f": ModuleHandler(served, sgd(served), **options)})
    x = leaf(4, 3)
    loss = connect(server).module("f")(x).square().sum()
    for _ in range(3):
        connect(server).module("f")(torch.randn(4, 3)).sum().backward()
    before = copy.deepcopy(served)
    loss.backward()
    assert_close(x.grad, gradient(local, x))
    reference = layers(kind)
    reference(x).square().sum().backward()
    for now, then, p in zip(
        served.parameters(), before.parameters(), reference.parameters(), strict=True
    ):
        assert_close(now, then - 0.1 * p.grad)
    assert_close(list(served.buffers()), list(before.buffers()))


def test_handlers_that_share_a_layer_can_be_in_one_graph(serve, connect):
    shared = nn.Linear(3, 3)
    towers = {name: nn.Sequential(shared, nn.Tanh(), nn.Linear(3, 3)) for name in "ab"}
    local = copy.deepcopy(towers)
    client = connect(serve({k: ModuleHandler(m, sgd(m)) for k, m in towers.items()}))
    x = leaf(2, 3)
    assert_close(
        gradient(nn.Sequential(*map(client.module, "aba")), x),
        gradient(nn.Sequential(*map(local.get, "aba")), x),
    )


def test_an_owner_may_step_under_the_lock(serve, connect):
    served = nn.Linear(3, 3)
    local = copy.deepcopy(served)
    handler = ModuleHandler(served, accumulate_gradients=True)
    x = leaf(2, 3)
    loss = connect(serve({"f": handler})).module("f")(x).square().sum()
    with handler.lock:
        served.weight.data.mul_(2)
    loss.backward()
    assert_close([x.grad, served.weight], [gradient(local, x), local.weight * 2])


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.weight.detach()[0, 1].add_(1),
        lambda m: m.weight.data.mul_(2),
        lambda m: m.load_state_dict(nn.Linear(3, 3).state_dict()),
        lambda m: m.double(),
    ],
)
def test_any_other_change_of_weights_is_refused(change, serve, connect):
    served = nn.Linear(3, 3)
    output = connect(serve({"f": served})).module("f")(leaf(2, 3))
    change(served)
    assert code_of(output.sum().backward) is ReturnCode.STALE


@pytest.mark.parametrize("kind", [nn.Sequential, Recomputed])
@pytest.mark.parametrize(
    "rewrite",
    [
        lambda m: m.load_state_dict(copy.deepcopy(m.state_dict())),
        lambda m: m.double().float(),
    ],
)
def test_writing_the_same_weights_again_is_no_change(kind, rewrite, serve, connect):
    served = kind(nn.Linear(3, 3), nn.Tanh())
    local = copy.deepcopy(served)
    module = connect(serve({"f": ModuleHandler(served, sgd(served))})).module("f")
    x = leaf(2, 3)
    loss = module(x).square().sum()
    rewrite(served)
    module(X).sum().backward()
    loss.backward()
    assert_close(x.grad, gradient(local, x))


def test_swapped_rows_are_a_change(serve, connect):
    served = nn.Linear(128, 128)
    output = connect(serve({"f": served})).module("f")(leaf(2, 128))
    with torch.no_grad():
        served.weight[[1, 2]] = served.weight[[2, 1]]
    assert code_of(output.sum().backward) is ReturnCode.STALE


def test_a_module_that_autograd_cannot_record_still_goes_forward(serve, connect):
    served = Apply(lambda x: torch.from_numpy(numpy.sort(x.numpy())))
    x = leaf(5)
    output = connect(serve({"f": served})).module("f")(x)
    assert torch.equal(output, x.sort().values)
    assert code_of(output.sum().backward) is ReturnCode.HANDLER_ERROR


def test_a_change_of_mode_does_not_reach_a_recomputation(serve, connect):
    served = Recomputed(nn.Dropout(), nn.Dropout())
    x = ones()
    output = connect(serve({"f": served})).module("f")(x)
    served.eval()
    output.sum().backward()
    assert torch.equal(x.grad, output) and not served[0].training


def test_a_saved_tensor_that_changed_is_refused(serve, connect):
    scale = torch.ones(3)
    output = connect(serve({"f": Apply(lambda x: x * scale)})).module("f")(leaf(3))
    scale.add_(1)
    assert code_of(output.sum().backward) is ReturnCode.HANDLER_ERROR


def test_a_caller_cannot_use_the_forward_of_another(serve, raw):
    server = serve({"f": nn.Tanh()})
    owner, other, nonce, x = raw(server), raw(server), bytes(16), leaf(2, 3)
    assert owner.send(owner.frame(serialize([[x], {}]), nonce=nonce)).code == pb.SUCCESS
    for client, code in (other, pb.STALE), (owner, pb.SUCCESS):
        payload = serialize([[x], {}, [X]])
        frame = client.frame(payload, method=pb.METHOD_BACKWARD, forward_nonce=nonce)
        assert client.send(frame, method="Backward").code == code


def test_a_frozen_module_runs_once_and_without_a_graph(serve, connect):
    runs = []
    encoder = nn.Embedding(10, 4)
    encoder.register_forward_hook(lambda *_: runs.append(torch.is_grad_enabled()))
    connect(serve({"f": encoder})).module("f")(torch.tensor([1])).sum().backward()
    assert runs == [False]


def test_graphs_are_kept_only_while_a_backward_can_come(serve, connect):
    outputs = []

    def forward(x):
        outputs.append(weakref.ref(y := x.exp()))
        return y

    def kept():
        gc.collect()
        return sum(output() is not None for output in outputs)

    module = connect(serve({"f": Apply(forward)})).module("f")
    waiting, unused = module(ones()), module(ones())
    assert kept() == 2
    waiting.sum().backward()
    wait_until(lambda: kept() == 1)
    del unused
    gc.collect()
    with torch.no_grad():
        module(ones())
    wait_until(lambda: kept() == 0)


def test_forwards_beyond_the_limit_are_forgotten_oldest_first(serve, connect):
    handler = ModuleHandler(Apply(NOISES["python"]), max_kept_bytes=100_000)
    module = connect(serve({"f": handler})).module("f")
    outputs = [module(ones()) for _ in range(6)]
    codes = [code_of(output.sum().backward) for output in outputs]
    assert codes == [ReturnCode.STALE] * 3 + [ReturnCode.SUCCESS] * 3


def test_a_backward_with_no_forward(serve, connect, make_pool):
    served = layers()
    local = copy.deepcopy(served)
    servers = [
        serve({"f": ModuleHandler(served, sgd(served))}),
        serve({"f": Handler(echo, lambda x, dy: dy * 2)}),
    ]
    x, dy = leaf(4, 3), torch.randn(4, 3)
    buffers = copy.deepcopy(list(local.buffers()))
    local(x).backward(dy)
    module = connect(servers[0]).module("f")
    assert_close(module.backward(x.detach(), dy).output, [x.grad])
    assert_close(served[3].weight, local[3].weight - 0.1 * local[3].weight.grad)
    assert_close(list(served.buffers()), buffers)
    assert module.last_backward.ok and servers[0].stats().total.forwards == 0
    assert code_of(module.backward, x, dy[:1]) is ReturnCode.REQUEST_SHAPE
    endpoints = [server.endpoint for server in servers]
    results = make_pool().backward(endpoints, "f", x, [dy[:1], dy], on_failure="zeros")
    assert results.codes == [ReturnCode.REQUEST_SHAPE, ReturnCode.SUCCESS]
    assert_close(results.outputs, [[x * 0], [dy * 2]])


class Functorch(nn.Linear):
    def forward(self, x):
        return torch.func.grad(lambda x: super(Functorch, self).forward(x).sin().sum())(
            x
        )


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))),
        lambda: Functorch(3, 3),
        lambda: Recurrent(3, 3),
        lambda: nn.TransformerEncoderLayer(3, 1, 4, dropout=0),
        lambda: nn.Sequential(nn.Linear(3, 3), nn.LazyBatchNorm1d()),
    ],
    ids=["script", "functorch", "recurrent", "transformer", "lazy"],
)
def test_all_kinds_of_module_train_as_local_ones(make, serve, connect):
    served, local = ((torch.manual_seed(0), make())[1] for _ in range(2))
    remote = connect(serve({"f": ModuleHandler(served, sgd(served))})).module("f")
    optimizer = sgd(local)
    for _ in range(3):
        x, weight = leaf(4, 3), torch.randn(4, 3)
        optimizer.zero_grad()
        local(x).backward(weight)
        optimizer.step()
        assert_close(torch.autograd.grad(remote(x), x, weight)[0], x.grad)
    assert_close(served.state_dict(), local.state_dict())
