"""What a run of the suite found."""

import enum
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Outcome(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    KNOWN_FAILURE = "known_failure"
    UNSUPPORTED = "unsupported"


class Case(NamedTuple):
    """One cell of the matrix."""

    backend: str
    topic: str
    case: str
    mode: str | None

    @property
    def path(self) -> str:
        return f"{self.topic}/{self.case}"


@dataclass
class Result:
    case: Case
    outcome: Outcome = Outcome.PASSED
    seconds: float = 0
    reason: str = ""  # why it is a known failure, or unsupported
    detail: str = ""  # how it failed


@dataclass
class Report:
    backends: list[str]
    chaos_seed: int | None
    results: list[Result] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # of the run, not of a case
    complete: bool = True  # every case that was selected has run

    @property
    def topics(self) -> list[str]:
        return sorted({result.case.topic for result in self.results})

    def select(self, backend: str, topic: str | None = None) -> list[Result]:
        return [
            result
            for result in self.results
            if result.case.backend == backend and topic in (None, result.case.topic)
        ]


def tally(results: Iterable[Result]) -> str:
    """Count the outcomes, as in "40 passed, 2 known"."""
    counts = Counter(result.outcome for result in results)
    words = {Outcome.FAILED: "FAILED", Outcome.KNOWN_FAILURE: "known"}
    listed = [f"{counts[o]} {words.get(o, o.value)}" for o in Outcome if counts[o]]
    return ", ".join(listed) or "-"
