"""The driver runs ahead of its workers, and they of each other. So errors are late."""

import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from rpcbackends import errors, rpc
from rpcbackends.nn import place
from tests.launching import run_python
from tests.placing.support import IS_EXHAUSTIVE, assert_same, put

is_open, is_reached = threading.Event(), threading.Event()


@torch.library.custom_op("tests::gate", mutates_args=())
def gate(x: torch.Tensor) -> torch.Tensor:
    is_reached.set()
    assert is_open.wait(60)
    return x.clone()


gate.register_fake(torch.empty_like)


def set_gate(opened):
    is_open.set() if opened else is_open.clear()
    is_reached.clear()


def wait_until_reached():
    return is_reached.wait(60)


@pytest.fixture
def gates(workers):
    """Open, with their plans made. Returns a tensor on each worker."""
    tensors = [put(torch.ones(2), worker) for worker in workers]
    for worker, tensor in zip(workers, tensors, strict=True):
        rpc.rpc_sync(worker, set_gate, (True,))
        gate(tensor).tolist()
    return tensors


def test_a_worker_goes_on_while_it_waits_for_another(gates):
    first, second = gates
    (first + second).tolist(), (second + first).tolist()
    rpc.rpc_sync("worker0", set_gate, (True,))
    rpc.rpc_sync("worker1", set_gate, (False,))
    late = first + gate(second)
    early = second + gate(first)  # which sends worker0 its instructions
    assert rpc.rpc_sync("worker0", wait_until_reached)
    rpc.rpc_sync("worker1", set_gate, (True,))
    assert late.tolist() == early.tolist() == [2, 2]


def run_random_program(seed, tensors):
    rng = random.Random(seed)
    for _ in range(150):
        a, b, index = *rng.sample(tensors, 2), rng.randrange(len(tensors))
        match rng.randrange(6):
            case 0:
                tensors[index] = a + b
            case 1:
                a.add_(b.clone()).remainder_(7)
            case 2:
                tensors[index] = a.t()
            case 3:
                a[0].copy_(b[1].clone())
            case 4:
                a.mul_(3).remainder_(11)
            case 5 if rng.random() < 0.1:
                a.set_(a.t().clone())
            case 5 if rng.random() < 0.1:
                a.t_()
    return tensors


def test_results_are_those_of_the_drivers_order(workers):
    for seed in range(500 if IS_EXHAUSTIVE else 15):
        local = [torch.arange(4).view(2, 2) + i for i in range(6)]
        placed = [put(tensor, workers[i % 2]) for i, tensor in enumerate(local)]
        assert_same(run_random_program(seed, placed), run_random_program(seed, local))


def test_a_late_error_names_its_line_and_comes_before_the_step(workers):
    model = place(nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 1)), {"*": workers})
    optimizer = torch.optim.Adam(model.parameters())

    def step(token):
        optimizer.zero_grad()
        model(torch.tensor([token])).sum().backward()
        optimizer.step()

    step(0)
    before = {name: value.cpu() for name, value in model.state_dict().items()}
    line = step.__code__.co_firstlineno + 2
    message = f"(?s)embedding.* worker0/cpu: index out of.*{__file__}, line {line},"
    with pytest.raises(IndexError, match=message):
        step(3)
    assert_same(model.state_dict(), before)
    step(1)
    assert [state["step"] for state in optimizer.state.values()] == [2, 2, 2]
    with pytest.raises(IndexError, match=f"line {sys._getframe().f_lineno + 1},"):
        model(torch.tensor([3])).tolist()


def test_a_skipped_write_is_reported_to_the_thread_that_made_it(workers):
    x, other = put(torch.zeros(2), "worker0"), put(torch.zeros(2), "worker1")
    x.add_(x[torch.tensor([0, 1])]), other + x
    x.add_(failed := x[torch.tensor([0, 5])])
    with ThreadPoolExecutor() as threads:
        assert threads.submit(x.tolist).result() == [0, 0]
    with pytest.raises(IndexError, match="half made"):
        (other + x).tolist()
    assert x.tolist() == [0, 0]
    with pytest.raises(IndexError, match="out of bounds"):
        failed.tolist()


def test_ctrl_c_ends_a_wait_and_loses_nothing(gates):
    def interrupt():
        rpc.rpc_sync("worker0", wait_until_reached)
        os.kill(os.getpid(), signal.SIGUSR1)

    rpc.rpc_sync("worker0", set_gate, (False,))
    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    result = gate(gates[0])
    with ThreadPoolExecutor() as threads, pytest.raises(KeyboardInterrupt):
        threads.submit(interrupt)
        result.tolist()
    signal.signal(signal.SIGUSR1, earlier)
    rpc.rpc_sync("worker0", set_gate, (True,))
    assert (result + gates[1]).tolist() == [2, 2]


def lose_a_worker():
    with rpc.spawn(2, restarts=1) as pool:
        lost, kept = (put(torch.ones(2), worker) for worker in pool.workers)
        (kept + lost.sin()).tolist()
        os.kill(pool.pids["worker0"], signal.SIGKILL)

        # In the last, the survivor fails too, while the driver waits for the lost one.
        def there_and_back():
            kept + lost.cos()
            return lost.sin()

        for result in lambda: kept + lost.sin(), lost.sin, there_and_back:
            with pytest.raises(errors.WorkerLostError, match="worker0"):
                result().tolist()
        pool.wait()
        assert (kept + put(torch.ones(2), "worker0")).tolist() == [2, 2]
    with pytest.raises(errors.ShutdownError, match="placed on worker1/cpu"):
        kept.tolist()


def test_a_lost_worker_fails_only_what_needs_it():
    run_python("-c", f"import {__name__} as t; t.{lose_a_worker.__name__}()")
