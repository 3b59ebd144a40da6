"""Measure the tensor service beside a bare grpcio echo server.

The bare server and its client each hash the request and the reply, as the service
must. Servers and clients run in separate processes, and their rounds alternate.
"""

import argparse
import json
from typing import Any

from rpcbackends._bench.arguments import output_file, positive
from rpcbackends._bench.tables import format_table

PARTS = ("latency", "throughput", "overload")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", action="append", choices=PARTS, help="run just these parts")
    add("--rounds", type=positive(int), default=7, help="default: %(default)s")
    add(
        "--seconds",
        type=positive(float),
        default=1.0,
        help="the length of a round (default: %(default)s)",
    )
    add("--clients", type=positive(int), default=32, help="default: %(default)s")
    add(
        "--width",
        type=positive(int),
        action="append",
        help="the width of an MLP of four layers to serve (default: 256, 1024, 2048)",
    )
    add("--json", type=output_file, metavar="FILE", help="also write the figures there")


def run(arguments: argparse.Namespace) -> int:
    from rpcbackends._bench import service_measure as measure

    plan = measure.Plan(
        arguments.rounds,
        arguments.seconds,
        arguments.clients,
        arguments.width or [256, 1024, 2048],
    )
    report: dict[str, Any] = {"version": 1, "plan": vars(plan)}
    with measure.servers(plan) as servers:
        for part in arguments.only or PARTS:
            report[part] = getattr(measure, part)(servers, plan)
            print(f"{part}\n{format_table(report[part])}\n", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    return 0
