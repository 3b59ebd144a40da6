"""Runs a test once, under a plan."""

import dataclasses
import functools
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pytest

from rpctest import messages
from rpctest.checks.judge import Judge
from rpctest.driver import report
from rpctest.driver.pool import RankPool
from rpctest.driver.terminal import converse
from rpctest.messages import Verdict
from rpctest.runtimes import SIMULATED
from rpctest.simulation.choices import Choice, Plan
from rpctest.simulation.conducting.conductor import Conductor
from rpctest.simulation.conducting.run import SimulatedRun
from rpctest.simulation.conducting.trace import Event, Topic
from rpctest.simulation.turns import Made


class Trial(NamedTuple):
    """A test, ready to be run under any plan."""

    run_type: type[SimulatedRun]
    jobs: Sequence[tuple[str, messages.Job]]  # its stages, with their titles
    timeout: float
    folder: Path | None  # its `tmp_path`


@dataclass
class Attempt:
    plan: Plan
    stages: list[list[Event]] = field(default_factory=list)  # up to any failure
    outcome: BaseException | None = None
    symptom: object = None  # equal for runs that fail in the same way
    uncontrolled: str | None = None
    is_repeatable: bool = True  # not if real time or the user had a part in it
    sections: list[tuple[str, str, str]] = field(default_factory=list)
    results: list[messages.Finished] = field(default_factory=list)
    shared_file: str | None = None  # one that it changed, and that other seeds can see
    seconds: float = 0  # real ones
    memory: int = 0  # in bytes, of its ranks and their server

    @property
    def has_failed(self) -> bool:
        return self.symptom is not None

    @property
    def choices(self) -> list[Choice]:
        return [e.choice for events in self.stages for e in events if e.choice]

    @property
    def threads(self) -> dict[Choice, str]:
        """The name of the thread that each switch set aside."""
        subjects = (event.subject for events in self.stages for event in events)
        return {s.choice: s.thread for s in subjects if isinstance(s, Made)}

    @property
    def trace(self) -> list[str]:
        # A failure's own words may quote an address or a temporary path.
        return [
            f"rank {event.rank} fails" if event.topic is Topic.FAILURE else str(event)
            for events in self.stages
            for event in events
        ]


class SimulatedRankPool(RankPool):
    """Its server is apart from the real backends', as it replaces Python's locks."""

    runner = "rpctest.simulation.rank.runner:SimulatedRunner"
    is_exact = False

    def __init__(
        self, config: pytest.Config, files: Iterable[Path], needs_torch: bool
    ) -> None:
        super().__init__(config, files, [SIMULATED] if needs_torch else [])

    def hash_seeds(self) -> list[str]:
        return ["0"]

    def close(self) -> None:
        self._launcher.close()

    def attempt(self, trial: Trial, plan: Plan, is_shown: bool) -> Attempt:
        """Run the test's jobs in turn. Only one that `is_shown` gets the terminal."""
        run_type, jobs, timeout, folder = trial
        attempt, started = Attempt(plan), time.monotonic()
        for stage, (title, job) in enumerate(jobs):
            job = dataclasses.replace(job, seed=plan.seed, coverage_config=None)
            if not is_shown:
                job = dataclasses.replace(job, debug_rank=None, debug_failures=False)
            talk = functools.partial(converse, self._config) if is_shown else _go_on
            launcher, is_last = self.ready_launcher(), stage == len(jobs) - 1
            conductor = Conductor(launcher, plan, stage, is_last, timeout, talk)
            judge = Judge(job.world_size, job.checks, timeout, conductor.clock)
            run = run_type(conductor, judge, timeout, talk)
            try:
                with self.guarding(run):
                    capture = self._is_capturing or not is_shown
                    conductor.start(self.with_rendezvous(job, conductor), capture)
                    run.play()
                _add(attempt, run, title)
                own = filter(None, [folder, launcher.directory])
                attempt.shared_file = attempt.shared_file or _shared(conductor, own)
            finally:
                conductor.close()
            if attempt.outcome:
                break
        attempt.seconds = time.monotonic() - started
        return attempt


def _go_on(prompt: messages.Prompt) -> str:
    return "continue\n"


def _add(attempt: Attempt, run: SimulatedRun, title: str) -> None:
    conductor = run.conductor
    events = conductor.timeline.events
    ends = (n + 1 for n, event in enumerate(events) if event.topic is Topic.FAILURE)
    attempt.stages.append(events[: next(ends, None)])
    footer = f"This was {title}." if title else ""
    attempt.outcome = report.outcome(run.problems, run.hang, run.collectives, footer)
    if type(attempt.outcome) is pytest.fail.Exception:
        attempt.symptom = len(attempt.stages), _symptom(run)
    if footprints := conductor.footprints:
        memory = footprints[0].inherited + sum(each.added for each in footprints)
        attempt.memory = max(attempt.memory, memory)
    attempt.uncontrolled = run.uncontrolled
    if run.ran_out_of_time or run.uncontrolled or conductor.processes.was_debugged:
        attempt.is_repeatable = False
    attempt.results += [run.finished[rank] for rank in sorted(run.finished)]
    for rank in conductor.all:
        section = ", ".join(filter(None, ["call", title, f"rank {rank.number}"]))
        for kind in ("stdout", "stderr", "log"):
            attempt.sections.append((section, kind, conductor.read(rank.number, kind)))


def _shared(conductor: Conductor, own_folders: Iterable[Path]) -> str | None:
    changes = conductor.file_changes
    own = [*map(str, own_folders), *(c.path for c in changes if c.is_temporary)]
    starts = tuple(os.path.join(os.path.realpath(place), "") for place in own)
    return next((c.path for c in changes if not f"{c.path}/".startswith(starts)), None)


def _symptom(run: SimulatedRun) -> object:
    if run.hang:
        return run.hang.phase, run.hang.is_deadlock
    problems = (found.problem for found in run.problems)
    failures = (p for p in problems if p.verdict in (Verdict.FAILED, Verdict.CRASHED))
    return next(((p.verdict, p.phase, p.location) for p in failures), "other")
