"""Times `pool.map` and `rpc.spawn`, each with a worker for each core."""

import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from rpcbackends import rpc
from rpcbackends._bench import workers
from rpcbackends._bench.comparing import Row, Timer, compare, timer
from rpcbackends._bench.tables import Tables
from rpcbackends._environment import usable_cores

PARTS = "tiny", "tensors", "spawn"
_TINY_ITEMS, _TENSORS, _SPAWNED = 100_000, 500, 8


def run(only: Sequence[str] = PARTS, rounds: int = 5) -> Tables:
    workers.require_known(only, PARTS)
    maps = [part for part in only if part != "spawn"]
    rows = list(_compare_maps(maps, rounds)) if maps else []
    if "spawn" in only:
        name, peer = f"Starting {_SPAWNED} workers", "multiprocessing, by spawn"
        rows.append(compare(name, _spawn, peer, _spawn_plainly, rounds, warm=False))
    yield "results", rows


def _compare_maps(parts: list[str], rounds: int) -> Iterator[Row]:
    # The peer forks its workers first, before RPC has threads.
    with (
        multiprocessing.get_context("fork").Pool(usable_cores()) as peer,
        rpc.spawn(usable_cores()) as pool,
    ):
        ours = functools.partial(pool.map, progress=False)
        for part in parts:
            name, make = _MAPS[part]
            yield compare(name, make(ours), "Pool.map", make(peer.map), rounds)


def _tiny(map_over: Callable[..., Any]) -> Timer:
    items = range(0, -_TINY_ITEMS, -1)
    return timer(lambda: sum(map_over(abs, items)), -sum(items))


def _tensors(map_over: Callable[..., Any]) -> Timer:
    def measure() -> float:
        # Anew each time, since the peer moves a tensor into shared memory for good.
        items = [torch.full((1 << 18,), -float(n)) for n in range(_TENSORS)]
        return timer(
            lambda: sum(int(result[-1]) for result in map_over(_negate, items)),
            sum(range(_TENSORS)),
        )()

    return measure


_MAPS = {
    "tiny": (f"Mapping {_TINY_ITEMS:,} numbers", _tiny),
    "tensors": (f"Mapping {_TENSORS} tensors of 1 MiB", _tensors),
}


def _negate(tensor: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(-tensor.numpy())  # torch's own threads can hang in a fork


def _spawn() -> float:
    started = time.perf_counter()
    with rpc.spawn(_SPAWNED):
        return time.perf_counter() - started


def _spawn_plainly() -> float:
    """Each worker imports torch, as it must to load the barrier's function."""
    context, started = multiprocessing.get_context("spawn"), time.perf_counter()
    ready = context.Barrier(_SPAWNED + 1)
    with context.Pool(_SPAWNED, _arrive, (ready,)):
        ready.wait()
        return time.perf_counter() - started


def _arrive(barrier: Any) -> None:
    barrier.wait()
