"""A job of two ranks, to be run with and without `rpcbackends check`.

It prints the median seconds of each kind of step, as JSON.
"""

import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import torch._dynamo  # once, and not in each rank
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.spawn import start_processes

_WIDTH, _LAYERS, _ROWS = 1000, 10, 32
_WARM_UP, _STEPS, _REDUCTIONS = 3, 7, 100

Step = Callable[[], None]


def _training(model: torch.nn.Module) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        model(torch.randn(_ROWS, _WIDTH)).square().mean().backward()
        optimizer.step()

    return step


def _make_model() -> torch.nn.Sequential:
    torch.manual_seed(0)
    layers = (torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS))
    return torch.nn.Sequential(*layers)


def _reduce_often(tensor: torch.Tensor) -> None:
    for _ in range(_REDUCTIONS):
        dist.all_reduce(tensor)


def _steps() -> Iterator[tuple[str, Step]]:
    tiny = functools.partial(_reduce_often, torch.zeros(4))
    yield f"{_REDUCTIONS} tiny all-reduces", tiny
    yield "A DDP step", _training(
        torch.nn.parallel.DistributedDataParallel(_make_model())
    )
    model, mesh = _make_model(), init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    yield "An FSDP2 step", _training(model)


def _run_rank(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    medians = {}
    for name, step in _steps():
        seconds = []
        for _ in range(_WARM_UP + _STEPS):
            started = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - started)
        medians[name] = statistics.median(seconds[_WARM_UP:])
    if rank == 0:
        print(json.dumps(medians), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_run_rank, (folder,), 2, start_method="fork")
