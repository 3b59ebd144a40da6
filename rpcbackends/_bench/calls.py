"""Times the workloads beside TensorPipe, in rounds, each on fresh workers.

`ratio` is the median over TensorPipe's: as it comes for hybrid, and restricted to TCP
for the others. `spread` is the range of the rounds' medians over their median. With
NAME-compat, the workload calls torch.distributed.rpc, after `compat.install(NAME)`.
"""

import importlib.util
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from tqdm import tqdm

from rpcbackends._bench import corners, steps, workers  # noqa: F401 (add workloads)
from rpcbackends._bench.tables import Rows, Tables
from rpcbackends._bench.workloads import HELPERS, SIZES, WORKLOADS, Operation, Runtime
from rpcbackends.transports import backend_names

_FEWEST_SAMPLES = 3


class Round(NamedTuple):
    seconds: list[float]  # of each operation
    cpu_seconds: float  # of all workers
    peak_kib: int  # above the start, on the worker where that is largest


def run(
    backend: Sequence[str] = (),
    workload: Sequence[str] = (),
    rounds: int = 5,
    seconds: float = 0.4,
    plot: Path | None = None,
) -> Tables:
    peers = [workers.TENSORPIPE, workers.TENSORPIPE_TCP] * workers.has_tensorpipe()
    known = backend_names() + peers
    backends = list(dict.fromkeys(backend or known))
    workloads = list(dict.fromkeys(workload or WORKLOADS))
    workers.require_known(backends, known + workers.variants_of(backend_names()))
    workers.require_known(workloads, WORKLOADS)
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise workers.MeasurementError(
            "--plot needs matplotlib: install rpcbackends with its `plot` extra"
        )
    # TensorPipe's threads ignore `torch.set_num_threads` in matrix products.
    os.environ["OMP_NUM_THREADS"] = "1"
    yield "results", (rows := measure(backends, workloads, rounds, seconds))
    if plot:
        _plot(rows, backends, workloads, plot)


def peer_of(backend: str) -> str:
    """Return the configuration of TensorPipe that uses the same kind of path."""
    shares_memory = backend.startswith("hybrid") or backend == workers.TENSORPIPE
    return workers.TENSORPIPE if shares_memory else workers.TENSORPIPE_TCP


def measure(
    backends: list[str], workloads: list[str], rounds: int, seconds: float
) -> Rows:
    found: dict[tuple[str, str], list[Round]] = defaultdict(list)
    # Each round starts with another backend, so that none always follows the same one.
    order = [
        backends[(round + index) % len(backends)]
        for round in range(rounds)
        for index in range(len(backends))
    ]
    progress = tqdm(order, unit="run", leave=False, mininterval=1)
    for backend in progress:
        progress.set_description(backend)
        for size in sorted({SIZES[workload] for workload in workloads}):
            some = [workload for workload in workloads if SIZES[workload] == size]
            results = workers.run_caller(backend, size, _run_workloads, some, seconds)
            for workload, result in zip(some, results, strict=True):
                found[workload, backend].append(result)
    return [
        _row(name, backend, found[name, backend], found.get((name, peer_of(backend))))
        for name in workloads
        for backend in backends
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


def _run_workloads(runtime: Runtime, names: list[str], seconds: float) -> list[Round]:
    return [_run_workload(runtime, name, seconds) for name in names]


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


def _plot(rows: Rows, backends: list[str], workloads: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(len(workloads), 3)
    lines = -(-len(workloads) // columns)
    size = (4.2 * columns, (0.9 + 0.25 * len(backends)) * lines)
    figure = Figure(size, layout="constrained")
    colors = ["gray" if b.startswith("tensorpipe") else "tab:blue" for b in backends]
    for index, workload in enumerate(workloads, 1):
        medians = [row["median_us"] for row in rows if row["workload"] == workload]
        unit, scale = ("ms", 1000) if min(medians) >= 1000 else ("µs", 1)
        axes = figure.add_subplot(lines, columns, index)
        bars = axes.barh(backends, [m / scale for m in medians], color=colors)
        axes.bar_label(bars, fmt="{:,.0f}" if scale == 1 else "{:,.1f}", padding=2)
        axes.set_title(f"{workload}: median, {unit}", loc="left", fontsize="medium")
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
