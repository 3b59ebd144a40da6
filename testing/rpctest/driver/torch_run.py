"""A run whose verdict is its ranks' exit codes, as under torch's harness."""

import signal
from collections.abc import Callable
from typing import Any

from rpctest import messages
from rpctest.checks.events import Timed
from rpctest.driver.ranks import Rank
from rpctest.driver.run import TestRun
from rpctest.messages import Problem, Stage, Verdict

_FAULT_SIGNALS = (
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
)
_EXIT_SECONDS = 2


class TorchRun(TestRun):
    is_seeded = False  # the harness seeds each test itself

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.exits: dict[int, messages.Exiting] = {}
        self._phase = "call"
        self._expects_exits = False

    def join(self, expects_exits: bool) -> None:
        """Wait for the ranks. With `expects_exits`, the test means some to die."""
        self._expects_exits = expects_exits
        self._advance(lambda: not self.ranks.alive)
        if not expects_exits and not any(rank.exit_code for rank in self.ranks.all):
            self._conclude_checks()

    def follow(self, done: Callable[[], bool], seconds: float | None = None) -> None:
        """Keep up with the ranks, before `join`, until `done` or for `seconds`."""
        self._wait(done, self._timeout if seconds is None else seconds)

    def blame_unplanned_exits(self) -> None:
        """Fail for a crash that torch overlooks, as it judges by rank 0 alone."""
        planned = [exit for exit in self.exits.values() if not exit.uncaught]
        has_skipped = any(exit.code for exit in planned)
        for rank in self.ranks.all:
            exit = self.exits.get(rank.number)
            is_fault = -(rank.exit_code or 0) in _FAULT_SIGNALS
            if is_fault or (exit and exit.uncaught and not has_skipped):
                self.blame(rank)

    def blame(self, rank: Rank, expected: int = 0) -> None:
        """Report how `rank` exited."""
        assert rank.exit_code is not None
        if any(found.rank == rank.number for found in self.problems):
            return
        exit = self.exits.get(rank.number)
        problem = self._crash_of(rank, rank.exit_code)
        if exit and exit.uncaught:
            problem = exit.uncaught
        elif exit:
            summary = f"exited with code {exit.code}"
            problem = Problem(Verdict.FAILED, "call", summary)
        if expected:
            summary = f"{problem.summary}; the test expects exit code {expected}"
            problem = problem._replace(summary=summary)
        self._add_problem(rank, problem)

    def _handle(self, rank: Rank, event: object) -> None:
        if isinstance(event, messages.Exiting):
            self.exits[rank.number] = event
        elif self._expects_exits and isinstance(event, Timed):
            return
        super()._handle(rank, event)

    def _handle_exit(self, rank: Rank, code: int) -> None:
        if not rank.killed:
            self._ledger.settle(rank.number)
        # Its peers would fail on the closed sockets, and be blamed.
        if -code in _FAULT_SIGNALS and not self._expects_exits:
            self.blame(rank)
        elif code and not self.is_over:
            self._judge.lose(rank.number)

    def _answer_waiters(self) -> None:
        super()._answer_waiters()
        if not self._still_in_body():
            self._barriers.release(self._barriers.at(Stage.BODY_ENDED))

    def _end_bodies(self, grace: float) -> None:
        # No signal first: the harness has no teardown in a rank, and takes the signal.
        self._wait(lambda: not self._still_in_body(), grace)
        self._ending = True
        reason = "it was still running when the test was ended"
        for rank in self._still_in_body():
            rank.kill()
            self._add_problem(rank, Problem(Verdict.ABORTED, "call", reason))
        self._answer_waiters()
        self._wait(lambda: not self.ranks.alive, _EXIT_SECONDS)
        for rank in self.ranks.alive:
            rank.kill()
