"""Run a command, and check the ranks that it starts for silent mistakes.

It takes ranks of torchrun, mp.spawn or a process pool on this host, as in
`rpcbackends check -- torchrun --nproc-per-node 2 train.py`. The exit status is 1 if
there is a finding, and otherwise the command's.
"""

import argparse
import importlib.util
import os
import sys

_CHECKS = {
    "collectives": "compare the collectives that the ranks call",
    "replicas": "compare the tensors that are declared equal across ranks",
    "buffers": "watch the tensors that collectives work on",
    "files": "look for files that ranks use in no fixed order",
    "errors": "fail for an error in a remote function or callback that nobody read",
}
_USAGE_ERROR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for check, purpose in _CHECKS.items():
        parser.add_argument(
            f"--no-check-{check}",
            action="append_const",
            const=check,
            dest="left_out",
            default=[],
            help=f"do not {purpose}",
        )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="-- COMMAND...",
        help="the command to run, with its own arguments",
    )


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        print(
            "give a command, as in: rpcbackends check -- torchrun ...", file=sys.stderr
        )
        return _USAGE_ERROR
    if not importlib.util.find_spec("pytest"):
        print(
            "rpcbackends check needs pytest, which comes with the `test` extra. In the "
            "project's folder, run: pip install '.[test]'",
            file=sys.stderr,
        )
        return _USAGE_ERROR
    checker = [sys.executable, "-P", "-m", "rpctest.children", *arguments.left_out]
    os.execv(sys.executable, [*checker, "--", *command])
