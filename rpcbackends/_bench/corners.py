"""Ordinary uses that are neither a bare call nor a bulk transfer."""

import dataclasses
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from rpcbackends._bench.workloads import (
    PEER,
    Operation,
    Runtime,
    checked,
    double,
    echo,
    require,
    round_trip,
    run_stage,
    train,
    workload,
)

_CHAIN_LENGTH, _FUTURES, _TENSORS, _RECORDS = 30, 200, 300, 3000
_LAYERS, _WIDTH = 12, 32


@workload("backward-chain")
def _chain(runtime: Runtime) -> Iterator[Operation]:
    x = torch.rand(64, requires_grad=True)

    def operation() -> torch.Tensor:
        with runtime.autograd.context() as context:
            y = x
            for _ in range(_CHAIN_LENGTH):
                y = runtime.rpc.rpc_sync(PEER, double, (y,))
            runtime.autograd.backward(context, [y.sum()])
            return runtime.autograd.get_gradients(context)[x]

    yield from checked(operation, torch.full_like(x, 2**_CHAIN_LENGTH))


def refuse(key: str) -> None:
    raise ValueError(f"there is no {key}")


def mute_errors(is_muted: bool) -> None:
    """A callee prints each error, under torch and under compat."""
    sys.stderr = open(os.devnull, "w") if is_muted else sys.__stderr__  # noqa: SIM115


@workload("error")
def _error(runtime: Runtime) -> Iterator[Operation]:
    def operation() -> bool:
        try:
            runtime.rpc.rpc_sync(PEER, refuse, ("such key",))
        except ValueError as error:
            return "there is no such key" in str(error)
        return False

    runtime.rpc.rpc_sync(PEER, mute_errors, (True,))
    yield from checked(operation, True)
    runtime.rpc.rpc_sync(PEER, mute_errors, (False,))


def _unlike_tensors(smallest: int, runtime: Runtime) -> Iterator[Operation]:
    return round_trip(runtime, [torch.rand(smallest + n) for n in range(_TENSORS)])


workload("unlike-small-tensors")(functools.partial(_unlike_tensors, 1))
workload("unlike-16KiB-tensors")(functools.partial(_unlike_tensors, 4100))


@dataclasses.dataclass
class Record:
    number: int
    name: str
    score: float


@workload("dataclasses")
def _dataclasses(runtime: Runtime) -> Iterator[Operation]:
    records = [Record(n, f"record {n}", n / 7) for n in range(_RECORDS)]
    send = functools.partial(runtime.rpc.rpc_sync, PEER, echo, (records,))
    require(send() == records, True)
    yield send


def make_transformer() -> nn.Module:
    torch.manual_seed(0)
    options: dict[str, Any] = {"dropout": 0, "batch_first": True}
    return nn.Sequential(
        *(
            nn.TransformerEncoderLayer(_WIDTH, 2, 2 * _WIDTH, **options)
            for _ in range(_LAYERS)
        )
    )


@workload("module")
def _module(runtime: Runtime) -> Iterator[Operation]:
    model = make_transformer()
    send = functools.partial(runtime.rpc.rpc_sync, PEER, echo, (model,))
    require(send().state_dict(), model.state_dict())
    yield send


def add_one(future: Any) -> int:
    return future.value() + 1


@workload("then")
def _then(runtime: Runtime) -> Iterator[Operation]:
    def operation() -> list[int]:
        futures = [
            runtime.rpc.rpc_async(PEER, echo, (number,)).then(add_one)
            for number in range(_FUTURES)
        ]
        return [future.wait() for future in futures]

    yield from checked(operation, list(range(1, _FUTURES + 1)))


@workload("many-parameters")
def _many_parameters(runtime: Runtime) -> Iterator[Operation]:
    model, alone = runtime.rpc.remote(PEER, make_transformer), make_transformer()
    x = torch.rand(2, 8, _WIDTH)

    def loss() -> torch.Tensor:
        return runtime.rpc.rpc_sync(PEER, run_stage, (model, x))[..., 0].mean()

    def loss_alone() -> torch.Tensor:
        return alone(x)[..., 0].mean()

    adam = torch.optim.AdamW
    yield from train(runtime, [model], nn.Identity(), loss, alone, loss_alone, adam)


@workload("rref-method")
def _rref_method(runtime: Runtime) -> Iterator[Operation]:
    table = runtime.rpc.remote(PEER, echo, ({"key": 1},))
    yield from checked(lambda: table.rpc_sync().get("key"), 1)


@workload("sparse")
def _sparse(runtime: Runtime) -> Iterator[Operation]:
    yield from round_trip(
        runtime, torch.rand(_TENSORS, _TENSORS).tril(-250).to_sparse()
    )
