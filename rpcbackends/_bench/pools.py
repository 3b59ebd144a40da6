"""Times `pool.map` and `rpc.spawn`, and checks what each map delivers.

`ratio` is the median time over that of `beside`, in the same run. Each pool has its
defaults, and a worker for each core.
"""

import concurrent.futures
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rpcbackends import rpc
from rpcbackends._bench import workers
from rpcbackends._bench.tables import Tables
from rpcbackends._environment import usable_cores

PARTS = "tiny", "tensors", "spawn"
_TINY_ITEMS, _TENSORS = 100_000, 500


def run(only: Sequence[str] = PARTS, rounds: int = 5) -> Tables:
    workers.require_known(only, PARTS)
    rows = []
    if maps := [part for part in only if part != "spawn"]:
        with concurrent.futures.ProcessPoolExecutor() as peer:
            peer.submit(int).result()  # which forks its workers, before RPC has threads
            with rpc.spawn(usable_cores()) as pool:
                ours = functools.partial(pool.map, progress=False)
                for part in maps:
                    timer = _time_tiny if part == "tiny" else _time_tensors
                    times = _medians(timer, [ours, peer.map], rounds)
                    rows.append(_row(part, "ProcessPoolExecutor", *times))
    if "spawn" in only:
        rows.append(
            _row("spawn(8)", "spawn(1)", *_medians(_time_spawn, [8, 1], rounds))
        )
    yield "results", rows


def _medians(
    timer: Callable[[Any], float], ways: list[Any], rounds: int
) -> list[float]:
    times = [[timer(way) for way in ways] for _ in range(rounds)]
    return list(map(statistics.median, zip(*times, strict=True)))


def _row(workload: str, beside: str, ours: float, theirs: float) -> dict[str, Any]:
    return {
        "workload": workload,
        "median_s": ours,
        "beside": beside,
        "its_median_s": theirs,
        "ratio": ours / theirs,
    }


def _time_tiny(map_over: Callable[..., Any]) -> float:
    started = time.perf_counter()
    total = sum(map_over(abs, range(0, -_TINY_ITEMS, -1)))
    return _checked(started, total, _TINY_ITEMS)


def _time_tensors(map_over: Callable[..., Any]) -> float:
    """Each item and each result is a tensor of 1 MiB."""
    items = [torch.full((1 << 18,), -float(n)) for n in range(_TENSORS)]
    started = time.perf_counter()
    total = sum(int(result[-1]) for result in map_over(_negate, items))
    return _checked(started, total, _TENSORS)


def _negate(tensor: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(-tensor.numpy())  # torch's own threads can hang in a fork


def _checked(started: float, total: int, count: int) -> float:
    if total != sum(range(count)):
        raise workers.MeasurementError("a map gave a wrong result")
    return time.perf_counter() - started


def _time_spawn(count: int) -> float:
    started = time.perf_counter()
    with rpc.spawn(count):
        return time.perf_counter() - started
