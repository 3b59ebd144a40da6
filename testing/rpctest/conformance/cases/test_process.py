"""RPC leaves the process as it found it, and never changes what local code computes."""

import _signal
import os
import signal
import sys
import threading

import torch
import torch.nn.functional as F
import torch.utils.checkpoint as checkpoints
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import CheckpointFunction

from rpctest import current_cluster, dist_init
from rpctest.conformance.cases.support import call, echo

starts_itself = dist_init(world_size=1, setup_rpc=False)


def process_state():
    owners = (
        *(_signal, signal, checkpoints, CheckpointFunction, DistributedDataParallel),
        *(torch.Tensor, torch.autograd, torch.nn.Module, torch.utils.data.DataLoader),
    )
    functions = {
        (owner.__name__, name): value
        for owner in owners
        for name, value in vars(owner).items()
        if callable(value) or isinstance(value, staticmethod | classmethod)
    }
    handlers = {number: _signal.getsignal(number) for number in signal.valid_signals()}
    return functions | handlers | dict(os.environ, interval=sys.getswitchinterval())


def start(attempt=0):
    cluster = current_cluster()
    cluster.init_rpc(init_method=f"{cluster.init_method}-{attempt}")
    assert call("worker0", echo, 1) == 1


def on_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@starts_itself
def test_shutdown_restores_functions_handlers_and_settings(cluster):
    before = process_state()
    for attempt in range(2):
        start(attempt)
        cluster.rpc.shutdown()
        assert process_state() == before


@starts_itself
def test_shutdown_on_another_thread_restores_the_process(cluster):
    before = process_state()
    start()
    on_another_thread(cluster.rpc.shutdown)
    cluster.wait_until(lambda: process_state() == before, "the process to be restored")


@starts_itself
def test_shutdown_keeps_what_the_program_changed_meanwhile(cluster, monkeypatch):
    def forward(*args, **kwargs):
        return inner(*args, **kwargs)

    start()
    inner = DistributedDataParallel.forward
    monkeypatch.setattr(DistributedDataParallel, "forward", forward)
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    cluster.rpc.shutdown()
    assert DistributedDataParallel.forward is forward
    assert _signal.getsignal(signal.SIGUSR1) is signal.default_int_handler


class OwnForward(CheckpointFunction):
    @staticmethod
    def forward(ctx, function, keeps_random_state, *args):
        return 2 * CheckpointFunction.forward(ctx, function, keeps_random_state, *args)


class OwnBackward(CheckpointFunction):
    @staticmethod
    def backward(ctx, gradient):
        with torch.random.fork_rng([]):
            torch.set_rng_state(ctx.fwd_cpu_state)
            return None, None, 3 * ctx.run_function(gradient)


def train_through_checkpoints():
    found = []
    for kind in CheckpointFunction, OwnForward, OwnBackward:
        torch.manual_seed(0)
        x = torch.ones(16, requires_grad=True)
        y = kind.apply(F.dropout, True, x)
        y.sum().backward()
        found.append((y.tolist(), x.grad.tolist(), torch.rand(()).item()))
    return found


@starts_itself
def test_checkpoints_and_their_subclasses_compute_as_without_rpc(cluster):
    expected = train_through_checkpoints()
    start()
    assert train_through_checkpoints() == expected
    assert call("worker0", train_through_checkpoints) == expected
    cluster.rpc.shutdown()
    assert train_through_checkpoints() == expected
