"""Calls, RRefs and backward passes with CUDA tensors. The workers share one GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from rpcbackends import autograd, rpc
from rpcbackends.nn import RemoteModule
from rpcbackends.optim import DistributedOptimizer
from rpctest import dist_init
from tests.cuda.support import CPU, GPU, keep_stream_busy, needs_gpu

pytestmark = needs_gpu
pair = dist_init(world_size=2)


def device_and_value(tensor):
    return tensor.device, tensor


def tensors_of_every_kind():
    base = torch.randn(64, 48, device=GPU)
    dtypes = [torch.bfloat16, torch.float64, torch.int8, torch.bool, torch.complex64]
    return [
        *(base.to(dtype) for dtype in dtypes),
        *(base.t(), base[::2, 1::3], base[0].expand(5, 48), base[0, 0], base[:0]),
        (base * 1j).conj(),
        *(base.to_sparse(), base.to_sparse_csr()),
        torch.randn(2, 3, 4, 5, device=GPU).to(memory_format=torch.channels_last),
        torch.randn(8 << 20, device=GPU),
    ]


@pair
def test_tensors_keep_their_device_values_and_arrangement(cluster, exec_mode):
    for sent in tensors_of_every_kind():
        device, back = exec_mode.call(1 - cluster.rank, device_and_value, sent)
        assert device == GPU
        assert_close(back, sent, rtol=0, atol=0)
        if sent.layout is torch.strided:
            assert back.is_contiguous() == sent.is_contiguous()


@pytest.mark.parametrize("ours, theirs", [(CPU, GPU), (GPU, CPU)], ids=str)
@dist_init(world_size=2, setup_rpc=False)
def test_a_device_map_moves_tensors_and_their_gradients(ours, theirs, cluster):
    maps = {"worker1": {ours: theirs}} if cluster.rank == 0 else {}
    cluster.init_rpc(device_maps=maps)
    if cluster.rank == 0:
        x = torch.randn(3, device=ours, requires_grad=True)
        assert rpc.rpc_sync(1, device_and_value, (x,))[0] == theirs
        with autograd.context() as context:
            y = rpc.remote(1, torch.sin, (x,)).to_here()
            assert_close(y, x.sin())
            autograd.backward(context, [y.sum()])
            assert_close(autograd.get_gradients(context)[x], x.cos())
    rpc.shutdown()


def there_and_back(x, caller):
    return x.tanh() * rpc.rpc_sync(caller, torch.sin, (x.cpu(),)).to(x.device)


@pair
def test_gradients_cross_workers_and_devices_as_local_ones_do(cluster):
    x = torch.randn(5, 5, device=GPU, requires_grad=True)

    def loss(hop):
        shared = x @ x
        return (hop(hop(shared) + shared).cpu() * shared.cpu()).sum()

    [expected] = torch.autograd.grad(loss(lambda v: v.tanh() * v.sin()), x)
    peer, me = 1 - cluster.rank, cluster.rank
    with autograd.context() as context:
        root = loss(lambda v: rpc.rpc_sync(peer, there_and_back, (v, me)))
        autograd.backward(context, [root])
        assert_close(autograd.get_gradients(context)[x], expected, rtol=1e-4, atol=1e-4)


def seeded_layer(seed):
    torch.manual_seed(seed)
    return nn.Linear(8, 8)


@pair
def test_a_remote_module_on_a_gpu_trains_like_a_local_one(cluster):
    if cluster.rank:
        return
    first = seeded_layer(0).to(GPU)
    alone = nn.Sequential(copy.deepcopy(first), seeded_layer(1).to(GPU))
    second = RemoteModule("worker1/cuda:0", seeded_layer, args=(1,))
    parameters = [*map(rpc.RRef, first.parameters()), *second.remote_parameters()]
    optimizer = DistributedOptimizer(torch.optim.Adam, parameters, lr=0.01)
    local = torch.optim.Adam(alone.parameters(), lr=0.01)
    for x in torch.randn(4, 16, 8, device=GPU):
        with autograd.context() as context:
            autograd.backward(context, [second(first(x)).square().sum()])
            optimizer.clip_grad_norm_(context, 1.0)
            optimizer.step(context)
        local.zero_grad()
        alone(x).square().sum().backward()
        nn.utils.clip_grad_norm_(alone.parameters(), 1.0)
        local.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert_close([rref.to_here() for rref in parameters], list(alone.parameters()))


@dist_init(world_size=2, setup_process_group=True)
def test_data_parallel_replicas_average_their_gradients(cluster):
    batches = [torch.full((2, 8), rank + 1.0, device=GPU) for rank in (0, 1)]
    alone = seeded_layer(0).to(GPU)
    (sum(alone(batch).sin().sum() for batch in batches) / 2).backward()
    replica = DistributedDataParallel(seeded_layer(0).to(GPU))
    with autograd.context() as context:
        y = rpc.rpc_sync(1 - cluster.rank, torch.sin, (replica(batches[cluster.rank]),))
        autograd.backward(context, [y.sum()])
        found = autograd.get_gradients(context)
    assert_close(found[replica.module.weight], alone.weight.grad)


def ones_that_are_late():
    value = torch.zeros(4, device=GPU).add_(0)
    torch.cuda.synchronize()
    keep_stream_busy()
    return value.add_(1)


def fetch(rref):
    return rref.to_here().tolist()


@pair
def test_an_argument_waits_for_the_stream_that_sends_it(cluster):
    with torch.cuda.stream(torch.cuda.Stream()):
        total = rpc.rpc_sync(1 - cluster.rank, torch.sum, (ones_that_are_late(),))
        assert total.item() == 4


@pair
def test_an_rref_waits_for_the_stream_that_made_it(cluster):
    if cluster.rank:
        return
    assert rpc.rpc_sync(1, fetch, (rpc.RRef(torch.ones(1, device=GPU)),)) == [1]
    with torch.cuda.stream(torch.cuda.Stream()):
        assert rpc.rpc_sync(1, fetch, (rpc.RRef(ones_that_are_late()),)) == [1] * 4


class LateSgd(torch.optim.SGD):
    def step(self):
        keep_stream_busy()
        super().step()


@pytest.mark.parametrize("late", ["gradient", "step"])
@pair
def test_a_step_is_ordered_with_the_stream_that_trains(late, cluster):
    if cluster.rank:
        return
    weight = torch.zeros(4, device=GPU, requires_grad=True)
    kind = LateSgd if late == "step" else torch.optim.SGD
    optimizer = DistributedOptimizer(kind, [rpc.RRef(weight)], lr=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(1, 4):
            with autograd.context() as context:
                scaled = weight * step
                if late == "gradient":
                    scaled.register_hook(lambda _: keep_stream_busy())
                loss = rpc.rpc_sync(1, torch.sum, (scaled,))
                autograd.backward(context, [loss])
                optimizer.step(context)
            assert weight.tolist() == [-sum(range(step + 1))] * 4


@rpc.functions.async_execution
def answer_late():
    future = torch.futures.Future(devices=[GPU])
    with torch.cuda.stream(torch.cuda.Stream()):
        future.set_result(ones_that_are_late())
    return future


@pair
def test_a_future_that_knows_its_devices_is_waited_for(cluster):
    assert rpc.rpc_sync(1 - cluster.rank, answer_late).tolist() == [1] * 4
