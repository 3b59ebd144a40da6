"""A step of two stages and four microbatches, beside torch.distributed.pipelining."""

import statistics
import time
from collections import defaultdict

import torch
import torch.distributed as dist
from torch.distributed import pipelining

from rpcbackends._bench import workers
from rpcbackends._bench.steps import MICROBATCHES
from rpcbackends._bench.tables import format_table
from rpcbackends._bench.workloads import (
    PEER,
    Operation,
    Runtime,
    make_stage,
    parameters_of,
    require,
    run_stage,
)

ROUNDS, STEPS = 5, 60
SCHEDULES = {"1F1B": pipelining.Schedule1F1B, "GPipe": pipelining.ScheduleGPipe}
BATCH = torch.rand(MICROBATCHES * 32, 256, generator=torch.manual_seed(0))


def median_seconds(step: Operation) -> float:
    samples = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def check(first: torch.nn.Module) -> None:
    """The first stage must have learnt what it would in one process."""
    alone = torch.nn.Sequential(make_stage(0), make_stage(1))
    optimizer = torch.optim.SGD(alone.parameters(), lr=0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        alone(BATCH).square().mean().backward()
        optimizer.step()
    require(first.state_dict(), alone[0].state_dict())


def by_schedule(rank: int, init_method: str, name: str) -> float:
    dist.init_process_group("gloo", init_method, rank=rank, world_size=2)
    module = make_stage(rank)
    stage = pipelining.PipelineStage(module, rank, 2, torch.device("cpu"))
    schedule = SCHEDULES[name](stage, MICROBATCHES, lambda y, _: y.square().mean())
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        schedule.step(target=BATCH) if rank else schedule.step(BATCH)
        optimizer.step()

    seconds = median_seconds(step)
    if rank == 0:
        check(module)
    dist.barrier()
    return seconds


def by_calls(runtime: Runtime) -> float:
    rpc, autograd, optim = runtime
    first, second = make_stage(0), rpc.remote(PEER, make_stage, (1,))
    rrefs = [*map(rpc.RRef, first.parameters())]
    rrefs += rpc.rpc_sync(PEER, parameters_of, (second,))
    optimizer = optim.DistributedOptimizer(torch.optim.SGD, rrefs, lr=0.01)

    def step() -> None:
        with autograd.context() as context:
            parts = map(first, BATCH.chunk(MICROBATCHES))
            calls = [rpc.rpc_async(PEER, run_stage, (second, x)) for x in parts]
            loss = torch.cat([call.wait() for call in calls]).square().mean()
            autograd.backward(context, [loss])
            optimizer.step(context)

    seconds = median_seconds(step)
    check(first)
    return seconds


if __name__ == "__main__":
    found = defaultdict(list)
    for _ in range(ROUNDS):
        for name in SCHEDULES:
            found[name].append(workers.run_ranks(by_schedule, 2, name)[0])
        for name in "hybrid-compat", "tcp-compat", workers.TENSORPIPE:
            found[name].append(workers.run_caller(name, 2, by_calls))
    ms = {name: statistics.median(each) * 1e3 for name, each in found.items()}
    rows = [{"way": n, "ms": t, "over_1F1B": t / ms["1F1B"]} for n, t in ms.items()]
    print(format_table(rows))
