from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rpcbackends import autograd, rpc
from rpcbackends.nn import RemoteModule
from tests.autograd.support import call, leaf
from tests.ranks import on_rank_zero


@on_rank_zero()
def test_a_backward_that_ends_at_an_unrecorded_call_raises():
    module, x = RemoteModule("worker1", torch.nn.Linear, (1, 1)), torch.ones(1)
    for result in (
        module(x),
        rpc.rpc_async(1, torch.sin, (leaf(1),)).wait(),
        rpc.remote(1, torch.sin, (leaf(1),)).to_here(),
    ):
        with pytest.raises(RuntimeError, match="worker1, and that call was not rec"):
            result.backward()
    with autograd.context() as context_id, ThreadPoolExecutor() as pool:
        loss = pool.submit(module, x).result().sum()
        with pytest.raises(RuntimeError, match="was not recorded"):
            autograd.backward(context_id, [loss])


def gradient_of_square(x):
    x.square().backward()
    return x.grad.item()


@on_rank_zero()
def test_a_fetched_parameter_an_argument_and_a_deliberate_cut_are_leaves():
    weight = rpc.remote(1, leaf, (3,))
    assert gradient_of_square(weight.to_here()) == 6
    assert call(1, gradient_of_square, leaf(1) * 2) == 4
    cut = call(1, torch.mul, leaf(1), 4).detach().requires_grad_()
    assert gradient_of_square(cut) == 8
