"""Chooses the seed of a chaos run, and reports what the chaos did."""

import random
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import pytest

from rpctest.counts import attach_counts, attached_counts

SEED = pytest.StashKey[int]()
_PROPERTY_PREFIX = "chaos_"


class ChaosReporter:
    """The pytest plugin of a run that has `--rpc-chaos`."""

    def __init__(self, config: pytest.Config) -> None:
        self._seed = config.stash[SEED] = _choose_seed(config)
        self._counts: Counter[str] = Counter()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["rpc_chaos_seed"] = self._seed

    def pytest_report_header(self) -> str:
        return f"chaos seed: {self._seed}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._counts += attached_counts(report, _PROPERTY_PREFIX)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(describe(self._seed, self._counts))


def _choose_seed(config: pytest.Config) -> int:
    if hasattr(config, "workerinput"):
        return config.workerinput["rpc_chaos_seed"]
    given = config.getoption("rpc_chaos")
    if given == "random":
        return random.SystemRandom().randrange(1_000_000)
    try:
        return int(given)
    except ValueError:
        raise pytest.UsageError(
            f"a chaos seed is an integer or 'random', not {given!r}"
        ) from None


def record(item: pytest.Item, seed: int, counts: Iterable[Mapping[str, int]]) -> str:
    """Attach the ranks' counts to the test, and describe them."""
    total = sum(map(Counter, counts), Counter[str]())
    attach_counts(item, _PROPERTY_PREFIX, total)
    return describe(seed, total)


def advice(seed: int) -> str:
    return (
        f"--rpc-chaos {seed} draws the same faults, but threads and timing differ, so "
        "it may pass. For a failure that replays exactly, search with "
        f"--rpc-backend simulated --rpc-seeds 100 --rpc-chaos {seed}"
    )


def describe(seed: int, counts: Counter[str]) -> str:
    frames = counts["frames"]
    if not frames:
        return f"chaos seed {seed}: no messages were counted"
    faults = {name: n for name, n in sorted(counts.items()) if name != "frames"}
    listed = ", ".join(f"{n} {name}" for name, n in faults.items())
    share = sum(faults.values()) / frames
    return f"chaos seed {seed}: of {frames} messages, {listed} ({share:.1%})"
