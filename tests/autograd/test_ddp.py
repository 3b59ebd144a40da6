"""DistributedDataParallel averages the gradients of a context, as it would `.grad`."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rpcbackends import autograd, rpc
from rpctest import dist_init
from tests.autograd.support import call

two_replicas = dist_init(world_size=2, setup_process_group=True)
replica = None


class Model(torch.nn.Module):
    """Its first layer is used on both sides of `middle`."""

    def __init__(self, middle=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(4, 3)
        self.tied = torch.nn.Linear(3, 3)
        self.middle = middle

    def forward(self, x):
        return self.tied(self.middle(self.tied(x + self.table(torch.tensor([1, 3])))))


def batch(rank):
    return torch.linspace(-1, rank + 1, 6).reshape(2, 3)


def mean_gradients():
    model = Model()
    (sum(model(batch(rank)).square().sum() for rank in (0, 1)) / 2).backward()
    return [parameter.grad for parameter in model.parameters()]


def context_gradients(context_id, module):
    gradients = autograd.get_gradients(context_id)
    return [gradients[parameter] for parameter in module.parameters()]


@pytest.mark.parametrize("option", ["", "static_graph", "gradient_as_bucket_view"])
@two_replicas
def test_a_call_inside_the_module(cluster, option):
    model = Model(lambda x: call(1 - cluster.rank, torch.tanh, x))
    module = DistributedDataParallel(model, **({option: True} if option else {}))
    for _ in range(3):
        with autograd.context() as context_id:
            autograd.backward(context_id, [module(batch(cluster.rank)).square().sum()])
            found = context_gradients(context_id, module)
        torch.testing.assert_close(found, mean_gradients())
        assert all(parameter.grad is None for parameter in module.parameters())
    cluster.barrier()


@two_replicas
def test_the_module_on_a_callee_with_an_unused_parameter(cluster):
    global replica
    model = Model()
    used = list(model.parameters())
    model.spare = torch.nn.Linear(1, 1)
    replica = DistributedDataParallel(model, find_unused_parameters=True)
    cluster.barrier()
    with autograd.context() as context_id:
        output = call(1 - cluster.rank, run_replica, batch(cluster.rank))
        autograd.backward(context_id, [output.square().sum()])
        cluster.post(f"context{cluster.rank}", context_id)
        gradients = autograd.get_gradients(cluster.wait(f"context{1 - cluster.rank}"))
        cluster.barrier()
    assert gradients.keys() == set(used)
    torch.testing.assert_close([gradients[p] for p in used], mean_gradients())


def run_replica(x):
    return replica(x)


@pytest.mark.parametrize("in_bucket", [False, True])
@two_replicas
def test_an_earlier_dot_grad_and_no_sync_survive(cluster, in_bucket):
    module = DistributedDataParallel(Model(), gradient_as_bucket_view=in_bucket)
    x = batch(cluster.rank)
    for _ in range(2):  # the buckets are rebuilt once
        module(x).sum().backward()
    earlier = [parameter.grad.clone() for parameter in module.parameters()]
    with autograd.context() as context_id:
        with module.no_sync():
            autograd.backward(context_id, [module(x).square().sum() / 4])
        autograd.backward(context_id, [module(x).square().sum() * 3 / 4])
        found = context_gradients(context_id, module)
    torch.testing.assert_close(found, mean_gradients())
    torch.testing.assert_close([p.grad for p in module.parameters()], earlier)


@two_replicas
def test_sparse_gradients_and_a_forward_before_the_context(cluster):
    module = DistributedDataParallel(torch.nn.Embedding(3, 1, sparse=True))
    output = module(torch.tensor([cluster.rank]))
    with autograd.context() as context_id:
        loss = rpc.rpc_sync(1 - cluster.rank, torch.sum, args=(output,))
        autograd.backward(context_id, [loss])
        (gradient,) = context_gradients(context_id, module)
    assert gradient.is_sparse and gradient.to_dense().tolist() == [[0.5], [0.5], [0]]
    cluster.barrier()


@two_replicas
def test_a_destroyed_group_is_freed_after_the_reducer(cluster):
    group = dist.new_group()
    module = DistributedDataParallel(Model(), process_group=group)
    with autograd.context() as context_id:
        autograd.backward(context_id, [module(batch(cluster.rank)).sum()])
    cluster.barrier()
    holders, left = [weakref.ref(module.reducer), weakref.ref(module.logger)], []
    weakref.finalize(group, lambda: left.extend(holder() for holder in holders))
    dist.destroy_process_group(group)
    del group, module
    gc.collect()
    assert left == [None, None]
