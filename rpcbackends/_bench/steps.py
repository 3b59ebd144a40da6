"""Whole steps of real work, on a caller and three other workers."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import nn

from rpcbackends._bench.workloads import (
    HELPERS,
    Operation,
    Runtime,
    checked,
    make_stage,
    train,
    workload,
)

_BAGS, _ROWS, _WIDTH, _BATCH, _LOOKUPS = 6, 10_000, 64, 128, 10
MICROBATCHES = 4
_WEIGHTS, _WEIGHT_BYTES = 96, 128 << 20
_TRANSITIONS = 64
_SIZE = len(HELPERS) + 1


def make_bag(seed: int) -> nn.Module:
    # Not from the global generator, as a worker makes two at once.
    rows = torch.randn(_ROWS, _WIDTH, generator=torch.Generator().manual_seed(seed))
    return nn.EmbeddingBag.from_pretrained(rows, freeze=False, mode="sum", sparse=True)


def look_up(bag: Any, rows: torch.Tensor) -> torch.Tensor:
    return bag.local_value()(rows)


@workload("embedding", _SIZE)
def _embedding(runtime: Runtime) -> Iterator[Operation]:
    rpc = runtime.rpc
    bags = [rpc.remote(HELPERS[n % 3], make_bag, (n,)) for n in range(_BAGS)]
    head = nn.Sequential(nn.Linear(_BAGS * _WIDTH, 128), nn.ReLU(), nn.Linear(128, 1))
    own_bags, own_head = nn.ModuleList(map(make_bag, range(_BAGS))), copy.deepcopy(head)
    rows = [torch.randint(_ROWS, (_BATCH, _LOOKUPS)) for _ in bags]

    def loss() -> torch.Tensor:
        calls = [
            rpc.rpc_async(bag.owner(), look_up, (bag, its))
            for bag, its in zip(bags, rows, strict=True)
        ]
        return head(torch.cat([call.wait() for call in calls], 1)).square().mean()

    def loss_alone() -> torch.Tensor:
        found = [bag(its) for bag, its in zip(own_bags, rows, strict=True)]
        return own_head(torch.cat(found, 1)).square().mean()

    alone = nn.ModuleList([own_bags, own_head])
    yield from train(runtime, bags, head, loss, alone, loss_alone)


def fetch_and_run(stage: Any, x: Any) -> torch.Tensor:
    return stage.local_value()(x if torch.is_tensor(x) else x.to_here())


@workload("three-stages", _SIZE)
def _three_stages(runtime: Runtime) -> Iterator[Operation]:
    rpc = runtime.rpc
    stages = [rpc.remote(to, make_stage, (n,)) for n, to in enumerate(HELPERS)]
    alone = nn.Sequential(*map(make_stage, range(len(stages))))
    batch = torch.rand(MICROBATCHES * 32, 256)

    def start(x: Any) -> Any:
        for stage in stages[:-1]:
            x = rpc.remote(stage.owner(), fetch_and_run, (stage, x))
        return rpc.rpc_async(stages[-1].owner(), fetch_and_run, (stages[-1], x))

    def loss() -> torch.Tensor:
        calls = [start(part.clone()) for part in batch.chunk(MICROBATCHES)]
        return torch.cat([call.wait() for call in calls]).square().mean()

    yield from train(
        runtime,
        stages,
        nn.Identity(),
        loss,
        alone,
        lambda: alone(batch).square().mean(),
    )


def make_weights() -> list[torch.Tensor]:
    return [torch.zeros(_WEIGHT_BYTES // _WEIGHTS // 4) for _ in range(_WEIGHTS)]


def take_weights(own: Any, new: list[torch.Tensor]) -> float:
    for weight, value in zip(own.local_value(), new, strict=True):
        weight.copy_(value)
    return sum(weight[-1].item() for weight in own.local_value())


@workload("broadcast", _SIZE)
def _broadcast(runtime: Runtime) -> Iterator[Operation]:
    rpc = runtime.rpc
    theirs = [rpc.remote(to, make_weights) for to in HELPERS]
    new = [weight.fill_(n) for n, weight in enumerate(make_weights())]

    def send() -> list[float]:
        calls = [rpc.rpc_async(own.owner(), take_weights, (own, new)) for own in theirs]
        return [call.wait() for call in calls]

    yield from checked(send, [float(sum(range(_WEIGHTS)))] * len(HELPERS))


def make_rollout() -> list[dict[str, Any]]:
    return [
        {
            "observation": {
                "state": torch.full((24,), float(n)),
                "image": numpy.full((8, 8), n, numpy.uint8),
            },
            "action": torch.tensor([n, n]),
            "log_probability": torch.tensor(-float(n)),
            "reward": numpy.full(1, n, numpy.float32),
            "done": n == _TRANSITIONS - 1,
        }
        for n in range(_TRANSITIONS)
    ]


def read_rollout(rollout: Any) -> Any:
    return rollout.local_value()


@workload("rollouts", _SIZE)
def _rollouts(runtime: Runtime) -> Iterator[Operation]:
    rpc = runtime.rpc
    rollouts = [rpc.remote(to, make_rollout) for to in HELPERS]

    def gather() -> list[Any]:
        calls = [rpc.rpc_async(it.owner(), read_rollout, (it,)) for it in rollouts]
        return [call.wait() for call in calls]

    yield from checked(gather, [make_rollout()] * len(HELPERS))
