"""Measure speed beside a peer in the same run.

`calls` times calls, RRefs and backward passes beside TensorPipe, torch's own transport.
`actors` times actors and streams beside multiprocessing, and a broadcast beside gloo.
`pools` times `pool.map` and `rpc.spawn` beside multiprocessing.
`models` times a pipeline, activation checkpoints and placed models beside plain torch.
`training` times a `Runner` and its checkpoints beside a plain loop and `torch.save`.
`kit` times a test, the checks and the simulator. It needs the `test` extra.
`scale` shows how costs grow with workers, with work in flight and with tensor size.
`service` times the tensor service beside a bare grpcio echo server.
"""

import argparse
import importlib
import inspect
import json
import os
import platform
import sys
from typing import Any

from rpcbackends._bench.tables import format_table
from rpcbackends.cli.arguments import BACKENDS, output_file, positive

# Each is a module of `_bench`, whose `run` takes options and yields titled tables.
_PARTS = "calls", "actors", "pools", "models", "training", "kit", "scale", "service"
# Spelt out, since those modules import torch.
_WORKLOADS = (
    "empty, 4KiB, 1MiB, 64MiB, 2000-async, remote-to-here, backward, 200-tensors, "
    "parameter-server, pipeline, empty-beside-bulk, empty-beside-python, "
    "1KiB-beside-python, 200-tensors-beside-python, backward-chain, error, "
    "unlike-small-tensors, unlike-16KiB-tensors, dataclasses, module, then, "
    "many-parameters, rref-method, sparse, embedding, three-stages, broadcast, rollouts"
)
_SECTIONS = {
    "actors": "actor, stream, broadcast",
    "pools": "tiny, tensors, spawn",
    "models": "pipelining, recomputation, placing",
    "training": "loop, checkpoints",
    "kit": "test, checks, simulator, many-ranks, torch-suite",
    "scale": "workers, hundreds, work, tensor, pressure, idle",
    "service": "latency, throughput, overload",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "part",
        nargs="?",
        choices=_PARTS,
        default="calls",
        help="what to measure (default: calls)",
    )
    add = parser.add_argument_group(
        "measuring", argument_default=argparse.SUPPRESS
    ).add_argument
    names: dict[str, Any] = {"action": "append", "metavar": "NAME"}
    add(
        "--backend",
        **names,
        help=f"for calls, actors and scale: {BACKENDS}; repeatable "
        "(default: all, or hybrid for actors). calls also "
        "takes tensorpipe, tensorpipe-tcp, NAME-compat (called through torch's names) "
        "and NAME-no-metrics",
    )
    add(
        "--workload",
        **names,
        help=f"for calls, time only this one of {_WORKLOADS}; repeatable",
    )
    sections = "; ".join(f"for {part}: {text}" for part, text in _SECTIONS.items())
    add(
        "--only",
        **names,
        help=f"for any part but calls, measure only this section; "
        f"repeatable ({sections}). "
        "torch-suite, which takes 40 minutes, runs only if it is named",
    )
    add(
        "--rounds",
        type=positive(int),
        help="how often to measure (default: 5, or 3 for kit and 7 for service)",
    )
    add(
        "--seconds",
        type=positive(float),
        help="the length of a round (default: 0.4 for calls, 1 for service)",
    )
    add(
        "--mib",
        type=positive(int),
        help="for actors, the MiB to broadcast (default: 256)",
    )
    add(
        "--model",
        metavar="NAME",
        help="for models, a Hugging Face language model like Llama to place, instead "
        "of two made-up transformers",
    )
    add(
        "--size",
        type=positive(float),
        help="for scale, a factor on every size (default: 1, which starts 256 workers "
        "and needs 11 GiB)",
    )
    add(
        "--clients",
        type=positive(int),
        help="for service, how many clients call at once (default: 32)",
    )
    add(
        "--width",
        type=positive(int),
        action="append",
        help="for service, the width of a four-layer MLP; repeatable (default: 256, "
        "1024 and 2048)",
    )
    add("--plot", type=output_file, metavar="FILE", help="for calls, also draw a chart")
    add(
        "--json",
        type=output_file,
        metavar="FILE",
        help="also write the figures as JSON",
    )


def run(arguments: argparse.Namespace) -> int:
    import torch

    from rpcbackends._bench.workers import MeasurementError

    options = dict(vars(arguments))
    del options["run_command"]
    name, destination = options.pop("part"), options.pop("json", None)
    measure = importlib.import_module(f"rpcbackends._bench.{name}").run
    if foreign := options.keys() - inspect.signature(measure).parameters:
        sys.exit(f"--{min(foreign)} does not apply to `bench {name}`")
    machine = {
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    report: dict[str, object] = {"version": 1, "machine": machine}
    for path in filter(None, [destination, options.get("plot")]):
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        for title, rows in measure(**options):
            report[title] = rows
            print(f"{title}\n{format_table(rows)}\n", flush=True)
    except MeasurementError as error:
        sys.exit(str(error))
    if destination is not None:
        destination.write_text(json.dumps(report, indent=2) + "\n")
    return 0
