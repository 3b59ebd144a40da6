"""Reduces a failing run to the fewest choices that still fail in the same way."""

import dataclasses
import time
from collections.abc import Callable, Sequence

from rpctest.simulation.choices import (
    Choice,
    Collect,
    Delay,
    Fault,
    Liberty,
    Plan,
    Switch,
)
from rpctest.simulation.search.attempts import Attempt

_MOST_RUNS = 400


class _OutOfBudgetError(Exception):
    pass


class Shrinker:
    """`smallest` always fails as `failure` did."""

    def __init__(
        self, failure: Attempt, run: Callable[[Plan], Attempt], seconds: float
    ) -> None:
        self.smallest = failure
        self.runs = 0
        self.is_minimal = False
        self._run = run
        self._deadline = time.monotonic() + seconds
        self._tried: set[tuple[Choice, ...]] = set()

    def shrink(self) -> None:
        try:
            if not self._try([]):
                self._drop_whole_kinds()
                self._drop_chunks()
            self.is_minimal = True
        except _OutOfBudgetError:
            return

    def _drop_whole_kinds(self) -> None:
        for kind in (Fault, Collect, Switch, Delay, Liberty):
            self._try([c for c in self.smallest.choices if not isinstance(c, kind)])
        for size in (2, 8):  # most failures need only what came shortly before
            choices = self.smallest.choices
            self._try(choices[len(choices) - len(choices) // size :])

    def _drop_chunks(self) -> None:
        """Delta debugging: drop or merge ever smaller chunks, until none can go."""
        size = len(self.smallest.choices)
        has_shrunk = True
        while size > 1 or has_shrunk:
            size = max(min(size, len(self.smallest.choices)) // 2, 1)
            has_shrunk, start = False, 0
            while start < len(choices := self.smallest.choices):
                before, after = choices[:start], choices[start + size :]
                merged = self._merged(choices[start : start + size + 1])
                if self._try(before + after) or self._try(before + merged + after[1:]):
                    has_shrunk = True
                else:
                    start += size

    def _merged(self, chunk: Sequence[Choice]) -> list[Choice]:
        """Join each thread's pauses into its last one.

        A loop that polls makes as many rounds as it has time for, and a later choice
        names its round. So a pause that matters only by its length cannot just go.
        """
        threads = self.smallest.threads
        pauses: dict[object, Switch] = {}
        for choice in chunk:
            if isinstance(choice, Switch) and choice.pause:
                earlier = pauses.get(thread := (choice.process, threads[choice]))
                total = choice.pause + (earlier.pause if earlier else 0)
                pauses[thread] = choice._replace(pause=total)
        return [*(c for c in chunk if not isinstance(c, Switch)), *pauses.values()]

    def _try(self, choices: Sequence[Choice]) -> bool:
        script = tuple(choices)
        if script in self._tried or len(script) >= len(self.smallest.choices):
            return False
        if self.runs >= _MOST_RUNS or time.monotonic() > self._deadline:
            raise _OutOfBudgetError
        self._tried.add(script)
        self.runs += 1
        attempt = self._run(dataclasses.replace(self.smallest.plan, script=script))
        if attempt.symptom != self.smallest.symptom or not attempt.is_repeatable:
            return False
        self.smallest = attempt
        return True
