"""Measure speed beside a peer in the same run. With no part named, runs `calls`."""

import argparse

from rpcbackends.bench import calls, scale, service

_PARTS = {"calls": calls, "scale": scale, "service": service}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_arguments(parser)
    parser.set_defaults(run_part=calls.run)
    parts = parser.add_subparsers(metavar="PART")
    for name, module in _PARTS.items():
        description = module.__doc__ or ""
        part = parts.add_parser(
            name, help=description.partition("\n")[0], description=description
        )
        module.add_arguments(part)
        part.set_defaults(run_part=module.run)


def run(arguments: argparse.Namespace) -> int:
    return arguments.run_part(arguments)
