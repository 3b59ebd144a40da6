"""Counts the seeds and faults of a session, as a pass says nothing of either."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import pytest

from rpctest.counts import attach_counts, attached_counts
from rpctest.simulation.choices import Choice, Fault, FaultKind

_PROPERTY_PREFIX = "simulated_"


def of_seed(choices: Iterable[Choice]) -> Counter[str]:
    return Counter(["seeds", *(c.kind for c in choices if isinstance(c, Fault))])


def record(item: pytest.Item, counts: Counter[str]) -> None:
    attach_counts(item, _PROPERTY_PREFIX, counts)


class Summary:
    """The pytest plugin that prints the sums."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._counts += attached_counts(report, _PROPERTY_PREFIX)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = self._counts
        if seeds := counts["seeds"]:
            faults = ", ".join(f"{counts[k]} {k}" for k in FaultKind if counts[k])
            terminalreporter.write_line(
                f"seeds simulated: {seeds}; faults injected: {faults or 'none'}"
            )
