"""A step of two stages and four microbatches, beside torch.distributed.pipelining."""

import statistics

import torch
import torch.distributed as dist

from rpcbackends._bench import workers
from rpcbackends._bench.comparing import Row, compare, timer
from rpcbackends._bench.steps import MICROBATCHES
from rpcbackends._bench.workloads import (
    PEER,
    Operation,
    Runtime,
    make_stage,
    parameters_of,
    require,
    run_stage,
)

_STEPS = 60
_BATCH = torch.rand(MICROBATCHES * 32, 256, generator=torch.manual_seed(0))


def _median_seconds(step: Operation) -> float:
    return statistics.median(timer(step)() for _ in range(_STEPS))


def _check(first: torch.nn.Module) -> None:
    """The first stage must have learnt what it would in one process."""
    alone = torch.nn.Sequential(make_stage(0), make_stage(1))
    optimizer = torch.optim.SGD(alone.parameters(), lr=0.01)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        alone(_BATCH).square().mean().backward()
        optimizer.step()
    require(first.state_dict(), alone[0].state_dict())


def _by_schedule(rank: int, init_method: str) -> float:
    from torch.distributed import pipelining  # which is slow to import

    dist.init_process_group("gloo", init_method, rank=rank, world_size=2)
    module = make_stage(rank)
    stage = pipelining.PipelineStage(module, rank, 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(
        stage, MICROBATCHES, lambda y, _: y.square().mean()
    )
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        schedule.step(target=_BATCH) if rank else schedule.step(_BATCH)
        optimizer.step()

    seconds = _median_seconds(step)
    if rank == 0:
        _check(module)
    dist.barrier()
    return seconds


def _by_calls(runtime: Runtime) -> float:
    rpc, autograd, optim = runtime
    first, second = make_stage(0), rpc.remote(PEER, make_stage, (1,))
    rrefs = [*map(rpc.RRef, first.parameters())]
    rrefs += rpc.rpc_sync(PEER, parameters_of, (second,))
    optimizer = optim.DistributedOptimizer(torch.optim.SGD, rrefs, lr=0.01)

    def step() -> None:
        with autograd.context() as context:
            parts = map(first, _BATCH.chunk(MICROBATCHES))
            calls = [rpc.rpc_async(PEER, run_stage, (second, x)) for x in parts]
            loss = torch.cat([call.wait() for call in calls]).square().mean()
            autograd.backward(context, [loss])
            optimizer.step(context)

    seconds = _median_seconds(step)
    _check(first)
    return seconds


def compare_with_schedule(rounds: int) -> Row:
    return compare(
        f"Two stages, {MICROBATCHES} microbatches",
        lambda: workers.run_caller("hybrid", 2, _by_calls),
        "torch.distributed.pipelining",
        lambda: workers.run_ranks(_by_schedule, 2)[0],
        rounds,
        warm=False,
    )
