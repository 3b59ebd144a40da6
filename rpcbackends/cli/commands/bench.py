"""Measure speed beside a peer in the same run. With no part named, runs `calls`."""

import argparse
from typing import Any

from rpcbackends._bench import actors, calls, scale, service

_PARTS = {"calls": calls, "actors": actors, "scale": scale, "service": service}


class _Part(argparse._SubParsersAction):
    """Refuses options ahead of the part's name, which its own would overwrite."""

    def __call__(self, parser: Any, given: Any, *arguments: Any) -> None:
        if any(
            value != parser.get_default(name) for name, value in vars(given).items()
        ):
            parser.error("name the part first, and then its options")
        super().__call__(parser, given, *arguments)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_arguments(parser)
    parser.set_defaults(run_part=calls.run)
    parts = parser.add_subparsers(metavar="[PART]", action=_Part)
    for name, module in _PARTS.items():
        description = module.__doc__ or ""
        part = parts.add_parser(
            name, help=description.partition("\n")[0], description=description
        )
        module.add_arguments(part)
        part.set_defaults(run_part=module.run)


def run(arguments: argparse.Namespace) -> int:
    return arguments.run_part(arguments)
