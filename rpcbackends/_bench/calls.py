"""Measure calls, RRefs and backward passes beside TensorPipe, torch's own transport.

`ratio` is the median over TensorPipe's: as it comes for hybrid, and restricted to TCP
for the others. `spread` is the range of the rounds' medians over their median. With
NAME-compat, the workload calls torch.distributed.rpc, after `compat.install(NAME)`.
"""

import argparse
import importlib.util
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

from rpcbackends._bench.arguments import output_file, positive, require_known
from rpcbackends._bench.tables import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--backend",
        action="append",
        metavar="NAME",
        help="repeatable; also tensorpipe, tensorpipe-tcp, NAME-compat and "
        "NAME-no-metrics (default: every backend, and both of TensorPipe's)",
    )
    add("--workload", action="append", metavar="NAME", help="repeatable (default: all)")
    add("--rounds", type=positive(int), default=5, help="default: %(default)s")
    add(
        "--seconds",
        type=positive(float),
        default=0.4,
        help="of each workload in each round (default: %(default)s)",
    )
    add("--json", type=output_file, metavar="FILE", help="also write the figures")
    add("--plot", type=output_file, metavar="FILE", help="also draw them (PNG or SVG)")


def run(arguments: argparse.Namespace) -> int:
    import torch

    from rpcbackends._bench import calls_measure, workers
    from rpcbackends._bench.workloads import WORKLOADS
    from rpcbackends.transports import backend_names

    ours = backend_names()
    peers = [workers.TENSORPIPE, workers.TENSORPIPE_TCP] * workers.has_tensorpipe()
    backends = list(dict.fromkeys(arguments.backend or ours + peers))
    workloads = list(dict.fromkeys(arguments.workload or WORKLOADS))
    named = list(map(workers.without_suffix, backends))
    require_known(named, ours + peers)
    require_known(workloads, list(WORKLOADS))
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        sys.exit("--plot needs matplotlib: install rpcbackends with its `plot` extra")

    try:
        rows = calls_measure.measure(
            backends, workloads, arguments.rounds, arguments.seconds
        )
    except workers.MeasurementError as error:
        sys.exit(str(error))
    print(format_table(rows))
    if arguments.json:
        machine = {
            "cores": os.cpu_count(),
            "python": platform.python_version(),
            "torch": torch.__version__,
        }
        report = {"version": 1, "machine": machine, "results": rows}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    if arguments.plot:
        _plot(rows, backends, workloads, arguments.plot)
    return 0


def _plot(
    rows: list[dict[str, Any]], backends: list[str], workloads: list[str], path: Path
) -> None:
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
