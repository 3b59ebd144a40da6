"""A failed request changes neither weights nor buffers."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rpcbackends.service import (
    Limits,
    ModuleHandler,
    ReturnCode,
    Schema,
    TensorSpec,
)
from tests.service.support import PATIENCE, Apply, code_of, echo, fail_with, leaf, sgd


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return x


def model(last=echo):
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), Counting(), Apply(last))


def assert_unchanged(handler, before):
    now = handler.state_dict()
    for state in now, before:
        if "optimizer" in state:
            state["groups"] = repr(state["optimizer"].pop("param_groups"))
    assert now.pop("groups", None) == before.pop("groups", None)
    assert now.pop("scheduler", None) == before.pop("scheduler", None)
    assert_close(now, before, atol=0, rtol=0)


@pytest.mark.parametrize(
    "last, scale, options, code",
    [
        (fail_with(ValueError()), 1, {}, "HANDLER_ERROR"),
        (echo, torch.nan, {}, "NON_FINITE"),
        (lambda x: x / 0, 1, {}, "NON_FINITE"),
        (lambda x: x.nan_to_num(), torch.nan, {}, "NON_FINITE"),
        (lambda x: None, 1, {}, "EMPTY_RESPONSE"),
        (lambda x: {1}, 1, {}, "RESPONSE_SERIALIZATION"),
        (lambda x: x.to_sparse(), 1, {}, "RESPONSE_SERIALIZATION"),
        (lambda x: x.repeat(100, 1), 1, {}, "TOO_LARGE"),
        (echo, 1, {"schema": Schema([None], TensorSpec([1]))}, "RESPONSE_SHAPE"),
    ],
)
def test_a_failed_forward(last, scale, options, code, serve, connect):
    handler = ModuleHandler(model(last), **options)
    before = handler.state_dict()
    server = serve({"f": handler}, limits=Limits(max_reply_bytes=1000))
    assert code_of(connect(server).module("f"), leaf(4, 3) * scale).name == code
    assert_unchanged(handler, before)


def test_a_failed_lookup_rescales_no_row(serve, connect):
    handler = ModuleHandler(
        nn.Sequential(nn.Embedding(5, 9, max_norm=0.1), nn.Linear(1, 1))
    )
    before, module = handler.state_dict(), connect(serve({"f": handler})).module("f")
    assert code_of(module, torch.arange(5)) is ReturnCode.HANDLER_ERROR
    assert_unchanged(handler, before)


def test_allowed_infinities_count_but_never_poison(serve, connect):
    served = model(lambda x: x / 0)
    module = connect(serve({"f": served})).module("f", non_finite="allow")
    module(leaf(4, 3))
    module(leaf(4, 3) * torch.nan)
    assert served[2].calls == 1 and served[1].running_mean.isfinite().all()


@pytest.mark.parametrize("slow", ["forward", "step"])
def test_work_that_ends_too_late_is_undone(slow, serve, connect, held):
    served = model(held if slow == "forward" else echo)
    optimizer = torch.optim.Adam(served.parameters())
    optimizer.register_step_post_hook(lambda *_: held(None))
    handler = ModuleHandler(served, optimizer)
    client = connect(serve({"f": handler}))
    client.describe()
    if slow == "forward":
        action = client.module("f", timeout=1), leaf(4, 3)
    else:
        action = client.module("f", backward_timeout=1)(leaf(4, 3)).backward, leaf(4, 3)
    before = handler.state_dict()
    assert code_of(*action) is ReturnCode.TIMEOUT
    held.let_go()
    assert_unchanged(handler, before)


def test_the_halves_of_a_failed_batch_count_once(together):
    served = model(lambda x: x if len(x) == 4 else 1 / 0)
    inputs = [torch.randn(4, 3) for _ in range(3)]
    local = copy.deepcopy(served)
    outputs = together(ModuleHandler(served, max_batch_size=99), inputs)
    assert_close(outputs, list(map(local, inputs)))
    assert_close(served.state_dict(), local.state_dict())


def test_one_nan_spoils_no_other_gradient_in_its_batch(together):
    served = nn.Linear(3, 3)
    inputs = [torch.randn(1, 3), torch.full((1, 3), torch.nan)]

    def prepare(module, x):
        return lambda: module(x).sum().backward()

    handler = ModuleHandler(served, sgd(served), max_batch_size=9)
    good, bad = together(handler, inputs, prepare)
    assert good is None and bad.code is ReturnCode.NON_FINITE


@pytest.mark.parametrize(
    "fault, code",
    [
        ("step", "HANDLER_ERROR"),
        ("scheduler", "HANDLER_ERROR"),
        ("overflow", "NON_FINITE"),
        ("input gradient", "NON_FINITE"),
        ("reply", "TOO_LARGE"),
    ],
)
def test_a_failed_backward(fault, code, serve, connect):
    class Model(nn.Linear):
        def forward(self, x, other):
            return super().forward(x) + other.sqrt().sum()

    served, is_broken = Model(3, 3), []
    optimizer = torch.optim.Adam(served.parameters())
    optimizer.register_step_post_hook(lambda *_: 1 / ("step" not in is_broken) and None)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: 1 / (1 + step) / ("scheduler" not in is_broken)
    )
    handler = ModuleHandler(served, optimizer, scheduler=scheduler)
    server = serve({"f": handler}, limits=Limits(max_reply_bytes=1000))
    module, x = connect(server).module("f", timeout=PATIENCE), leaf(2, 3)
    module(x, torch.ones(1)).sum().backward()
    is_broken.append(fault)
    before = handler.state_dict()
    other = torch.ones(999 if fault == "reply" else 1) * (fault != "input gradient")
    loss = module(x, other.requires_grad_()).sum() * (
        1e30 if fault == "overflow" else 1
    )
    assert code_of(loss.backward).name == code
    assert_unchanged(handler, before)
    assert served.weight.grad is None
    is_broken.clear()
    module(x, torch.ones(1)).sum().backward()


@pytest.mark.parametrize(
    "make", [torch.optim.SparseAdam, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)]
)
def test_a_failed_sparse_step(make, serve, connect):
    table, is_broken = nn.Embedding(10, 2, sparse=True), []
    optimizer = make(table.parameters())
    optimizer.register_step_post_hook(lambda *_: 1 / (not is_broken) and None)
    handler = ModuleHandler(table, optimizer)
    module = connect(serve({"f": handler})).module("f")
    module(torch.tensor([1, 2])).sum().backward()
    before = handler.state_dict()
    is_broken.append(True)
    loss = module(torch.tensor([2, 5])).sum()
    assert code_of(loss.backward) is ReturnCode.HANDLER_ERROR
    assert_unchanged(handler, before)
