"""Measure an actor's call, a stream and a broadcast, each beside what it replaces.

`ratio` is the median time over that of `beside`, in the same run.
"""

import argparse
import json
import sys

from rpcbackends._bench.arguments import output_file, positive, require_known
from rpcbackends._bench.tables import format_table

PARTS = ("actor", "stream", "broadcast")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", default="hybrid", metavar="NAME", help="default: %(default)s")
    add("--only", action="append", choices=PARTS, help="run just these parts")
    add("--rounds", type=positive(int), default=15, help="default: %(default)s")
    add(
        "--mib",
        type=positive(int),
        default=256,
        help="broadcast to each of four workers (default: %(default)s)",
    )
    add("--json", type=output_file, metavar="FILE", help="also write the figures")


def run(arguments: argparse.Namespace) -> int:
    from rpcbackends._bench import actors_measure, workers
    from rpcbackends.transports import backend_names

    require_known([arguments.backend], backend_names())
    parts = arguments.only or PARTS
    try:
        rows = actors_measure.measure(
            arguments.backend, parts, arguments.rounds, arguments.mib
        )
    except workers.MeasurementError as error:
        sys.exit(str(error))
    print(format_table(rows))
    if arguments.json:
        report = {"version": 1, "results": rows}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    return 0
