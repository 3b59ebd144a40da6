"""Processes that run seeds for the pytest process, each with a server of its own."""

import contextlib
import dataclasses
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

import pytest

from rpctest.driver import report
from rpctest.driver.launcher import channel_pair
from rpctest.simulation.choices import Plan
from rpctest.simulation.conducting.trace import Topic
from rpctest.simulation.search.attempts import Attempt, SimulatedRankPool, Trial
from rpctest.simulation.search.folders import TMP_PATH, FolderSnapshot

# pytest's outcomes cannot be pickled.
_OUTCOMES: dict[str, Callable[[str], BaseException]] = {
    "Failed": lambda text: pytest.fail.Exception(text, pytrace=False),
    "XFailed": pytest.xfail.Exception,
    "Skipped": report.skip,
}


class Errand(NamedTuple):
    """The test that the next plans are for."""

    trial: Trial
    folder: FolderSnapshot
    environment: dict[str, str]
    keeps_events: bool  # of the seeds that pass


class _Report(NamedTuple):
    attempt: Attempt
    outcome: tuple[str, str] | None


class Scout:
    """Forked before any fixture is set up, so that it holds nothing of one.

    It costs next to nothing until it is woken. Then it gets an `Errand`, plans, and a
    None that cancels those that it has not begun, and which it sends back.
    """

    def __init__(
        self, new_pool: Callable[[], SimulatedRankPool], earlier: Sequence["Scout"]
    ) -> None:
        self.channel, theirs = channel_pair()
        self.is_awake = self.is_ready = False
        self.seeds: list[int] = []  # that it has yet to report on
        with theirs, warnings.catch_warnings(action="ignore"):  # of plugins' threads
            self._pid = os.fork()
            if self._pid == 0:
                for scout in (self, *earlier):
                    scout.channel.close()
                _serve(Connection(theirs.detach()), new_pool)

    def wake(self) -> None:
        if not self.is_awake:
            self.is_awake = True
            self._send(None)

    def check_if_ready(self, waits: bool) -> bool:
        if self.is_awake and not self.is_ready and (waits or self.channel.poll()):
            self._receive()
            self.is_ready = True
        return self.is_ready

    def brief(self, errand: Errand) -> None:
        self._send(errand)

    def give(self, plan: Plan) -> None:
        self.seeds.append(plan.seed)
        self._send(plan)

    def take(self) -> Attempt | None:
        if (found := self._receive()) is None:
            self.seeds.clear()
            return None
        attempt, outcome = found
        self.seeds.remove(attempt.plan.seed)
        attempt.outcome = _OUTCOMES[outcome[0]](outcome[1]) if outcome else None
        return attempt

    def recall(self) -> None:
        """End the errand. `take` returns None once the scout is at rest."""
        self._send(None)

    def close(self) -> None:
        if not self.channel.closed:
            os.kill(self._pid, signal.SIGTERM)
            self.channel.close()
            with contextlib.suppress(ChildProcessError):  # a test may reap any child
                os.waitpid(self._pid, 0)

    def _send(self, message: Errand | Plan | None) -> None:
        with contextlib.suppress(ConnectionError):  # the next `_receive` says why
            self.channel.send(message)

    def _receive(self) -> _Report | None:
        try:
            message = self.channel.recv()
        except (EOFError, ConnectionError):
            message = "It ended without a word, perhaps for lack of memory."
        if isinstance(message, str):
            heading = "a process that runs seeds failed. --rpc-jobs 1 does without them"
            pytest.fail(f"{heading}\n\n{message}", pytrace=False)
        return message


def _serve(channel: Connection, new_pool: Callable[[], SimulatedRankPool]) -> NoReturn:
    pool = None

    def end(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            if pool:
                pool.close()
        finally:
            os._exit(0)

    try:
        os.setsid()  # Ctrl-C is for pytest, which then ends its scouts
        signal.signal(signal.SIGTERM, end)
        sys.settrace(None)
        if torch := sys.modules.get("torch"):  # a pool of threads survives no fork
            torch.set_num_threads(1)
        channel.recv()
        pool = new_pool()
        pool.ready_launcher()
        channel.send(None)
        while True:
            _run_errand(channel, pool)
    except BaseException:
        with contextlib.suppress(OSError):  # pytest has gone
            channel.send(traceback.format_exc())
    finally:
        end()


def _run_errand(channel: Connection, pool: SimulatedRankPool) -> None:
    trial, pytests_folder, environment, keeps_events = channel.recv()
    os.environ.clear()
    os.environ.update(environment)
    plans: list[Plan] = []
    with pytests_folder.beside() as folder:
        trial = _moved_to(folder.path, trial) if folder.path else trial
        while True:
            while not plans or channel.poll():
                if (plan := channel.recv()) is None:
                    break
                plans.append(plan)
            if plan is None:
                break
            folder.restore()
            attempt = pool.attempt(trial, plans.pop(0), is_shown=False)
            if attempt.has_failed:
                plans.clear()  # they are later seeds
            elif not keeps_events:
                attempt.stages = [
                    [event for event in events if event.topic is Topic.FAULT]
                    for events in attempt.stages
                ]
            error, attempt.outcome = attempt.outcome, None
            outcome = (type(error).__name__, str(error)) if error else None
            channel.send(_Report(attempt, outcome))
    channel.send(None)


def _moved_to(folder: Path, trial: Trial) -> Trial:
    jobs = []
    for title, job in trial.jobs:
        fixtures = dict(job.shared_fixtures)
        fixtures[TMP_PATH] = fixtures[TMP_PATH]._replace(value=pickle.dumps(folder))
        jobs.append((title, dataclasses.replace(job, shared_fixtures=fixtures)))
    return trial._replace(jobs=jobs, folder=folder)
