"""The simulator's options, on the command line and in the `simulated` mark."""

import argparse
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from rpctest.runtimes import SIMULATED
from rpctest.simulation.choices import FaultKind, Rules

MARK = SIMULATED
MARK_HELP = (
    f"{MARK}(seeds=1, faults=()): run this dist_init test in the simulator alone"
)
_ALL = "all"
_ONLY_SIMULATED = (
    "seeds",
    "first_seed",
    "jobs",
    "faults",
    "collective_rules",
    "check_replay",
    "trace",
    "diagram",
)


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("rpctest-simulation", f"--rpc-backend {SIMULATED}").addoption
    add("--rpc-seeds", type=_count, metavar="N", help="try N seeds of each test")
    add("--rpc-first-seed", type=int, metavar="S", help="start those at S, not at 0")
    add(
        "--rpc-jobs",
        type=functools.partial(_count, noun="jobs"),
        metavar="N",
        help="run N seeds at a time (default: one for each core)",
    )
    add(
        "--rpc-faults",
        type=_parse_faults,
        metavar="KINDS",
        help=f"inject these, separated by commas: {', '.join(FaultKind)}, or {_ALL}",
    )
    add(
        "--rpc-collective-rules",
        type=Rules,
        choices=list(Rules),
        help="nccl applies NCCL's rules of order to the groups that ask for gloo",
    )
    add(
        "--rpc-check-replay",
        action="store_const",
        const=True,
        help="run each seed twice, and fail where the runs part",
    )
    add(
        "--rpc-no-shrink",
        action="store_false",
        dest="rpc_shrink",
        help="report a failing seed without reducing it",
    )
    add("--rpc-trace", type=_folder, metavar="DIR", help="save each seed's events here")
    add(
        "--rpc-diagram",
        type=_folder,
        metavar="DIR",
        help="save a sequence diagram of each failure here, as HTML",
    )


def check_options(config: pytest.Config, simulates: bool) -> None:
    given = [n for n in _ONLY_SIMULATED if config.getoption(f"rpc_{n}") is not None]
    if given and not simulates:
        option = f"--rpc-{given[0].replace('_', '-')}"
        raise pytest.UsageError(f"{option} needs --rpc-backend {SIMULATED}")


def asks_for_a_search(item: pytest.Item) -> bool:
    """Not for a bare mark, as a project may have its own of that name."""
    own = (mark for mark in item.own_markers if mark.name == MARK)
    return any(mark.kwargs.keys() & {"seeds", "faults"} for mark in own)


@dataclass(frozen=True)
class Settings:
    """How one test is searched. The command line overrides its mark."""

    seeds: range
    is_replay: bool  # of one seed that the user has named
    fault_kinds: tuple[FaultKind, ...]
    rules: Rules
    checks_replay: bool
    shrinks: bool
    trace_folder: Path | None
    diagram_folder: Path | None

    @classmethod
    def of(cls, item: pytest.Item) -> "Settings":
        option = item.config.option
        mark = item.get_closest_marker(MARK)
        try:
            count, kinds = _read_mark(*mark.args, **mark.kwargs) if mark else (1, ())
        except (TypeError, argparse.ArgumentTypeError) as error:
            problem = str(error).replace(f"{_read_mark.__name__}()", "it")
            message = f"in the mark {MARK}, {problem}. Its form is {MARK_HELP}"
            raise pytest.fail.Exception(message, pytrace=False) from None
        first, count = option.rpc_first_seed or 0, option.rpc_seeds or count
        if option.rpc_seed is not None:
            first, count = option.rpc_seed, 1
        return cls(
            range(first, first + count),
            option.rpc_seed is not None,
            option.rpc_faults or kinds,
            option.rpc_collective_rules or Rules.GLOO,
            bool(option.rpc_check_replay),
            option.rpc_shrink,
            option.rpc_trace,
            option.rpc_diagram,
        )


def _read_mark(seeds: Any = 1, faults: Any = ()) -> tuple[int, tuple[FaultKind, ...]]:
    kinds = _parse_faults(faults) if isinstance(faults, str) else _kinds(faults)
    return _count(str(seeds)), kinds


def _count(text: str, noun: str = "seeds") -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more {noun}, not {text!r}")
    return int(text)


def _parse_faults(text: str) -> tuple[FaultKind, ...]:
    return _kinds(name.strip().lower() for name in text.split(","))


def _kinds(names: Iterable[str]) -> tuple[FaultKind, ...]:
    names = list(names)
    if unknown := [name for name in names if name not in (_ALL, *FaultKind)]:
        raise argparse.ArgumentTypeError(
            f"unknown fault {unknown[0]!r}; choose from {', '.join(FaultKind)}, {_ALL}"
        )
    return tuple(kind for kind in FaultKind if kind in names or _ALL in names)


def _folder(text: str) -> Path:
    path = Path(text).absolute()
    if not next(place for place in (path, *path.parents) if place.exists()).is_dir():
        raise argparse.ArgumentTypeError(f"cannot make a folder at {text}")
    return path
