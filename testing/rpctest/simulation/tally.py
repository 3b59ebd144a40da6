"""Counts the seeds and faults of a session, as a pass says nothing of either."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import pytest

from rpctest.simulation.choices import Choice, Fault, FaultKind

_PROPERTY_PREFIX = "simulated_"


def of_seed(choices: Iterable[Choice]) -> Counter[str]:
    return Counter(["seeds", *(c.kind for c in choices if isinstance(c, Fault))])


def record(item: pytest.Item, counts: Counter[str]) -> None:
    """Attach the counts to the test, so that they reach xdist's controller too."""
    item.user_properties += [(_PROPERTY_PREFIX + name, n) for name, n in counts.items()]


class Summary:
    """The pytest plugin that prints the sums."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown":
            for name, value in report.user_properties:
                if name.startswith(_PROPERTY_PREFIX) and isinstance(value, int):
                    self._counts[name.removeprefix(_PROPERTY_PREFIX)] += value

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = self._counts
        if seeds := counts["seeds"]:
            faults = ", ".join(f"{counts[k]} {k}" for k in FaultKind if counts[k])
            terminalreporter.write_line(
                f"seeds simulated: {seeds}; faults injected: {faults or 'none'}"
            )
