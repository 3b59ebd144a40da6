"""Times the ways to train one model on several workers."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rpcbackends import autograd
from rpcbackends._bench import pipelining, placing, workers
from rpcbackends._bench.comparing import compare, timer
from rpcbackends._bench.tables import Rows, Tables
from rpcbackends._bench.workloads import Runtime, require

PARTS = "pipelining", "recomputation", "placing"
_LAYERS, _DROPOUT = 4, 0.1
_WIDTHS_AND_TOKENS = (32, 8), (512, 64)


def run(only: Sequence[str] = PARTS, rounds: int = 5, model: str = "") -> Tables:
    workers.require_known(only, PARTS)
    rows = []
    if "pipelining" in only:
        rows.append(pipelining.compare_with_schedule(rounds))
    if "recomputation" in only:
        rows += workers.run_caller("hybrid", 1, _compare_recomputation, rounds)
    if "placing" in only:
        rows += placing.compare_with_one_process(rounds, model)
    yield "results", rows


def _compare_recomputation(_runtime: Runtime, rounds: int) -> Rows:
    rows = []
    for width, tokens in _WIDTHS_AND_TOKENS:
        in_context, locally = _checkpointed_steps(width, tokens)
        require(in_context(), locally())
        name = f"Activation checkpoints in a context, {width} wide"
        rows.append(compare(name, timer(in_context), "local", timer(locally), rounds))
    return rows


def _checkpointed_steps(width: int, tokens: int) -> list[Callable[[], torch.Tensor]]:
    """Return two ways to the gradient of the input, with the same random numbers."""
    make = functools.partial(nn.TransformerEncoderLayer, batch_first=True)
    layers = nn.ModuleList(make(width, 2, 2 * width, _DROPOUT) for _ in range(_LAYERS))
    x = torch.rand(2, tokens, width, requires_grad=True)

    def loss() -> torch.Tensor:
        torch.manual_seed(0)
        y = x
        for layer in layers:
            y = checkpoint(layer, y, use_reentrant=False)
        return y[..., 0].mean()

    def in_context() -> torch.Tensor:
        with autograd.context() as context:
            autograd.backward(context, [loss()])
            return autograd.get_gradients(context)[x]

    def locally() -> torch.Tensor:
        return torch.autograd.grad(loss(), [x, *layers.parameters()])[0]

    return [in_context, locally]
