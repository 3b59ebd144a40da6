"""Runs one test in one rank, in step with the other ranks."""

import ast
import functools
import inspect
import linecache
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from traceback import walk_tb
from types import TracebackType
from typing import Any, NoReturn

import cloudpickle
import pytest
from _pytest.fixtures import resolve_fixture_function

from rpctest import coverage_relay, messages, sharing
from rpctest.cluster import Cluster, set_current_cluster
from rpctest.collectives.faults import CollectiveFaults
from rpctest.control import Aborted, Control
from rpctest.fixture_effects import apply_settings
from rpctest.imports import when_imported
from rpctest.messages import Gather, Problem, Stage, Verdict
from rpctest.rank import setup
from rpctest.rank.activity import ActivityProbe
from rpctest.rank.debugger import Debugger
from rpctest.rank.examples import Lockstep
from rpctest.rank.problems import problem_of
from rpctest.rank.process import prepare_process
from rpctest.rank.seeds import Generators
from rpctest.rank.torch_process import TorchProcess
from rpctest.rules import Rules
from rpctest.runtimes import Feature, is_rpc_running, runtime_for
from rpctest.server import ABORT_SIGNAL
from rpctest.spec import spec_of
from rpctest.watching.watcher import Watcher


class RankRunner:
    """The pytest plugin of a rank."""

    def __init__(self, config: pytest.Config, generators: Generators) -> None:
        self._config = config
        self._generators = generators

    def before_fork(self, request: messages.StartRank) -> None:
        """Prepare the server to fork that rank."""

    def join(self, request: messages.StartRank, channel: Connection) -> None:
        """Make this process the rank that was asked for."""
        self._request = request
        self._rank = request.rank
        self._files = messages.RunFiles(Path(request.directory))
        self._job: messages.Job = pickle.loads(self._files.job.read_bytes())
        prepare_process(self._config, self._job, self._files, request)
        self._interruptible = False
        signal.signal(ABORT_SIGNAL, self._on_abort_signal)
        # Plugins may have started some, if this rank has started pytest itself.
        earlier = set(threading.enumerate()) - {threading.main_thread()}
        self._probe = ActivityProbe(runtime_for(self._job.backend), earlier)
        self._control = self._connect(channel)
        self._debugger = Debugger(self._rank, self._control)
        self._finished = messages.Finished()
        self._healthy = True
        self._has_exited = False
        self._fixtures_in_force: list[object] = []
        self._exit_code = 0

    def _connect(self, channel: Connection) -> Control:
        return Control(channel, self._answer)

    def _answer(self, question: object) -> object:
        if isinstance(question, messages.Probe):
            return self._probe.activity()
        return self._probe.snapshot()

    def run(self, items: Mapping[str, pytest.Item], errors: Sequence[str]) -> NoReturn:
        item = items.get(self._job.key)
        if isinstance(item, pytest.Function):
            self._run_item(item)
        else:
            summary = (
                "the ranks did not collect this test; test ids and imports "
                "must come out the same in every process"
            )
            self._report(Problem(Verdict.FAILED, "setup", summary, "\n".join(errors)))
        sys.stdout.flush()
        sys.stderr.flush()
        self._control.tell(self._finished)
        os._exit(self._exit_code)

    def _run_item(self, item: pytest.Function) -> None:
        job, control = self._job, self._control
        self._item = item
        self._watcher = Watcher(job.checks)
        self._watcher.open(control.tell)
        # Not the whole key: its path differs from one machine to the next.
        seed = f"{job.seed} {job.key.partition('::')[2]} {job.stage}"
        self._generators.seed(f"{seed} {self._rank} {self._request.restarts}")
        lockstep = Lockstep(self._rank, seed, control, item.obj)
        when_imported("hypothesis.core", lockstep.install)
        self._debugger.install()
        config = job.coverage_config
        measurement = coverage_relay.start(config) if config else None
        # Through the hook, whose wrappers explain assertions and catch warnings.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        if measurement:
            self._finished.coverage = coverage_relay.finish(measurement)
        self._finished.properties = [
            (name, value if isinstance(value, int | float | None) else str(value))
            for name, value in item.user_properties
        ]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Function) -> bool:
        if self._job.torch_test:
            self._run_torch_test()
        else:
            self._run_phases(item)
        return True

    def _run_torch_test(self) -> None:
        self._watcher.watch_files(is_rpc_running)
        self._exit_code = TorchProcess(
            self._item,
            self._job,
            self._rank,
            self._control,
            self._report,
            self._watcher,
        ).run()

    def _run_phases(self, item: pytest.Function) -> None:
        spec = spec_of(item)
        assert spec is not None
        self._spec = spec
        self._rules = Rules(self._watcher.reporter.tell)
        faults = CollectiveFaults(
            self._watcher.intercept,
            lambda: self._control.ask(messages.Kill(self._rank)),
        )
        self._watcher.strike = faults.strike
        self.cluster = Cluster(
            self._rank,
            self._job,
            spec,
            self._files,
            self._control,
            self._request.restarts,
            self._rules,
            faults,
        )
        set_current_cluster(self.cluster)
        threads_before = set(threading.enumerate())
        if self._phase("setup", self._set_up):
            self._phase("call", self._call)
        self._watcher.check_for_rpc()
        if not self._has_exited:
            self._healthy &= self._control.ask(Gather(Stage.BODY_ENDED))
        self._phase("teardown", lambda: self._tear_down(threads_before))
        if Feature.FAULTS in self.cluster.features:
            self._finished.faults = self.cluster.faults.counts()

    def _phase(self, when: Any, action: Callable[[], object]) -> bool:
        call = pytest.CallInfo.from_call(action, when)
        # unittest keeps its errors back until the report is made.
        report = self._item.ihook.pytest_runtest_makereport(item=self._item, call=call)
        error = call.excinfo
        if when == "call" and error and _is_clean_exit(error.value):
            self._has_exited = True
            # torch's tests end so on purpose, and skip nothing.
            if not _is_a_tests_last_statement(error.tb):
                summary = "every rank left the test early, by sys.exit(0)"
                detail = str(report.longrepr).strip()
                self._finished.exit = Problem(Verdict.FAILED, "call", summary, detail)
            return True
        problem = problem_of(self._item, report, error)
        if problem:
            self._report(problem, error.tb if error else None)
        return problem is None

    def _report(self, problem: Problem, traceback: TracebackType | None = None) -> None:
        if traceback and self._job.debug_failures and problem.verdict is Verdict.FAILED:
            self._debugger.post_mortem(traceback, problem.detail)
        self._healthy = False
        self._control.tell(problem)

    def _set_up(self) -> None:
        self._interruptibly(self._item.ihook.pytest_runtest_setup)
        size = self._item.funcargs.get("world_size")
        is_unnamed = self._spec.world_size is None and self._spec.stages is None
        if is_unnamed and isinstance(size, int) and size != self._job.world_size:
            pytest.fail(
                f"the fixture world_size is {size}, but the test has "
                f"{self._job.world_size} ranks: a fixture sets the size only if it "
                f"has params, so pass world_size={size} to dist_init",
                pytrace=False,
            )
        self._watcher.watch_files(self._uses_rpc)
        self._control.ask(Gather(Stage.BODY_STARTS))

    def _uses_rpc(self) -> bool:
        """RPC that `dist_init` has started orders nothing until it carries a call."""
        runtime = runtime_for(self._job.backend)
        if self._spec.setup_rpc:
            return not runtime.is_initialized() or runtime.has_carried_calls()
        return runtime.is_initialized() or is_rpc_running() or self.cluster._starts > 0

    def _call(self) -> None:
        if self._job.debug_rank == self._rank:
            self._item.obj = _stopping_at_entry(self._item.obj, self._debugger)
        self._interruptibly(self._item.ihook.pytest_runtest_call)

    def _tear_down(self, threads_before: set[threading.Thread]) -> None:
        item, instance = self._item, self._item.instance
        item.ihook.pytest_runtest_teardown(item=item, nextitem=None)
        # A unittest class may have a second error to report, such as `tearDown`'s.
        if not self._healthy or self._has_exited or getattr(item, "_excinfo", None):
            return
        # Let go of fixture values and attributes of `self`, as pytest would later.
        item.funcargs.clear()
        getattr(instance, "__dict__", {}).clear()
        self._shut_down(threads_before)

    def _shut_down(self, threads_before: set[threading.Thread]) -> None:
        patience = float(self._config.getini("rpctest_leak_timeout"))
        setup.shut_down(
            self.cluster,
            self._spec,
            self._control,
            self._report,
            threads_before,
            patience,
        )
        self._watcher.finish()
        self._rules.tell_hits()
        setup.end_process_group(self._spec, self._control)

    def _interruptibly(self, hook: Callable[..., object]) -> None:
        self._interruptible = True
        try:
            hook(item=self._item)
        finally:
            self._interruptible = False

    def _on_abort_signal(self, *_: object) -> None:
        __tracebackhide__ = True
        if self._interruptible:
            raise Aborted("it was still running when the test was ended")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Only subtests get here: the rank logs no report of its own.
        if report.failed:
            summary = f"the subtest {report.head_line} failed"
            self._report(Problem(Verdict.FAILED, "call", summary, report.longreprtext))

    def start_cluster(self) -> Cluster:
        """Start what `dist_init` asked for."""
        setup.start(self.cluster, self._spec, self._files, self._item.instance)
        return self.cluster

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> object:
        shared = self._job.shared_fixtures.get(sharing.fixture_key(fixturedef))
        if shared is None or not sharing.is_shared(fixturedef):
            return None
        if not shared.runs_again:
            apply_settings(pickle.loads(shared.settings))
            return sharing.supply(fixturedef, request, pickle.loads(shared.value))
        # The variables of its first run stand, as one may be a random name. It is not
        # torn down: that may undo, outside the process, what later tests need.
        variables = dict(os.environ)
        arguments = {
            name: request.getfixturevalue(name) for name in fixturedef.argnames
        }
        started = resolve_fixture_function(fixturedef, request)(**arguments)
        if inspect.isgenerator(started):
            next(started)
            self._fixtures_in_force.append(started)
        os.environ.update(variables)
        return sharing.supply(fixturedef, request, None)

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str
    ) -> None:
        if when == "runtest":  # the driver has its own from collection
            self._finished.warnings.append(
                (
                    str(warning_message.message),
                    cloudpickle.dumps(warning_message.category),
                    warning_message.filename,
                    warning_message.lineno,
                )
            )


def _is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (0, None)


def _is_a_tests_last_statement(traceback: TracebackType) -> bool:
    """Inside an `if`, a loop or a helper, an exit may have skipped a part of a test."""
    *_, (frame, line) = walk_tb(traceback)
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    return any(
        isinstance(node, ast.FunctionDef)
        and node.name.startswith("test")
        and isinstance(node.body[-1], ast.Expr | ast.Raise)
        and node.body[-1].lineno == line
        for node in ast.walk(ast.parse(source))
    )


def _stopping_at_entry(test: Callable[..., Any], debugger: Debugger) -> Any:
    @functools.wraps(test)
    def run(*args: Any, **kwargs: Any) -> Any:
        return debugger.new().runcall(test, *args, **kwargs)

    return run
