"""Measure the tensor service beside a bare grpcio echo server.

The bare server and its client each hash the request and the reply, as the service
must. Servers and clients run in separate processes, and their rounds alternate.
"""

import argparse
import json
from pathlib import Path
from typing import Any

PARTS = ("latency", "throughput", "overload")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", action="append", choices=PARTS, help="run just these parts")
    add("--rounds", type=_positive(int), default=7, help="default: %(default)s")
    add(
        "--seconds",
        type=_positive(float),
        default=1.0,
        help="the length of a round (default: %(default)s)",
    )
    add("--clients", type=_positive(int), default=32, help="default: %(default)s")
    add(
        "--width",
        type=_positive(int),
        action="append",
        help="the width of an MLP of four layers to serve (default: 256, 1024, 2048)",
    )
    add("--json", type=Path, metavar="FILE", help="also write the figures there")


def _positive(kind: type) -> Any:
    def positive(text: str) -> Any:
        if not (number := kind(text)) > 0:
            raise ValueError(text)
        return number

    return positive


def run(arguments: argparse.Namespace) -> int:
    from rpcbackends.bench import service_measure as measure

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
            print(f"{part}\n{_table(report[part])}\n", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    return 0


def _table(rows: list[dict[str, Any]]) -> str:
    lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in lines
    )


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.2f}"
    return "-" if value is None else str(value)
