"""`DistributedOptimizer` steps parameters where they live, as a local one would."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rpctest import current_cluster, dist_init
from rpctest.conformance.cases.support import (
    assert_close,
    call,
    on_rank_zero,
    wait_for_counter,
)


def make_parameter(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(2, 2, dtype=torch.float64, generator=generator).requires_grad_()


def place(*owners):
    rpc = current_cluster().rpc
    return [
        rpc.remote(owner, make_parameter, args=(seed,))
        for seed, owner in enumerate(owners)
    ]


def loss_of(weights):
    hidden = torch.eye(2, dtype=torch.float64)
    for weight in weights:
        hidden = (hidden @ weight).tanh()
    return hidden.sum()


def step(optimizer, make_loss):
    autograd = current_cluster().autograd
    with autograd.context() as context_id:
        autograd.backward(context_id, [make_loss()])
        optimizer.step(context_id)


def assert_trains_as_locally(owners, optimizer_class, *args, **kwargs):
    rrefs = place(*owners)
    weights = [make_parameter(seed) for seed in range(len(owners))]
    local = optimizer_class(weights, *args, **kwargs)
    distributed = current_cluster().optim.DistributedOptimizer(
        optimizer_class, rrefs, *args, **kwargs
    )
    for _ in range(3):
        local.zero_grad()
        loss_of(weights).backward()
        local.step()
        step(distributed, lambda: loss_of(rref.to_here() for rref in rrefs))
    for rref, weight in zip(rrefs, weights, strict=True):
        assert_close(rref.to_here(), weight)


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params, size):
        super().__init__(params, {"size": size})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["size"] * parameter.grad.sign()


class FailsInConstructor(torch.optim.Optimizer):
    def __init__(self, params):
        raise ValueError("cannot be built")


class FailsInStep(SignDescent):
    def step(self, closure=None):
        raise ValueError("cannot step")


@dist_init(world_size=3)
@on_rank_zero
def test_parameters_on_several_workers(cluster):
    assert_trains_as_locally([1, 2, 1], torch.optim.SGD, lr=0.1)


@dist_init(world_size=2)
@on_rank_zero
def test_local_and_remote_parameters(cluster):
    assert_trains_as_locally([0, 1], torch.optim.SGD, 0.1, momentum=0.9)


@dist_init(world_size=2)
@on_rank_zero
def test_state_carries_over_between_steps(cluster):
    assert_trains_as_locally([1, 1], torch.optim.Adam, lr=0.1, betas=(0.5, 0.6))


@dist_init(world_size=2)
@on_rank_zero
def test_any_class_of_torch_optim(cluster):
    for name in ("AdamW", "Adagrad", "ASGD", "NAdam", "RAdam", "RMSprop"):
        assert_trains_as_locally([1], getattr(torch.optim, name), lr=0.05)


@dist_init(world_size=2)
@on_rank_zero
def test_application_optimizer_class(cluster):
    assert_trains_as_locally([1], SignDescent, size=0.01)


@dist_init(world_size=3)
@on_rank_zero
def test_parameter_without_a_gradient_is_left_alone(cluster):
    used, beside_it, elsewhere = rrefs = place(1, 1, 2)
    optimizer = cluster.optim.DistributedOptimizer(
        torch.optim.SGD, rrefs, lr=1, weight_decay=0.5
    )
    step(optimizer, lambda: used.to_here().sum())
    assert_close(used.to_here(), make_parameter(0) / 2 - 1)
    assert_close(beside_it.to_here(), make_parameter(1))
    assert_close(elsewhere.to_here(), make_parameter(2))


@dist_init(world_size=2)
@on_rank_zero
def test_step_does_not_reuse_an_earlier_gradient(cluster):
    first, second = rrefs = place(1, 1)
    optimizer = cluster.optim.DistributedOptimizer(torch.optim.ASGD, rrefs, lambd=0)
    step(optimizer, lambda: first.to_here().sum())
    after_its_step = first.to_here()
    step(optimizer, lambda: second.to_here().sum())
    assert_close(first.to_here(), after_its_step)


def look_up(table, rows):
    return torch.nn.functional.embedding(rows, table.local_value(), sparse=True)


@dist_init(world_size=2)
@on_rank_zero
def test_sparse_gradient_moves_only_its_rows(cluster):
    (table,) = place(1)
    optimizer = cluster.optim.DistributedOptimizer(torch.optim.SparseAdam, [table], 0.5)
    step(optimizer, lambda: call("worker1", look_up, table, torch.tensor([1])).sum())
    moved = make_parameter(0) - table.to_here()
    assert moved.flatten().tolist() == pytest.approx([0, 0, 0.5, 0.5], abs=1e-4)


@dist_init(world_size=2)
@on_rank_zero
def test_concurrent_optimizers_lose_no_update(cluster):
    (weight,) = place(1)

    def train(scale):
        optimizer = cluster.optim.DistributedOptimizer(torch.optim.ASGD, [weight], 1, 0)
        for _ in range(4):
            step(optimizer, lambda: scale * weight.to_here().sum())

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(train, [1, 10, 100, 1000]))
    assert_close(weight.to_here(), make_parameter(0) - 4444)


@dist_init(world_size=2)
@on_rank_zero
def test_failure_in_the_constructor(cluster):
    with pytest.raises((ValueError, RuntimeError), match="cannot be built"):
        cluster.optim.DistributedOptimizer(FailsInConstructor, place(1))


@dist_init(world_size=2)
@on_rank_zero
def test_failure_in_step(cluster):
    (weight,) = place(1)
    broken = cluster.optim.DistributedOptimizer(FailsInStep, [weight], size=1)
    with pytest.raises((ValueError, RuntimeError), match="cannot step"):
        step(broken, lambda: weight.to_here().sum())
    sound = cluster.optim.DistributedOptimizer(SignDescent, [weight], size=1)
    step(sound, lambda: weight.to_here().sum())
    assert_close(weight.to_here(), make_parameter(0) - 1)


@dist_init(world_size=2)
@on_rank_zero
def test_step_needs_a_live_context(cluster):
    optimizer = cluster.optim.DistributedOptimizer(SignDescent, place(1), size=1)
    with cluster.autograd.context() as context_id:
        pass
    with pytest.raises(RuntimeError, match=str(context_id)):
        optimizer.step(context_id)


@dist_init(world_size=2)
@on_rank_zero
def test_dropping_the_optimizer_frees_its_remote_parts(cluster):
    (weight,) = place(1)
    optimizer = cluster.optim.DistributedOptimizer(SignDescent, [weight], size=1)
    step(optimizer, lambda: weight.to_here().sum())
    del optimizer
    wait_for_counter("worker1", "owned_rrefs", 1)
