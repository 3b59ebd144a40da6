"""Recognises the classes of torch's multi-process harness, and says how they ran.

A `MultiProcessTestCase` is left to torch if it overrides `_start_processes`,
`_join_processes` or `_check_return_codes`, if it forks, or if it starts no process, in
which case torch passes the test without running it. A `MultiProcContinuousTest` is left
to torch if it overrides `_spawn_processes`, `_ensure_processes_spawned` or
`_worker_run_main_wait`.
"""

import enum
import sys
from collections import Counter
from typing import Any

import pytest

# An attribute of a test's report: "" if it ran on our ranks, or else why it did not.
HOW_IT_RAN = "rpctest_stock_reason"


class Kind(enum.Enum):
    MULTI_PROCESS = "MultiProcessTestCase"
    CONTINUOUS = "MultiProcContinuousTest"


# Our ranks stand in for these, so a class with its own cannot be taken.
_REPLACED = {
    Kind.MULTI_PROCESS: ("_start_processes", "_join_processes", "_check_return_codes"),
    Kind.CONTINUOUS: (
        "_spawn_processes",
        "_ensure_processes_spawned",
        "_worker_run_main_wait",
    ),
}


def harness() -> Any:
    """Return torch's harness, if the tests have imported it."""
    return sys.modules.get("torch.testing._internal.common_distributed")


def kind_of(item: pytest.Function) -> Kind | None:
    for kind in Kind:
        if item.cls and issubclass(item.cls, getattr(harness(), kind.value, ())):
            return kind
    return None


def why_stock(item: pytest.Function) -> str | None:
    """Say why a test must run under torch's own harness, if it must."""
    kind = kind_of(item)
    assert kind is not None
    base = getattr(harness(), kind.value)
    for name in _REPLACED[kind]:
        owner = next((c for c in item.cls.__mro__ if name in vars(c)), None)
        if owner is None:
            return f"this torch's {kind.value} has no {name}"
        if owner is not base:
            return f"{owner.__name__} overrides {name}"
    return None


class Summary:
    """The pytest plugin that runs where the results arrive."""

    def __init__(self) -> None:
        self._taken = 0
        self._stock: Counter[tuple[str, str]] = Counter()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        reason = getattr(report, HOW_IT_RAN, None)
        if reason:
            self._stock[report.nodeid.rpartition("::")[0], reason] += 1
        elif reason is not None:
            self._taken += 1

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("torch's multi-process tests")
        terminalreporter.write_line(f"{self._taken} ran on rpctest's ranks")
        for (name, reason), count in self._stock.items():
            terminalreporter.write_line(
                f"{count} of {name} ran the stock way: {reason}", yellow=True
            )
