"""Times the workloads in rounds, each on fresh workers per backend."""

import gc
import statistics
import time
from collections import defaultdict
from typing import Any, NamedTuple

import numpy
from tqdm import tqdm

from rpcbackends._bench import steps, workers  # noqa: F401 (adds its workloads)
from rpcbackends._bench.workloads import HELPERS, SIZES, WORKLOADS, Operation, Runtime

_FEWEST_SAMPLES = 3


class Round(NamedTuple):
    seconds: list[float]  # of each operation
    cpu_seconds: float  # of all workers
    peak_kib: int  # above the start, on the worker where that is largest


def peer_of(backend: str) -> str:
    """Return the configuration of TensorPipe that uses the same kind of path."""
    shares_memory = backend.startswith("hybrid") or backend == workers.TENSORPIPE
    return workers.TENSORPIPE if shares_memory else workers.TENSORPIPE_TCP


def measure(
    backends: list[str], workloads: list[str], rounds: int, seconds: float
) -> list[dict[str, Any]]:
    found: dict[tuple[str, str], list[Round]] = defaultdict(list)
    # Each round starts with another backend, so that none always follows the same one.
    turns = [
        backends[(round + index) % len(backends)]
        for round in range(rounds)
        for index in range(len(backends))
    ]
    progress = tqdm(turns, unit="run", leave=False, mininterval=1)
    for backend in progress:
        progress.set_description(backend)
        for size in sorted({SIZES[workload] for workload in workloads}):
            some = [workload for workload in workloads if SIZES[workload] == size]
            (results,) = workers.run_ranks(
                _run_rank, size, backend, some, seconds, first_only=True
            )
            for workload, result in zip(some, results, strict=True):
                found[workload, backend].append(result)
    return [
        _row(*key, found[key], found.get((key[0], peer_of(key[1]))))
        for key in (
            (workload, backend) for workload in workloads for backend in backends
        )
    ]


def _median(rounds: list[Round]) -> float:
    return statistics.median(statistics.median(each.seconds) for each in rounds)


def _p99(rounds: list[Round]) -> float:
    return float(numpy.percentile([s for each in rounds for s in each.seconds], 99))


def _row(
    workload: str, backend: str, rounds: list[Round], peer: list[Round] | None
) -> dict[str, Any]:
    count = sum(len(each.seconds) for each in rounds)
    by_round = [statistics.median(each.seconds) for each in rounds]
    median = _median(rounds)
    return {
        "workload": workload,
        "backend": backend,
        "median_us": median * 1e6,
        "ratio": median / _median(peer) if peer else None,
        "p99_us": _p99(rounds) * 1e6,
        "p99_ratio": _p99(rounds) / _p99(peer) if peer else None,
        "spread": (max(by_round) - min(by_round)) / median,
        "cpu_us": sum(each.cpu_seconds for each in rounds) / count * 1e6,
        "peak_mib": max(each.peak_kib for each in rounds) / 1024,
    }


def _run_rank(
    rank: int, init_method: str, backend: str, workloads: list[str], seconds: float
) -> list[Round]:
    name, size = ("caller", *HELPERS)[rank], SIZES[workloads[0]]
    runtime = workers.join(backend, name, rank, size, init_method)
    gc.freeze()  # or a full collection would walk all of torch, on every backend
    results = [] if rank else [_run_workload(runtime, w, seconds) for w in workloads]
    # TensorPipe's shutdown can hang after the backward passes of three stages.
    if rank or not backend.startswith(workers.TENSORPIPE):
        runtime.rpc.shutdown()
    return results


def _run_workload(runtime: Runtime, name: str, seconds: float) -> Round:
    def on_all(function: Any, *args: Any) -> list[Any]:
        others = HELPERS[: SIZES[name] - 1]
        found = [runtime.rpc.rpc_sync(other, function, args) for other in others]
        return [function(*args), *found]

    resident = on_all(workers.reset_peak_memory)
    with WORKLOADS[name](runtime) as operation:
        _time(operation, seconds / 4)
        cpu_before = sum(on_all(workers.cpu_seconds))
        samples = _time(operation, seconds)
        cpu = sum(on_all(workers.cpu_seconds)) - cpu_before
        peaks = on_all(workers.status_field, "VmHWM")
    return Round(samples, cpu, max(b - a for a, b in zip(resident, peaks, strict=True)))


def _time(operation: Operation, seconds: float) -> list[float]:
    samples: list[float] = []
    now = time.perf_counter()
    deadline = now + seconds
    while now < deadline or len(samples) < _FEWEST_SAMPLES:
        before = now
        operation()
        now = time.perf_counter()
        samples.append(now - before)
    return samples
