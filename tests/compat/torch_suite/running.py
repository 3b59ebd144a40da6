"""Runs tests, each in its own forked ranks, several at a time."""

import collections
import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
import unittest
from pathlib import Path
from typing import NamedTuple

_SKIP_STATUS = 77
_SECONDS_TO_SHOW_STACKS = 2


class Result(NamedTuple):
    name: str
    outcome: str  # "passed", "failed" or "skipped"
    output: str


def run_all(tests, jobs, seconds_for):
    """Yield each test's result as it ends. `seconds_for(name)` is its time limit."""
    waiting, running = collections.deque(tests.items()), []
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                name, test = waiting.popleft()
                running.append(_Run(name, test, seconds_for(name)))
            soonest = min(run.deadline for run in running)
            multiprocessing.connection.wait(
                [rank.sentinel for run in running for rank in run.unfinished],
                max(soonest - time.monotonic(), 0),
            )
            for run in list(running):
                if (outcome := run.outcome()) is not None:
                    running.remove(run)
                    yield Result(run.name, outcome, run.end())
    finally:
        for run in running:
            run.end()


class _Run:
    def __init__(self, name, test, seconds):
        self.name = name
        self.deadline = time.monotonic() + seconds + _SECONDS_TO_SHOW_STACKS
        self._folder = Path(tempfile.mkdtemp(prefix="torch-suite-"))
        fork = multiprocessing.get_context("fork")
        self._ranks = [
            fork.Process(target=_be_rank, args=(test, rank, self._folder, seconds))
            for rank in range(test.world_size)
        ]
        self.unfinished = self._ranks
        for rank in self._ranks:
            rank.start()

    def outcome(self):
        statuses = {rank: rank.exitcode for rank in self._ranks}
        self.unfinished = [rank for rank in statuses if statuses[rank] is None]
        if set(statuses.values()) - {None, 0, _SKIP_STATUS}:
            return "failed"
        if _SKIP_STATUS in statuses.values():
            return "skipped"
        if not self.unfinished:
            return "passed"
        return "failed" if time.monotonic() >= self.deadline else None

    def end(self):
        """End the ranks, and return what they printed."""
        output = ""
        for number, rank in enumerate(self._ranks):
            status = "stopped" if rank.exitcode is None else f"status {rank.exitcode}"
            rank.kill()
            rank.join()
            rank.close()
            with contextlib.suppress(FileNotFoundError):
                log = (self._folder / f"{number}.log").read_text(errors="replace")
                output += f"--- rank {number} ({status})\n{log}"
        for file in self._folder.iterdir():
            file.unlink()
        self._folder.rmdir()
        return output


def _be_rank(test, rank, folder, seconds):
    from torch.testing._internal import common_distributed, common_utils

    with open(folder / f"{rank}.log", "w") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    faulthandler.dump_traceback_later(seconds, exit=True)
    common_utils.set_rng_seed(1234)
    test.rank, test.file_name = rank, str(folder / "rendezvous")
    skips = [skip.exit_code for skip in common_distributed.TEST_SKIPS.values()]
    status = 1
    try:
        getattr(test, test._testMethodName)()
        status = 0
    except unittest.SkipTest:
        status = _SKIP_STATUS
    except SystemExit as request:
        status = _SKIP_STATUS if request.code in skips else int(bool(request.code))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)  # some tests leave threads that never end
