"""Tries the seeds of one test, and explains the first that fails."""

import hashlib
import itertools
import os
import re
import shlex
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pytest

from rpctest import messages
from rpctest.driver import chaos
from rpctest.driver.pool import relay
from rpctest.runtimes import SIMULATED
from rpctest.simulation import tally
from rpctest.simulation.choices import Plan, Rules
from rpctest.simulation.conducting.run import SimulatedRun
from rpctest.simulation.conducting.trace import first_difference
from rpctest.simulation.options import Settings
from rpctest.simulation.search import diagram, story
from rpctest.simulation.search.attempts import (
    Attempt,
    SimulatedRankPool,
    Trial,
)
from rpctest.simulation.search.coverage import Coverage
from rpctest.simulation.search.crew import Crew
from rpctest.simulation.search.folders import FolderSnapshot
from rpctest.simulation.search.scouts import Errand
from rpctest.simulation.search.shrinking import Shrinker
from rpctest.simulation.strategies import strategy_of

# Another plugin may set this on a test, to write its command with the given options.
COMMAND = pytest.StashKey[Callable[[list[str]], str]]()
_SHRINKING_SECONDS = 120
_UNOWNED = (
    "Something that the seed does not own has reached the test: a process id, a "
    "temporary path, the date, an object's address, or what an earlier run left behind."
)


class UncontrolledError(Exception):
    """The test needs something that the simulator cannot control."""

    def __init__(self, reason: str, failure: BaseException) -> None:
        super().__init__(reason)
        self.failure = failure


class Means(NamedTuple):
    """What all the searches of a session run their seeds with."""

    pool: SimulatedRankPool
    other_pool: Callable[[], SimulatedRankPool]
    crew: Crew


class Search:
    """`new_jobs` makes ready for a run, and returns its stages with their titles.

    Seeds that run side by side change no file but their own, and share one such call.
    """

    def __init__(
        self,
        item: pytest.Function,
        new_jobs: Callable[[], Sequence[tuple[str, messages.Job]]],
        timeout: float,
        means: Means,
        run_type: type[SimulatedRun],
    ) -> None:
        self._item = item
        self._new_jobs = new_jobs
        self._run_type = run_type
        self._timeout = timeout
        self._pool, self._other_pool, self._crew = means
        self._folder = FolderSnapshot.of(item)
        self._settings = Settings.of(item)

    def run(self) -> None:
        """Raise what pytest should report, unless that is a pass."""
        settings, has_passed = self._settings, False
        counts: Counter[str] = Counter()
        coverage = Coverage(settings)
        for attempt in self._attempts(coverage):
            counts += tally.of_seed(attempt.choices)
            coverage.add(attempt.choices)
            self._save_trace(attempt, "txt")
            if attempt.has_failed:
                break
            if settings.checks_replay and attempt.is_repeatable:
                self._check_replay(attempt)
            # A skip that depends on the schedule must not end the search.
            if attempt.outcome and attempt.plan.seed == settings.seeds[0]:
                break
            has_passed = True
        tally.record(self._item, counts)
        notes = self._report(attempt)
        if attempt.uncontrolled and attempt.outcome:
            raise UncontrolledError(attempt.uncontrolled, attempt.outcome)
        if attempt.has_failed:
            parts = [str(attempt.outcome), self._explain(attempt), *notes]
            pytest.fail("\n\n".join(parts), pytrace=False)
        if attempt.outcome and not has_passed:
            raise attempt.outcome
        if gap := coverage.gap():
            pytest.fail(gap, pytrace=False)

    def _attempts(self, coverage: Coverage) -> Iterator[Attempt]:
        """Yield the run of each seed, in their order, wherever it took place."""
        plans = deque(map(self._plan, self._settings.seeds))
        yield (first := self._attempt(plans.popleft(), is_shown=True))
        sharer = first if first.shared_file else None
        if not sharer and (scouts := self._crew.muster(first, len(plans))):
            keeps_events = self._settings.trace_folder is not None
            errand = Errand(self._trial, self._folder, dict(os.environ), keeps_events)
            for attempt in self._crew.spread(list(plans), scouts, errand, self._rerun):
                if attempt.shared_file:
                    sharer = attempt
                else:
                    plans.popleft()
                    yield attempt
        if sharer and plans and self._crew.has_scouts:
            tally.record_shared_file(self._item, str(sharer.shared_file))
        for plan in itertools.chain(plans, map(self._plan, coverage.extra_seeds())):
            yield self._attempt(plan, is_shown=True)

    def _plan(self, seed: int) -> Plan:
        return Plan(seed, self._settings.fault_kinds, rules=self._settings.rules)

    def _attempt(
        self, plan: Plan, is_shown: bool = False, pool: SimulatedRankPool | None = None
    ) -> Attempt:
        self._jobs = self._new_jobs()
        self._folder.restore()
        return (pool or self._pool).attempt(self._trial, plan, is_shown)

    def _rerun(self, plan: Plan) -> Attempt:
        self._folder.restore()
        return self._pool.attempt(self._trial, plan, is_shown=True)

    @property
    def _trial(self) -> Trial:
        return Trial(self._run_type, self._jobs, self._timeout, self._folder.path)

    def _report(self, attempt: Attempt) -> list[str]:
        for section in attempt.sections:
            self._item.add_report_section(*section)
        relay(self._item, attempt.results)
        if (seed := self._pool.chaos_seed) is None:
            return []
        counts = (result.faults for result in attempt.results)
        return [chaos.record(self._item, seed, counts)]

    def _check_replay(self, attempt: Attempt) -> None:
        # From another server, whose objects are at other addresses.
        again = self._attempt(attempt.plan, pool=self._other_pool())
        if where := first_difference(attempt.trace, again.trace):
            seed = attempt.plan.seed
            pytest.fail(
                f"two runs of seed {seed} part {where}\n\n{_UNOWNED}\n\n"
                f"Check it again with: {self._command(seed)} --rpc-check-replay",
                pytrace=False,
            )

    def _explain(self, failure: Attempt) -> str:
        seed, shown = failure.plan.seed, failure
        heading = f"Seed {seed} ({strategy_of(seed)}) fails"
        if self._settings.shrinks and failure.is_repeatable:
            shown, remark = self._shrink(failure)
            heading += remark
        else:
            heading += f", with {story.count(failure.choices)}:"
        lines = [heading, *story.tell_stages(shown.stages, [t for t, _ in self._jobs])]
        lines += ["", f"Replay it with: {self._command(seed)}"]
        if folder := self._settings.diagram_folder:
            path = self._draw(folder, shown, "\n".join(lines))
            lines.append(f"Its diagram is in {path}")
        return "\n".join(lines)

    def _shrink(self, failure: Attempt) -> tuple[Attempt, str]:
        # Only a run that repeats can be shrunk, and the user must know if it does not.
        again = self._attempt(failure.plan)
        if again.symptom != failure.symptom:
            where = first_difference(failure.trace, again.trace) or "at their end"
            return failure, f", but not twice. The runs part {where}\n{_UNOWNED}\n"
        shrinker = Shrinker(failure, self._attempt, _SHRINKING_SECONDS)
        shrinker.shrink()
        smallest = shrinker.smallest
        self._save_trace(smallest, "shrunk.txt")
        needs = "It needs" if shrinker.is_minimal else "Shrinking stopped early, at"
        counts = f"{story.count(smallest.choices)}, of {len(failure.choices)} choices"
        return smallest, f". {needs} {counts}:"

    def _command(self, seed: int) -> str:
        config = self._item.config
        path = os.path.relpath(self._item.path, config.invocation_params.dir)
        test = f"{path}::{self._item.nodeid.partition('::')[2]}"
        words = [f"--rpc-seed {seed}"]
        if kinds := self._settings.fault_kinds:
            words.append(f"--rpc-faults {','.join(kinds)}")
        if self._settings.rules is not Rules.GLOO:
            words.append(f"--rpc-collective-rules {self._settings.rules}")
        if config.getoption("rpc_torch_tests"):
            words.append("--rpc-torch-tests")
        if self._pool.chaos_seed is not None:
            words.append(f"--rpc-chaos {self._pool.chaos_seed}")
        if COMMAND in self._item.stash:
            return self._item.stash[COMMAND](words)
        return " ".join(
            [f"pytest {shlex.quote(test)} --rpc-backend {SIMULATED}", *words]
        )

    def _draw(self, folder: Path, attempt: Attempt, summary: str) -> Path:
        stages = story.stages_to_tell(attempt.stages, [t for t, _ in self._jobs])
        page = diagram.as_html(self._item.nodeid, summary, stages)
        return self._save(folder, attempt.plan.seed, "html", page)

    def _save_trace(self, attempt: Attempt, suffix: str) -> None:
        if folder := self._settings.trace_folder:
            lines = "".join(f"{line}\n" for line in attempt.trace)
            self._save(folder, attempt.plan.seed, suffix, lines)

    def _save(self, folder: Path, seed: int, suffix: str, text: str) -> Path:
        name = re.sub(r"[^\w.-]+", "_", self._item.name, flags=re.ASCII).strip("_")
        digest = hashlib.sha256(self._item.nodeid.encode()).hexdigest()[:6]
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{name[:120]}-{digest}-seed-{seed}.{suffix}"
        path.write_text(text, "utf-8", errors="backslashreplace")
        return path
