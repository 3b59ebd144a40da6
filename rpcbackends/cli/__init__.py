"""The `rpcbackends` command."""

import argparse
import importlib
import os
import pkgutil
import signal
from collections.abc import Sequence

from rpcbackends import __version__
from rpcbackends.cli import commands

__all__ = ["main"]

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parsed = build_parser().parse_args(arguments)
    if os.getpid() == 1:  # a container's first process gets only the signals it handles
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    try:
        return parsed.run_command(parsed)
    except KeyboardInterrupt:
        return INTERRUPTED


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rpcbackends",
        description="Test distributed torch programs, and run them on the successor "
        "to torch.distributed.rpc.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        description = module.__doc__ or ""
        subparser = subparsers.add_parser(
            found.name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run_command=module.run)
    return parser
