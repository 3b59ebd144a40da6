"""Search a script that was written for torchrun or mp.spawn, in the simulator.

Each seed runs the script with another order of threads, collectives and store
operations. The first that fails is shrunk and explained. `{tmp}` in an argument of the
script stands for a folder that is empty at the start of each seed.
"""

import argparse
import importlib.util
import json
import os
import sys

from rpcbackends.cli.arguments import positive

_USAGE_ERROR = 2
# These go to pytest as --rpc-NAME.
_PASSED_ON = (
    "seeds",
    "first_seed",
    "seed",
    "jobs",
    "faults",
    "collective_rules",
    "diagram",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--nproc",
        type=positive(int),
        required=True,
        metavar="N",
        help="how many ranks to simulate",
    )
    add(
        "--seeds",
        type=positive(int),
        default=100,
        metavar="K",
        help="how many seeds to try (default: 100)",
    )
    add("--first-seed", type=int, metavar="S", help="start at S, not at 0")
    add("--seed", type=int, metavar="S", help="run this seed alone")
    add(
        "--jobs",
        type=positive(int),
        metavar="N",
        help="seeds to run at a time (default: one for each core)",
    )
    add(
        "--faults",
        metavar="KINDS",
        help="inject these, separated by commas: kill, restart, freeze, partition, "
        "cut, or all",
    )
    add(
        "--collective-rules",
        choices=("gloo", "nccl"),
        help="nccl applies NCCL's rules of order to the groups that ask for gloo",
    )
    add("--diagram", metavar="DIR", help="save a failure's sequence diagram here")
    add(
        "--timeout",
        type=positive(float),
        default=60,
        help="real seconds that one seed may take (default: 60)",
    )
    add("script", metavar="SCRIPT", help="the Python script to search")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="its arguments")


def run(arguments: argparse.Namespace) -> int:
    if not os.path.isfile(arguments.script):
        print(f"there is no script at {arguments.script}", file=sys.stderr)
        return _USAGE_ERROR
    if not importlib.util.find_spec("pytest"):
        print(
            "rpcbackends simulate needs pytest, which comes with the `test` extra. In "
            "the project's folder, run: pip install '.[test]'",
            file=sys.stderr,
        )
        return _USAGE_ERROR
    given = vars(arguments)
    request = {
        name: given[name] for name in ("script", "arguments", "nproc", "timeout")
    }
    os.environ["RPCTEST_SCRIPT"] = json.dumps(request)
    options = [
        f"--rpc-{name.replace('_', '-')}={given[name]}"
        for name in _PASSED_ON
        if given[name] is not None
    ]
    search = [sys.executable, "-P", "-m", "rpctest.simulation.scripts"]
    os.execv(sys.executable, [*search, *options])
