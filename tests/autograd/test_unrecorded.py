import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rpcbackends import autograd, rpc
from rpcbackends.nn import RemoteModule
from tests.autograd.support import call, leaf
from tests.ranks import on_rank_zero


@contextlib.contextmanager
def listening():
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        yield heard


@on_rank_zero()
def test_a_backward_that_ends_at_an_unrecorded_call_warns_once_for_each_place():
    module, x = RemoteModule("worker1", torch.nn.Linear, (1, 1)), torch.ones(1)
    with listening() as heard, ThreadPoolExecutor() as pool:
        for _ in range(3):
            module(x).backward()
            rpc.rpc_async(1, torch.sin, (leaf(1),)).wait().backward()
            rpc.remote(1, torch.sin, (leaf(1),)).to_here().backward()
            with autograd.context() as context_id:
                autograd.backward(context_id, [pool.submit(module, x).result().sum()])
    assert [warning.filename for warning in heard] == [__file__] * 4
    assert len({warning.lineno for warning in heard}) == 4
    assert "sin on worker1, and that call was not recorded" in str(heard[1].message)


@on_rank_zero()
def test_as_an_error_it_is_raised_every_time():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            with pytest.raises(UserWarning, match="was not recorded"):
                call(1, torch.sin, leaf(1)).backward()


def gradient_of_square(x):
    with listening() as heard:
        x.square().backward()
    return x.grad.item(), heard


@on_rank_zero()
def test_a_fetched_parameter_an_argument_and_a_deliberate_cut_do_not_warn():
    weight = rpc.remote(1, leaf, (3,))
    assert gradient_of_square(weight.to_here()) == (6, [])
    assert call(1, gradient_of_square, leaf(1) * 2) == (4, [])
    cut = call(1, torch.mul, leaf(1), 4).detach().requires_grad_()
    assert gradient_of_square(cut) == (8, [])
