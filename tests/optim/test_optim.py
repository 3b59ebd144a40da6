"""DistributedOptimizer's groups, clipping, schedulers and state, against torch's."""

import math
import warnings

import pytest
import torch
from torch.optim import lr_scheduler

from rpcbackends import autograd, rpc
from rpcbackends.optim import DistributedOptimizer
from tests.autograd.support import call, leaf
from tests.ranks import on_rank_zero

VALUES = [(1.0, 2.0), (3.0,), (-1.0, 0.5, 4.0), (2.0,)]


def loss_of(parameters):
    return sum((p**2).sum() * (index + 1) for index, p in enumerate(parameters))


def groups(parameters):
    return [{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.03}]


def warm_up_then_decay(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, total_iters=2),
        lr_scheduler.MultiStepLR(optimizer, [1, 3]),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


class Local:
    def __init__(self):
        self.parameters = [leaf(*values) for values in VALUES]
        self.optimizer = torch.optim.Adam(groups(self.parameters), lr=0.1)
        self.scheduler = warm_up_then_decay(self.optimizer)

    def step(self, **clip):
        self.optimizer.zero_grad()
        loss_of(self.parameters).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, **clip) if clip else None
        self.optimizer.step()
        self.scheduler.step()
        return norm


class Spread:
    def __init__(self, owners, values=VALUES):
        self.rrefs = [
            rpc.remote(o, leaf, v) for o, v in zip(owners, values, strict=True)
        ]
        self.optimizer = DistributedOptimizer(
            torch.optim.Adam, groups(self.rrefs), lr=0.1
        )
        self.scheduler = self.optimizer.add_scheduler(warm_up_then_decay)

    @property
    def parameters(self):
        return [rref.to_here() for rref in self.rrefs]

    def step(self, **clip):
        with autograd.context() as context_id:
            autograd.backward(context_id, [loss_of(self.parameters)])
            norm = self.optimizer.clip_grad_norm_(context_id, **clip) if clip else None
            self.optimizer.step(context_id)
        self.scheduler.step()
        return norm


@on_rank_zero(world_size=3)
def test_groups_schedule_and_clipping_follow_one_process():
    local, spread = Local(), Spread([1, 0, 2, 1])
    for max_norm, norm_type in [
        (1, 2),
        (1000, 2),
        (2, 1),
        (0.5, math.inf),
        (3, 3),
        (1, 2),
    ]:
        clip = {"max_norm": max_norm, "norm_type": norm_type}
        assert spread.step(**clip).item() == pytest.approx(local.step(**clip).item())
        assert spread.scheduler.get_last_lr() == local.scheduler.get_last_lr()
        torch.testing.assert_close(spread.parameters, local.parameters)
    state = spread.optimizer.state_dict()
    assert len(state.pop("schedulers")) == 1
    expected = local.optimizer.state_dict()
    torch.testing.assert_close(state["state"], expected["state"])
    assert state["param_groups"] == expected["param_groups"]


@on_rank_zero(world_size=3)
def test_state_loads_into_another_placement():
    first = Spread([1, 0, 2, 1])
    for _ in range(3):
        first.step()
    second = Spread([2, 2, 1, 0], [tuple(p.tolist()) for p in first.parameters])
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    for _ in range(3):
        first.step()
        second.step()
    torch.testing.assert_close(second.parameters, first.parameters, rtol=0, atol=0)


@on_rank_zero()
def test_a_state_that_does_not_fit_is_refused():
    spread = Spread([1, 0, 1, 1])
    state = spread.optimizer.state_dict()
    with pytest.raises(ValueError, match="0 schedulers, but this optimizer has 1"):
        spread.optimizer.load_state_dict({**state, "schedulers": []})
    state["param_groups"][1]["params"].pop()
    with pytest.raises(ValueError, match=r"sizes \[1, 2\], but .* \[1, 3\]"):
        spread.optimizer.load_state_dict(state)


@on_rank_zero()
def test_a_scheduler_takes_a_metric():
    optimizer = DistributedOptimizer(torch.optim.SGD, [rpc.remote(1, leaf, (1,))], 1.0)
    scheduler = optimizer.add_scheduler(lr_scheduler.ReduceLROnPlateau, patience=0)
    scheduler.step(1.0)
    scheduler.step(2.0)
    assert scheduler.get_last_lr() == [0.1]


@on_rank_zero()
def test_clipping_sparse_absent_and_non_finite_gradients():
    table = torch.nn.Embedding(3, 1, sparse=True)
    idle = rpc.remote(1, leaf, args=(1,))
    optimizer = DistributedOptimizer(torch.optim.SGD, [rpc.RRef(table.weight), idle])
    with autograd.context() as context_id:
        assert optimizer.clip_grad_norm_(context_id, 1) == 0
        autograd.backward(context_id, [table(torch.tensor([0] * 3 + [2] * 4)).sum()])
        assert optimizer.clip_grad_norm_(context_id, 1) == 5
        clipped = autograd.get_gradients(context_id)[table.weight].to_dense()
        assert clipped.flatten().tolist() == pytest.approx([0.6, 0, 0.8])
        autograd.backward(context_id, [idle.to_here().sum() * math.inf])
        with pytest.raises(RuntimeError, match="non-finite: inf"):
            optimizer.clip_grad_norm_(context_id, 1, error_if_nonfinite=True)


@on_rank_zero()
def test_step_leaves_dot_grad_as_it_was():
    x = leaf(1)
    x.grad = earlier = torch.full_like(x, 100)
    optimizer = DistributedOptimizer(torch.optim.SGD, [rpc.RRef(x)], lr=1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [call(1, torch.mul, x, 3).sum()])
        optimizer.step(context_id=context_id)
    assert x.item() == -2 and x.grad is earlier


@on_rank_zero(world_size=1)
def test_bad_arguments_are_named():
    rref = rpc.RRef(leaf(1))
    for error, text, optimizer_class, parameters in [
        (TypeError, "Wrap a local parameter", torch.optim.SGD, [leaf(1)]),
        (TypeError, "a list of RRefs", torch.optim.SGD, rref),
        (ValueError, "empty parameter list", torch.optim.SGD, []),
        (TypeError, "LBFGS re-evaluates", torch.optim.LBFGS, [rref]),
    ]:
        with pytest.raises(error, match=text):
            DistributedOptimizer(optimizer_class, parameters)


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop passing itself")
@pytest.mark.parametrize("how", ["step", "clip", "scaler"])
@on_rank_zero()
def test_a_grad_scaler_unscales_skips_and_adapts_as_it_does_locally(how):
    def loss_of(first, second, step):
        overflow = torch.inf if step == 2 else 1.0
        return (first.square() + second.square() * overflow).sum()

    local = leaf(1, 2), leaf(3, 4)
    rrefs = [rpc.RRef(leaf(1, 2)), rpc.remote(1, leaf, args=(3, 4))]
    alone = torch.optim.SGD(local, lr=0.1)
    optimizer = DistributedOptimizer(torch.optim.SGD, rrefs, lr=0.1)
    expected, scaler = (torch.amp.GradScaler("cpu", growth_interval=2) for _ in "ab")
    for step in range(5):
        alone.zero_grad()
        expected.scale(loss_of(*local, step)).backward()
        if how == "clip":
            expected.unscale_(alone)
            torch.nn.utils.clip_grad_norm_(local, 1.0)
        expected.step(alone)
        expected.update()
        with autograd.context() as context_id:
            loss = loss_of(*(rref.to_here() for rref in rrefs), step)
            autograd.backward(context_id, [scaler.scale(loss)])
            if how == "clip":
                optimizer.unscale_(context_id, scaler)
                optimizer.clip_grad_norm_(context_id, 1.0)
            if how == "scaler":
                scaler.step(optimizer, context_id)
            else:
                optimizer.step(context_id, scaler)
        scaler.update()
        assert scaler.get_scale() == expected.get_scale()
    torch.testing.assert_close([rref.to_here() for rref in rrefs], list(local))


@on_rank_zero()
def test_a_step_with_no_gradient_at_all_warns_once_for_its_line():
    used, unused = rpc.RRef(leaf(1)), rpc.remote(1, leaf, args=(1,))
    optimizer = DistributedOptimizer(torch.optim.SGD, [used, unused], lr=0.1)
    with (
        warnings.catch_warnings(record=True) as heard,
        autograd.context() as context_id,
    ):
        warnings.simplefilter("always")
        for _ in range(3):
            optimizer.step(context_id)
        autograd.backward(context_id, [used.to_here() * 2])
        optimizer.step(context_id)
    assert [(w.filename, "no gradient" in str(w.message)) for w in heard] == [
        (__file__, True)
    ]


@on_rank_zero()
def test_a_step_after_a_plain_backward_raises():
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = DistributedOptimizer(torch.optim.SGD, [rpc.RRef(weight)], lr=1)
    with autograd.context() as context_id:
        weight.sum().backward()
        with pytest.raises(RuntimeError, match="found gradients in .grad"):
            optimizer.step(context_id)
