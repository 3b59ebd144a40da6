import signal
import threading
import weakref

import pytest
import torch

from rpcbackends import autograd
from tests.autograd.support import call, context_count, gradient_of, leaf
from tests.ranks import on_rank_zero


def chain(x, length=100_000):
    for _ in range(length):
        x = x + 1
    return x


def ladder(x):
    """Two rails, of which one takes shorter steps."""
    short = long = x
    for _ in range(30_000):
        short = short + 1 + 1
        long = torch.add(long, short, alpha=0)
    return long


@pytest.mark.parametrize("deep", [chain, ladder])
@on_rank_zero()
def test_a_callee_frees_a_deep_graph(cluster, deep):
    x = leaf(1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [call(1, deep, x)])
        assert gradient_of(context_id, x) == [1]
    cluster.wait_until(lambda: not call(1, context_count), "the release")


@on_rank_zero(world_size=1)
def test_a_deep_graph_that_outlives_its_context_is_freed_with_its_last_tensor():
    x = leaf(1)
    with autograd.context() as context_id:
        loss = chain(x)
        autograd.backward(context_id, [loss])
    watcher = weakref.ref(x)
    del x
    assert watcher() is not None
    del loss
    assert watcher() is None


@on_rank_zero(world_size=1)
def test_a_ctrl_c_while_a_deep_graph_is_freed_reaches_the_program():
    x = leaf(1)
    with autograd.context() as context_id:
        loss = chain(x, 1000)
        autograd.backward(context_id, [loss])
    watcher = weakref.ref(x, lambda _: signal.raise_signal(signal.SIGINT))
    del x
    with pytest.raises(KeyboardInterrupt):
        del loss
        threading.Event().wait(20)
    assert watcher() is None
