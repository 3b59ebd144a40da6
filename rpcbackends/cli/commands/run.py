"""Run a script written for torch.distributed.rpc, unchanged, on this runtime.

It also applies to the Python processes that the script starts. The exit status is
the script's.
"""

import argparse
import os
import sys

from rpcbackends.cli.arguments import BACKENDS
from rpcbackends.compat import launch

_USAGE_ERROR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", metavar="NAME", help=f"{BACKENDS} (default: hybrid)"
    )
    parser.add_argument(
        "--nproc",
        type=int,
        metavar="N",
        help="start N ranks on this host through torchrun's launcher",
    )
    parser.add_argument(
        "-m",
        dest="module",
        nargs=argparse.REMAINDER,
        help="MODULE [ARGS]: run a module, as `python -m` does",
    )
    # One list, so that every word after the script reaches it, even "--".
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS]",
        help="the script and its own arguments",
    )


def run(arguments: argparse.Namespace) -> int:
    command, is_module = arguments.command, arguments.module is not None
    if is_module:
        command = [*arguments.module, *command]  # argparse splits them at "--"
    elif command[:1] == ["--"]:
        command = command[1:]
    if problem := _find_problem(arguments, command):
        print(f"rpcbackends run: {problem}", file=sys.stderr)
        return _USAGE_ERROR
    launch.install_in_children(arguments.backend)
    if arguments.nproc is None:
        launch.exec_script(command, is_module)
    return launch.run_ranks(arguments.nproc, command, is_module)


def _find_problem(arguments: argparse.Namespace, command: list[str]) -> str | None:
    if not command:
        return (
            "name the script to run" if arguments.module is None else "name the module"
        )
    if arguments.module is None and not os.path.exists(command[0]):
        return f"no such script: {command[0]}"
    if arguments.nproc is not None and arguments.nproc < 1:
        return f"--nproc must be at least 1, not {arguments.nproc}"
    if arguments.backend is not None:
        from rpcbackends.transports.registry import check_backend

        try:
            check_backend(arguments.backend)
        except ValueError as error:
            return str(error)
    return None
