"""Times a feature in turns with what a user would pick instead."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from rpcbackends._bench.workers import MeasurementError

Timer = Callable[[], float]  # does the work once, and returns its seconds
Row = dict[str, Any]

_UNCHECKED = object()


def timer(work: Callable[[], object], expected: object = _UNCHECKED) -> Timer:
    """Return a timer of `work`, whose result must equal `expected` if that is given."""

    def measure() -> float:
        started = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - started
        if expected is not _UNCHECKED and result != expected:
            raise MeasurementError("a workload gave a wrong result")
        return seconds

    return measure


def compare(
    workload: str,
    ours: Timer,
    beside: str,
    theirs: Timer,
    rounds: int,
    warm: bool = True,
) -> Row:
    """Alternate the two, after a round that does not count if they must be `warm`."""
    pairs = [(ours(), theirs()) for _ in range(warm + rounds)][warm:]
    return row_of(workload, beside, pairs)


def row_of(workload: str, beside: str, pairs: list[tuple[float, float]]) -> Row:
    """Sum up rounds, each of which is our seconds and then the peer's."""
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    return {
        "workload": workload,
        "median_ms": ours * 1e3,
        "beside": beside,
        "its_median_ms": theirs * 1e3,
        "ratio": statistics.median(ratios),
        "lowest": ratios[0],
        "highest": ratios[-1],
    }
