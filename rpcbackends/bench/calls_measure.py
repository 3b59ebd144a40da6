"""Times the workloads in rounds, each on a fresh pair of workers per backend."""

import gc
import statistics
import time
from collections import defaultdict
from typing import Any, NamedTuple

import numpy
from tqdm import tqdm

from rpcbackends.bench import workers
from rpcbackends.bench.workloads import PEER, WORKLOADS, Operation, Runtime

_FEWEST_SAMPLES = 3


class Round(NamedTuple):
    seconds: list[float]  # of each operation
    cpu_seconds: float  # of both workers
    peak_kib: int  # above the start, on the worker where that is larger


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
        results = workers.run_ranks(_run_rank, 2, backend, workloads, seconds)[0]
        for workload, result in zip(workloads, results, strict=True):
            found[workload, backend].append(result)
    medians = {key: _median(results) for key, results in found.items()}
    return [
        _row(*key, found[key], medians.get((key[0], peer_of(key[1]))))
        for key in (
            (workload, backend) for workload in workloads for backend in backends
        )
    ]


def _median(rounds: list[Round]) -> float:
    return statistics.median(statistics.median(each.seconds) for each in rounds)


def _row(
    workload: str, backend: str, rounds: list[Round], peer_median: float | None
) -> dict[str, Any]:
    samples = [seconds for each in rounds for seconds in each.seconds]
    by_round = [statistics.median(each.seconds) for each in rounds]
    median = _median(rounds)
    return {
        "workload": workload,
        "backend": backend,
        "median_us": median * 1e6,
        "ratio": peer_median and median / peer_median,
        "p99_us": float(numpy.percentile(samples, 99)) * 1e6,
        "spread": (max(by_round) - min(by_round)) / median,
        "cpu_us": sum(each.cpu_seconds for each in rounds) / len(samples) * 1e6,
        "peak_mib": max(each.peak_kib for each in rounds) / 1024,
    }


def _run_rank(
    rank: int, init_method: str, backend: str, workloads: list[str], seconds: float
) -> list[Round]:
    runtime = workers.join(backend, ("caller", PEER)[rank], rank, 2, init_method)
    gc.freeze()  # or a full collection would walk all of torch, on every backend
    results = [] if rank else [_run_workload(runtime, w, seconds) for w in workloads]
    runtime.rpc.shutdown()
    return results


def _run_workload(runtime: Runtime, name: str, seconds: float) -> Round:
    def on_both(function: Any, *args: Any) -> list[Any]:
        return [function(*args), runtime.rpc.rpc_sync(PEER, function, args)]

    resident = on_both(workers.reset_peak_memory)
    with WORKLOADS[name](runtime) as operation:
        _time(operation, seconds / 4)
        cpu_before = sum(on_both(workers.cpu_seconds))
        samples = _time(operation, seconds)
        cpu = sum(on_both(workers.cpu_seconds)) - cpu_before
        peaks = on_both(workers.status_field, "VmHWM")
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
