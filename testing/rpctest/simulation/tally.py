"""Counts the seeds and faults of a session, as a pass says nothing of either."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import pytest

from rpctest.counts import attach_counts, attached_counts
from rpctest.simulation.choices import Choice, Fault, FaultKind

_PROPERTY_PREFIX = "simulated_"
_SHARED_FILE = "shared_by_seeds"


def of_seed(choices: Iterable[Choice]) -> Counter[str]:
    return Counter(["seeds", *(c.kind for c in choices if isinstance(c, Fault))])


def record(item: pytest.Item, counts: Counter[str]) -> None:
    attach_counts(item, _PROPERTY_PREFIX, counts)


def record_shared_file(item: pytest.Item, path: str) -> None:
    item.user_properties.append((_SHARED_FILE, path))


class Summary:
    """The pytest plugin that prints the sums."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._shared_files: dict[str, object] = {}  # by test

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._counts += attached_counts(report, _PROPERTY_PREFIX)
        for name, path in report.user_properties:
            if name == _SHARED_FILE:
                self._shared_files[report.nodeid] = path

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = self._counts
        if seeds := counts["seeds"]:
            faults = ", ".join(f"{counts[k]} {k}" for k in FaultKind if counts[k])
            terminalreporter.write_line(
                f"seeds simulated: {seeds}; "
                f"faults injected by the search: {faults or 'none'}"
            )
        if paths := list(self._shared_files.values()):
            terminalreporter.write_line(
                f"searches that ran on one core: {len(paths)}, as their seeds change "
                f"files outside their own temporary folder, such as {paths[0]}"
            )
