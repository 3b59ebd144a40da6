"""Check backends against the conformance suite.

Each case runs in real worker processes. The exit status is 0 only if no case failed.
"""

import argparse
import importlib.util
import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

from rpcbackends._environment import usable_cores
from rpcbackends.cli.arguments import BACKENDS, output_file, positive

_TENSORPIPE = "tensorpipe"
_USAGE_ERROR = 2
# Each job runs four processes at a time, and keeps two more that have loaded torch.
_MOST_JOBS_BY_DEFAULT = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        action="append",
        metavar="NAME",
        help=f"a backend to check: {BACKENDS}; {_TENSORPIPE} for torch's own runtime; "
        "or simulated. Repeatable (default: all but simulated)",
    )
    parser.add_argument(
        "--topic",
        action="append",
        default=[],
        help=f"run only this one of {', '.join(_topics())}; repeatable",
    )
    parser.add_argument(
        "-k", metavar="EXPRESSION", help="run only the cases that match, as in pytest"
    )
    parser.add_argument(
        "-x", "--exitfirst", action="store_true", help="stop at the first failure"
    )
    parser.add_argument(
        "-n",
        "--jobs",
        type=positive(int),
        default=min(usable_cores(), _MOST_JOBS_BY_DEFAULT),
        metavar="N",
        help="cases to run at a time (default: %(default)s)",
    )
    parser.add_argument(
        "--chaos",
        "--rpc-chaos",
        metavar="SEED",
        help="drop, delay, duplicate and reorder messages by this seed, or 'random'",
    )
    parser.add_argument(
        "--seeds",
        "--rpc-seeds",
        type=positive(int),
        metavar="N",
        help="with --backend simulated, the schedules to try for each case",
    )
    parser.add_argument(
        "--seed",
        "--rpc-seed",
        type=int,
        metavar="S",
        help="the one seed to run, as a failure named it",
    )
    parser.add_argument(
        "--known-failures",
        action="append",
        default=[],
        metavar="FILE",
        help="a TOML file of cases that are expected to fail; repeatable",
    )
    for name in ("JSON", "JUnit", "HTML"):
        parser.add_argument(
            f"--{name.lower()}",
            type=output_file,
            metavar="FILE",
            help=f"write the report as {name}",
        )


def _topics() -> list[str]:
    # By the files' names, since importing the cases needs pytest and torch.
    kit = importlib.util.find_spec("rpctest")
    assert kit is not None and kit.origin is not None
    cases = Path(kit.origin).parent.glob("conformance/cases/test_*.py")
    return sorted(path.stem.removeprefix("test_") for path in cases)


def run(arguments: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("pytest", "xdist"))):
        print(
            "rpcbackends conformance needs pytest and pytest-xdist, which come with "
            "the `test` extra. In the project's folder, run: pip install '.[test]'",
            file=sys.stderr,
        )
        return _USAGE_ERROR
    if arguments.seeds and "simulated" not in (arguments.backend or ()):
        print("--seeds needs --backend simulated", file=sys.stderr)
        return _USAGE_ERROR
    command = [sys.executable, "-P", "-m", "rpctest.conformance"]
    # A secret for this run, so that it leaves none in the user's home.
    variables = {"RPCBACKENDS_SECRET": secrets.token_hex(32), **os.environ}
    with subprocess.Popen(
        command + _pytest_arguments(arguments), env=variables
    ) as suite:
        previous = {
            number: signal.signal(number, lambda caught, _: suite.send_signal(caught))
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        status = suite.wait()
    for number, handler in previous.items():
        signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _pytest_arguments(arguments: argparse.Namespace) -> list[str]:
    options = {
        "--rpc-backend": arguments.backend or [],
        "--topic": arguments.topic,
        "--known-failures": arguments.known_failures,
        "--rpc-chaos": [arguments.chaos],
        "--rpc-seeds": [arguments.seeds],
        "--rpc-seed": [arguments.seed],
        "--conformance-json": [arguments.json],
        "--conformance-html": [arguments.html],
        "--junitxml": [arguments.junit],
        "--numprocesses": [arguments.jobs if arguments.jobs > 1 else None],
        "--maxfail": [1 if arguments.exitfirst else None],
    }
    return [
        f"{option}={value}"
        for option, values in options.items()
        for value in values
        if value is not None
    ] + [
        *(["-k", arguments.k] if arguments.k else []),
        *([] if arguments.backend else ["--all-backends"]),
    ]
