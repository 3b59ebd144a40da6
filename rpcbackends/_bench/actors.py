"""Times actors, streams and broadcasts, and checks what each of them delivers.

`ratio` is the median time over that of `beside`, in the same run.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from rpcbackends import rpc
from rpcbackends._bench import workers
from rpcbackends._bench.tables import Rows, Tables
from rpcbackends._bench.workloads import Runtime, echo
from rpcbackends.transports import backend_names

PARTS = "actor", "stream", "broadcast"
_CALLS, _ITEMS, _TENSORS, _RECEIVERS = 200, 4000, 192, 4
_PLAIN, _FUTURE, _LOOP = "rpc_sync", "rpc_async", "loop of calls"
_weights: list[torch.Tensor] = []


class Cost(NamedTuple):
    seconds: float  # of one operation
    cpu_seconds: float  # of all workers


class _Echo:
    def echo(self, value: Any) -> Any:
        return value


def _count(count: int) -> Iterator[int]:
    yield from range(count)


def _load(weights: list[torch.Tensor]) -> float:
    if not _weights:
        _weights.extend(map(torch.empty_like, weights))
    for own, new in zip(_weights, weights, strict=True):
        own.copy_(new)
    return float(_weights[-1][-1])


def run(
    backend: Sequence[str] = ("hybrid",),
    only: Sequence[str] = PARTS,
    rounds: int = 15,
    mib: int = 256,
) -> Tables:
    workers.require_known(backend, backend_names())
    workers.require_known(only, PARTS)
    for name in backend:
        yield "results" if len(backend) == 1 else name, _measure(
            name, only, rounds, mib
        )


def _measure(backend: str, parts: Sequence[str], rounds: int, mib: int) -> Rows:
    rows = []
    if small := [part for part in parts if part != "broadcast"]:
        costs = workers.run_caller(backend, 2, _time_small_calls, rounds)
        rows += [_row(part, costs[part], _PLAIN, costs[_PLAIN]) for part in small]
        if "actor" in small:
            rows.insert(0, _row("actor", costs["actor"], _FUTURE, costs[_FUTURE]))
    if "broadcast" in parts:
        job = _RECEIVERS + 1, _time_broadcasts, rounds, mib
        costs = workers.run_caller(backend, *job)
        rows.append(_row("broadcast", costs["broadcast"], _LOOP, costs[_LOOP]))
        if workers.has_tensorpipe():
            peer = workers.run_caller(workers.TENSORPIPE, *job)[_LOOP]
            rows.append(
                _row("broadcast", costs["broadcast"], "TensorPipe's loop", peer)
            )
    return rows


def _row(workload: str, cost: Cost, beside: str, other: Cost) -> dict[str, Any]:
    return {
        "workload": workload,
        "median_us": cost.seconds * 1e6,
        "beside": beside,
        "its_median_us": other.seconds * 1e6,
        "ratio": cost.seconds / other.seconds,
        "cpu_ratio": cost.cpu_seconds / other.cpu_seconds,
    }


def _compare(
    calls: Any, size: int, ways: dict[str, Callable[[], int]], rounds: int
) -> dict[str, Cost]:
    """Each way returns how many operations it did. They take turns, after a warm-up."""

    def cpu_seconds() -> float:
        others = (calls.rpc_sync(n, workers.cpu_seconds) for n in range(1, size))
        return sum(others) + workers.cpu_seconds()

    found: dict[str, list[Cost]] = {name: [] for name in ways}
    for _ in range(rounds + 2):
        for name, way in ways.items():
            cpu, started = cpu_seconds(), time.perf_counter()
            count = way()
            seconds = time.perf_counter() - started
            found[name].append(Cost(seconds / count, (cpu_seconds() - cpu) / count))
    return {
        name: Cost(*map(statistics.median, zip(*costs[2:], strict=True)))
        for name, costs in found.items()
    }


def _checked(found: list[Any], expected: Sequence[Any]) -> int:
    if found != list(expected):
        raise workers.MeasurementError("a workload gave a wrong result")
    return len(found)


def _time_small_calls(_runtime: Runtime, rounds: int) -> dict[str, Cost]:
    actor, calls, items = rpc.actor(1, _Echo), range(_CALLS), range(_ITEMS)

    def each(call: Callable[[int], int]) -> Callable[[], int]:
        return lambda: _checked(list(map(call, calls)), calls)

    ways = {
        _PLAIN: each(lambda n: rpc.rpc_sync(1, echo, (n,))),
        _FUTURE: each(lambda n: rpc.rpc_async(1, echo, (n,)).wait()),
        "actor": each(lambda n: actor.echo(n).wait()),
        "stream": lambda: _checked(list(rpc.stream(1, _count, (_ITEMS,))), items),
    }
    return _compare(rpc, 2, ways, rounds)


def _time_broadcasts(runtime: Runtime, rounds: int, mib: int) -> dict[str, Cost]:
    calls, size = runtime.rpc, _RECEIVERS + 1
    weights = [torch.zeros((mib << 18) // _TENSORS) for _ in range(_TENSORS)]
    receivers = range(1, size)

    def step(send: Callable[[], list[Any]]) -> int:
        version = float(weights[-1].add_(1)[-1])
        _checked([future.wait() for future in send()], [version] * _RECEIVERS)
        return 1

    def loop() -> list[Any]:
        return [calls.rpc_async(n, _load, (weights,)) for n in receivers]

    costs = _compare(calls, size, {_LOOP: lambda: step(loop)}, rounds)
    if calls is rpc:  # TensorPipe has no broadcast.
        once = functools.partial(rpc.broadcast, receivers, _load, (weights,))
        costs |= _compare(calls, size, {"broadcast": lambda: step(once)}, rounds)
    return costs
