import pytest
import torch

from rpcbackends import autograd, rpc
from rpcbackends.nn import RemoteModule
from rpcbackends.optim import DistributedOptimizer
from tests.autograd.support import call, gradient_of
from tests.ranks import on_rank_zero


def linear_pair(make_second):
    return torch.nn.Sequential(
        torch.nn.Linear(2, 3), make_second(torch.nn.Linear, (3, 1))
    )


@on_rank_zero()
def test_it_trains_and_saves_as_part_of_a_parent():
    local = linear_pair(lambda kind, args: kind(*args))
    spread = linear_pair(lambda kind, args: RemoteModule("worker1/cpu", kind, args))
    spread.load_state_dict(local.state_dict())
    x = torch.tensor([[1.0, -2.0]])
    local(x).square().sum().backward()
    torch.optim.SGD(local.parameters(), lr=0.1).step()
    rrefs = [*map(rpc.RRef, spread.parameters()), *spread[1].remote_parameters()]
    with autograd.context() as context_id:
        autograd.backward(context_id, [spread(x).square().sum()])
        DistributedOptimizer(torch.optim.SGD, rrefs, lr=0.1).step(context_id)
    torch.testing.assert_close(spread.state_dict(), local.state_dict())
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"1.bias".*Unexpected.*"1.x"'):
        spread.load_state_dict({"1.x": x})


@on_rank_zero(world_size=3)
def test_every_handle_reaches_the_one_module():
    module = RemoteModule("rank:1", torch.nn.Dropout, kwargs={"p": 1.0})
    twin = RemoteModule.init_from_module_rref("worker1", module.get_module_rref())
    x = torch.ones(1)
    assert twin(x) == 0
    assert module.eval() is module and not module.training
    assert twin.forward_async(input=x).wait() == 1
    assert call(2, lambda sent: sent(x), module) == 1
    assert "on=1, device='cpu'" in repr(module)


@on_rank_zero()
def test_one_built_in_a_context_owns_the_parameters_it_was_given():
    with autograd.context():
        module = RemoteModule("worker1", torch.nn.Sequential, (torch.nn.Linear(1, 1),))
    with autograd.context() as context_id:
        autograd.backward(context_id, [module(torch.full((1,), 3.0))])
        found = [gradient_of(context_id, p) for p in module.remote_parameters()]
    assert found == [[[3]], [1]]


@on_rank_zero()
def test_freezing_reaches_the_parameters():
    module = RemoteModule("worker1", torch.nn.Linear, (1, 1)).requires_grad_(False)
    assert not module(torch.ones(1)).requires_grad


@on_rank_zero()
def test_misuse_is_named():
    for text in ("", "/cpu", "worker1/cpu/0", "rank:x/cpu"):
        with pytest.raises(ValueError, match="Could not parse remote_device"):
            RemoteModule(text, torch.nn.ReLU)
    with pytest.raises(ValueError, match="needs an nn.Module"):
        RemoteModule("worker1", dict)()
    module = RemoteModule("worker1", torch.nn.ReLU)
    for method in (module.parameters, module.double, module.zero_grad):
        with pytest.raises(ValueError, match="remote_parameters"):
            method()
    with pytest.raises(ValueError, match="is on worker1, not on worker0"):
        RemoteModule.init_from_module_rref("worker0", module.get_module_rref())
