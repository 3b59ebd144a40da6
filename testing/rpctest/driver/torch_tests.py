"""Runs tests that were written for torch's harness, on warm ranks.

`setUp`, `tearDown` and fixtures run in the pytest process, as they do there. Only the
starting and the joining of processes is replaced: a rank runs the class's own `_run`,
`run_test` or `_worker_loop`, overridden or not. These keep their meaning:

- Rank 0's exit code decides a skip, or in a continuous test any rank's skip. `skipTest`
  keeps its reason, and `FSDPTest` still skips without GPUs.
- `special_return_code_checks` and `skip_return_code_checks` decide the verdict, signals
  included. Otherwise any rank's uncaught error, SIGSEGV or SIGABRT fails the test.
- The harness sets the seeds, so `--rpc-seed` has no effect.
- The timeout is `DISTRIBUTED_TESTS_DEFAULT_TIMEOUT` (300 s) or `TIMEOUT_OVERRIDE`.
- The environment is as it was when `_spawn_processes` was called, without `RANK`.
  `TORCH_DISTRIBUTED_DEBUG` is read again.
- `self.processes` have `pid`, `exitcode`, `is_alive`, `join`, `terminate` and `kill`.
"""

import contextlib
import functools
import multiprocessing
import signal
import tempfile
import unittest
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from rpctest import torch_classes
from rpctest.driver.pool import RankPool
from rpctest.driver.ranks import Rank
from rpctest.driver.torch_run import TorchRun
from rpctest.messages import Job, TorchTest
from rpctest.torch_classes import Kind, harness

_STOCK_REASON = pytest.StashKey[str]()


class TorchDriver:
    """The pytest plugin of a run that has `--rpc-torch-tests`."""

    def __init__(
        self,
        pool: RankPool | None,
        items: Sequence[pytest.Function],
        backend: str,
        new_call: Callable[..., "TorchTestCall"],
    ) -> None:
        self._new_call = new_call
        self._pool = pool
        self._items = set(items)
        self._backend = backend

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None, None, None]:
        if item not in self._items:
            return (yield)
        if reason := torch_classes.why_stock(item):
            item.stash[_STOCK_REASON] = reason
            return (yield)
        assert self._pool is not None
        test = self._new_call(self._pool, item, self._backend)
        with pytest.MonkeyPatch.context() as patch:
            if torch_classes.kind_of(item) is Kind.CONTINUOUS:
                test.replace_workers(patch)
            else:
                test.replace_processes(patch)
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, Any, pytest.TestReport]:
        report = yield
        if report.when == "teardown" and _STOCK_REASON in item.stash:
            setattr(report, torch_classes.HOW_IT_RAN, item.stash[_STOCK_REASON])
        return report


class TorchTestCall:
    """Stands in for the processes of one test, while pytest calls it."""

    def __init__(self, pool: RankPool, item: pytest.Function, backend: str) -> None:
        self._pool = pool
        self._item = item
        self._case: Any = item.instance
        self._backend = backend
        self._run: TorchRun | None = None

    def replace_processes(self, patch: pytest.MonkeyPatch) -> None:
        patch.setitem(vars(self._case), "_start_processes", self._start_processes)
        patch.setitem(vars(self._case), "_join_processes", self._join_processes)

    def replace_workers(self, patch: pytest.MonkeyPatch) -> None:
        kind = type(self._case)

        def spawn_none(world_size: int) -> None:
            kind.processes, kind.task_queues, kind.completion_queues = [], [], []
            kind.rdvz_file = ""

        # Its attributes, such as the marks of `unittest.skip`, must stay.
        @functools.wraps(self._item.obj)
        def run_on_fresh_ranks() -> None:
            self._run_continuous(kind.world_size)

        patch.setattr(kind, "_spawn_processes", staticmethod(spawn_none))
        patch.setattr(self._item, "_obj", run_on_fresh_ranks)

    def _run_continuous(self, world_size: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            file_name = str(Path(folder, "rendezvous"))
            test = TorchTest(self._case.id(), file_name, is_continuous=True)
            self._join_workers(self._start(test, world_size))

    def _job(self, test: TorchTest, world_size: int) -> Job:
        self._item.stash[_STOCK_REASON] = ""
        return self._pool.job(
            self._item,
            int(world_size),
            backend=self._backend,
            shared_fixtures={},
            torch_test=test,
        )

    def _start(self, test: TorchTest, world_size: int) -> TorchRun:
        job = self._job(test, world_size)
        timeout = harness().get_timeout(self._case.id())
        # Whatever would time out before the test does, torch lets the test catch.
        return self._pool.start(TorchRun, self._item, job, timeout, patience=timeout)

    def _start_processes(self, process_type: type) -> None:
        case = self._case
        if process_type is not multiprocessing.get_context("spawn").Process:
            self._item.stash[_STOCK_REASON] = "it does not spawn its processes"
            type(case)._start_processes(case, process_type)
            return
        if self._run:  # they would share the server with the new ones
            self._run.ranks.close()
        fake_pg = getattr(case, "fake_pg", False)
        test = TorchTest(case._current_test_name(), case.file_name, fake_pg=fake_pg)
        self._run = self._start(test, case.world_size)
        case.processes = [_Process(self._run, rank) for rank in self._run.ranks.all]

    def _join_processes(self, test: Callable[[], None]) -> None:
        __tracebackhide__ = True
        case, run, self._run = self._case, self._run, None
        if run is None:
            reason = "it starts its own processes"
            if not case.processes:
                reason = "setUp started no process, so the test's body did not run"
            self._item.stash.setdefault(_STOCK_REASON, reason)
            type(case)._join_processes(case, test)
            return
        expected = case.special_return_code_checks.get(test, 0)
        expects_exits = bool(expected) or test in case.skip_return_code_checks
        with self._concluding(run):
            with self._pool.guarding(run):
                run.join(expects_exits)
            if not run.is_over and not expects_exits:
                run.blame_unplanned_exits()
            if run.is_over:
                return
            try:
                for rank in run.ranks.all:  # one that left no traceback
                    if rank.exit_code == case.TEST_ERROR_EXIT_CODE:
                        run.blame(rank)
                        return
                case._check_return_codes(test, 0)
            except AssertionError:
                run.blame(run.ranks.all[0], expected)
            except unittest.SkipTest as skip:
                exit = run.exits.get(0)
                given = exit.skip_reason if exit else None
                raise unittest.SkipTest(given or str(skip)) from None

    def _join_workers(self, run: TorchRun) -> None:
        __tracebackhide__ = True
        with self._concluding(run):
            with self._pool.guarding(run):
                run.join(expects_exits=False)
            if run.is_over:
                return
            reasons = [run.exits[rank].skip_reason for rank in sorted(run.exits)]
            if reason := next(filter(None, reasons), None):
                raise unittest.SkipTest(reason)
            for rank in run.ranks.all:
                if rank.exit_code or rank.number not in run.exits:
                    run.blame(rank)

    @contextlib.contextmanager
    def _concluding(self, run: TorchRun) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except unittest.SkipTest:
            self._pool.conclude(self._item, run, "call")
            raise
        if outcome := self._pool.conclude(self._item, run, "call"):
            raise outcome


class _Process:
    """What a test's `setUp` and `tearDown` may ask of one of `self.processes`."""

    def __init__(self, run: TorchRun, rank: Rank) -> None:
        self._run = run
        self._rank = rank
        self.name = f"process {rank.number}"

    @property
    def pid(self) -> int | None:
        self._run.follow(lambda: self._rank.pid is not None)
        return self._rank.pid

    @property
    def exitcode(self) -> int | None:
        self._run.follow(lambda: not self._rank.is_alive, 0.001)
        return self._rank.exit_code

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        self._run.follow(lambda: not self._rank.is_alive, timeout)

    def terminate(self) -> None:
        if self.pid:
            self._rank.signal(signal.SIGTERM)

    def kill(self) -> None:
        if self.pid:
            self._rank.signal(signal.SIGKILL)
