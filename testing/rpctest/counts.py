"""Sums counts over a session's tests, also those that xdist's workers ran.

A count travels as a property of its test, under a prefix that says whose it is.
"""

from collections import Counter
from collections.abc import Mapping

import pytest


def attach_counts(item: pytest.Item, prefix: str, counts: Mapping[str, int]) -> None:
    item.user_properties += [(prefix + name, n) for name, n in counts.items()]


def attached_counts(report: pytest.TestReport, prefix: str) -> Counter[str]:
    """Return a test's counts, from the last of its reports."""
    counts: Counter[str] = Counter()
    if report.when == "teardown":
        for name, value in report.user_properties:
            # Any test may record a property, and pytest takes any object as its name.
            if str(name).startswith(prefix) and isinstance(value, int):
                counts[str(name).removeprefix(prefix)] += value
    return counts
