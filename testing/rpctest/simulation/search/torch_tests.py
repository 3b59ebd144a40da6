"""Searches the tests that were written for torch's harness."""

import multiprocessing
import tempfile
import unittest
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from rpctest import messages
from rpctest.driver.torch_run import TorchRun
from rpctest.driver.torch_tests import TorchTestCall
from rpctest.messages import Problem, TorchTest, Verdict
from rpctest.simulation.conducting.run import SimulatedRun
from rpctest.simulation.search.attempts import SimulatedRankPool
from rpctest.simulation.search.seeds import Means, Search, UncontrolledError
from rpctest.torch_classes import harness


class SimulatedTorchRun(TorchRun, SimulatedRun):
    def play(self) -> None:
        self.start_faults()
        self.join(expects_exits=False)
        if not self.is_over:
            self.blame_unplanned_exits()
        for rank in [] if self.is_over else self.ranks.all:
            exit = self.exits.get(rank.number)
            if exit and exit.skip_reason:
                self._add_problem(
                    rank, Problem(Verdict.SKIPPED, "call", exit.skip_reason)
                )
            elif rank.exit_code and not rank.killed:
                self.blame(rank)


class SimulatedTorchTestCall(TorchTestCall):
    """`setUp` starts no ranks here. Each seed does, after a `setUp` of its own."""

    def __init__(
        self,
        means: Means,
        pool: SimulatedRankPool,
        item: pytest.Function,
        backend: str,
    ) -> None:
        super().__init__(pool, item, backend)
        self._means = means
        self._is_spawned = self._is_used = False

    def _start_processes(self, process_type: type) -> None:
        if process_type is multiprocessing.get_context("spawn").Process:
            self._case.processes, self._is_spawned = [], True
        else:
            super()._start_processes(process_type)

    def _join_processes(self, test: Callable[[], None]) -> None:
        __tracebackhide__ = True
        case = self._case
        if not self._is_spawned:
            return super()._join_processes(test)
        if test in (*case.special_return_code_checks, *case.skip_return_code_checks):
            raise unittest.SkipTest("the simulator does not judge by exit codes")
        self._search(self._set_up_again, case.world_size)

    def _set_up_again(self) -> TorchTest:
        case = self._case
        if self._is_used:
            case.tearDown()
            case.setUp()
        self._is_used = True
        fake_pg = getattr(case, "fake_pg", False)
        return TorchTest(case._current_test_name(), case.file_name, fake_pg=fake_pg)

    def _run_continuous(self, world_size: int) -> None:
        __tracebackhide__ = True
        with tempfile.TemporaryDirectory() as folder:
            file_name = str(Path(folder, "rendezvous"))
            test = TorchTest(self._case.id(), file_name, is_continuous=True)
            self._search(lambda: test, world_size)

    def _search(self, prepare: Callable[[], TorchTest], world_size: int) -> None:
        __tracebackhide__ = True

        def new_jobs() -> Sequence[tuple[str, messages.Job]]:
            return [("", self._job(prepare(), world_size))]

        timeout = harness().get_timeout(self._case.id())
        try:
            Search(self._item, new_jobs, timeout, self._means, SimulatedTorchRun).run()
        except UncontrolledError as error:
            raise error.failure from None
