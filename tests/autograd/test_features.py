"""Features of torch across a call. Other files test checkpoints and sharding."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from rpcbackends import autograd, rpc
from rpcbackends.errors import SerializationError
from rpcbackends.nn import RemoteModule, named_remote_parameters
from rpctest import current_cluster
from tests.autograd.support import call, gradient_of, leaf
from tests.ranks import on_rank_zero


def assert_trains_alike(run, prepare=lambda model: model):
    local = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    local.append(nn.Linear(4, 4))
    spread, x = copy.deepcopy(local), torch.rand(2, 4)
    spread[1] = RemoteModule("worker1", spread[1])
    expected = run(local, x)
    expected.float().sum().backward()
    named = named_remote_parameters(spread)
    with autograd.context() as context_id:
        output = run(prepare(spread), x)
        autograd.backward(context_id, [output.float().sum()])
        found = [torch.tensor(gradient_of(context_id, rref)) for _, rref in named]
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(found, [p.grad for p in local.parameters()])


@on_rank_zero()
def test_autocast_around_a_module():
    assert_trains_alike(
        torch.autocast("cpu", torch.bfloat16)(lambda model, x: model(x))
    )


class Pausing(nn.Linear):
    def forward(self, x, pause):
        y = super().forward(x)
        if pause:
            current_cluster().post("paused")
            current_cluster().wait("go on")
        return y


@on_rank_zero()
def test_a_forward_does_not_get_the_stale_casts_of_another(cluster):
    module, x = RemoteModule("worker1", Pausing, (1, 1, False)), torch.ones(1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        paused = module.forward_async(x, True)
        cluster.wait("paused")
        module.load_state_dict({"weight": 5 * x})
        assert module(x, False) == 5
    cluster.post("go on")
    paused.wait()


@on_rank_zero(timeout=180)
def test_compile_of_a_parent():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def compiled(model):
        return torch.compile(
            lambda x: model[2](model[1](model[0](x).sin()).cos()), backend=backend
        )

    def run(model, x):
        if isinstance(model, nn.Module):
            return model[2](model[1](model[0](x).sin()).cos())
        return model(x)

    assert_trains_alike(run, compiled)
    assert len(graphs) == 2
    assert_trains_alike(
        lambda model, x: model(x), lambda m: torch.compile(m, backend="aot_eager")
    )


class TellsIfCompiled(nn.Module):
    def forward(self, x):
        return x * (3 if torch.compiler.is_compiling() else 2)


@on_rank_zero(timeout=180)
def test_compile_on_the_worker():
    module, x = RemoteModule("worker1", TellsIfCompiled), leaf(1)
    module.compile(backend="aot_eager")
    with autograd.context() as context_id:
        autograd.backward(context_id, [module(x)])
        assert gradient_of(context_id, x) == [3]


@on_rank_zero(timeout=180)
def test_compile_around_a_plain_call():
    @torch.compile(backend="aot_eager")
    def function(x):
        y = rpc.rpc_sync(1, torch.mul, (x + 1, 2))
        y = rpc.rpc_async(1, torch.mul, (y + 1, 2)).wait()
        y = rpc.remote(1, torch.mul, (y, 1)).to_here()
        return rpc.remote(1, torch.mul, (y, 1)).remote().add(1).rpc_sync().mul(2) + 1

    for value in 1, 2:
        x = leaf(value)
        with autograd.context() as context_id:
            y = function(x)
            autograd.backward(context_id, [y])
            assert (y.item(), gradient_of(context_id, x)) == (8 * value + 15, [8])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@on_rank_zero(timeout=180)
def test_tracing_is_refused():
    model = nn.Sequential(RemoteModule("worker1", nn.ReLU))
    with pytest.raises(RuntimeError, match="cannot be traced or exported"):
        torch.jit.trace(model, torch.ones(1))
    with pytest.raises(RuntimeError, match="cannot be traced or exported"):
        torch.export.export(model, (torch.ones(1),), strict=False)


def remote_sine(x):
    return call(1, torch.sin, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@on_rank_zero()
def test_transforms_around_a_call_are_refused():
    x = torch.ones(2)
    for attempt in (
        lambda: torch.func.vmap(remote_sine)(x),
        lambda: torch.func.grad(lambda x: remote_sine(x).sum())(x),
        lambda: torch.func.jvp(remote_sine, (x,), (x,)),
        lambda: torch.func.functionalize(remote_sine)(x),
        lambda: torch.func.vmap(RemoteModule("worker1", nn.ReLU))(x),
    ):
        with pytest.raises(SerializationError, match="inside a torch.func transform"):
            attempt()


def slope_of_cube(x):
    return torch.func.vmap(torch.func.grad(lambda x: x**3))(x)


@on_rank_zero()
def test_transforms_inside_a_call():
    x = leaf(1, 2)
    with autograd.context() as context_id:
        autograd.backward(context_id, [call(1, slope_of_cube, x).sum()])
        assert gradient_of(context_id, x) == [6, 12]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@on_rank_zero()
def test_forward_mode_is_refused():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        with pytest.raises(SerializationError, match="dual tensor of forward-mode AD"):
            remote_sine(dual)
        assert remote_sine(torch.zeros(1)) == 0


@on_rank_zero()
def test_plain_backward_through_a_call_is_refused():
    x = leaf(1)
    with autograd.context():
        with pytest.raises(RuntimeError, match="Only the distributed"):
            remote_sine(x).backward()
        with pytest.raises(RuntimeError, match="not have been used in the graph"):
            torch.autograd.grad(remote_sine(x), x, create_graph=True)
