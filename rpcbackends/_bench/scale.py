"""Measure how costs grow: with workers, with work in flight, and with tensor size."""

import argparse
import json

from rpcbackends._bench.arguments import output_file, positive, require_known
from rpcbackends._bench.tables import format_table

PARTS = ("workers", "hundreds", "work", "tensor", "pressure", "idle")
# The others need threads for each peer, so they take `hundreds` only when named.
_SHARING_THREADS = ("hybrid", "tcp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", action="append", metavar="NAME", help="repeatable (default: all)")
    add("--only", action="append", choices=PARTS, help="run just these parts")
    add(
        "--size",
        type=positive(float),
        default=1.0,
        help="scales every part; 1 needs 256 workers and 11 GiB (default: 1)",
    )
    add("--json", type=output_file, metavar="FILE", help="also write the figures")


def run(arguments: argparse.Namespace) -> int:
    from rpcbackends._bench import scale_measure
    from rpcbackends.transports import backend_names

    backends = arguments.backend or backend_names()
    require_known(backends, backend_names())
    report: dict[str, object] = {"version": 1}
    for part in arguments.only or PARTS:
        report[part] = rows = [
            {"backend": backend, **row}
            for backend in backends
            if part != "hundreds" or arguments.backend or backend in _SHARING_THREADS
            for row in getattr(scale_measure, part)(backend, arguments.size)
        ]
        print(f"{part}\n{format_table(rows)}\n", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    return 0
