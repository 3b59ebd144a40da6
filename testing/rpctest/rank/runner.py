"""Runs one test in one rank, in step with the other ranks."""

import functools
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
import pytest

from rpctest import coverage_relay, messages, sharing
from rpctest.class_style import RpcAgentTestFixture
from rpctest.cluster import Cluster, set_current_cluster
from rpctest.messages import Gather, Problem, Stage, Verdict
from rpctest.rank import leaks
from rpctest.rank.control import THREAD_NAME, Aborted, Control
from rpctest.rank.debugger import Debugger
from rpctest.rank.problems import leak_problem, problem_of
from rpctest.rank.process import ABORT_SIGNAL, prepare_process
from rpctest.rank.stacks import format_threads
from rpctest.runtimes import runtime_for
from rpctest.spec import spec_of


class RankRunner:
    """The pytest plugin of a rank."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def join(self, request: messages.StartRank, channel: Connection) -> None:
        """Make this process the rank that was asked for."""
        self._rank = request.rank
        self._files = messages.RunFiles(Path(request.directory))
        self._job: messages.Job = pickle.loads(self._files.job.read_bytes())
        self._runtime = runtime_for(self._job.backend)
        prepare_process(self._config, self._job, self._files, self._rank)
        self._interruptible = False
        signal.signal(ABORT_SIGNAL, self._on_abort_signal)
        self._control = Control(channel, self._snapshot)
        self._debugger = Debugger(self._rank, self._control)
        self._finished = messages.Finished()
        self._healthy = True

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
        os._exit(0)

    def _run_item(self, item: pytest.Function) -> None:
        spec = spec_of(item)
        assert spec is not None
        self._item, self._spec = item, spec
        self.cluster = Cluster(self._rank, self._job, spec, self._files, self._control)
        set_current_cluster(self.cluster)
        self._debugger.install()
        config = self._job.coverage_config
        measurement = coverage_relay.start(config) if config else None
        # Through the hook, whose wrappers explain assertions and catch warnings.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        if measurement:
            self._finished.coverage = coverage_relay.finish(measurement)
        if self._runtime.supports_faults:
            self._finished.faults = self.cluster.faults.counts()
        self._finished.properties = [
            (name, value if isinstance(value, int | float | None) else str(value))
            for name, value in item.user_properties
        ]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Function) -> bool:
        threads_before = set(threading.enumerate())
        hooks = item.ihook
        if self._phase("setup", self._set_up):
            self._phase("call", self._call)
        self._healthy &= self._control.ask(Gather(Stage.BODY_ENDED))
        self._phase(
            "teardown", lambda: hooks.pytest_runtest_teardown(item=item, nextitem=None)
        )
        if self._healthy:
            self._phase("teardown", lambda: self._shut_down(threads_before))
        return True

    def _phase(self, when: Any, action: Callable[[], object]) -> bool:
        call = pytest.CallInfo.from_call(action, when)
        if call.excinfo is None and when != "call":
            return True
        # unittest keeps its errors back until the report is made.
        report = self._item.ihook.pytest_runtest_makereport(item=self._item, call=call)
        if call.excinfo is None:
            return True
        problem = problem_of(report, call.excinfo)
        if self._job.debug_failures and problem.verdict is Verdict.FAILED:
            self._debugger.post_mortem(call.excinfo.tb, problem.detail)
        self._report(problem)
        return False

    def _report(self, problem: Problem) -> None:
        self._healthy = False
        self._control.tell(problem)

    def _set_up(self) -> None:
        self._interruptibly(self._item.ihook.pytest_runtest_setup)
        self._control.ask(Gather(Stage.BODY_STARTS))

    def _call(self) -> None:
        if self._job.debug_rank == self._rank:
            self._item.obj = _stopping_at_entry(self._item.obj, self._debugger)
        self._interruptibly(self._item.ihook.pytest_runtest_call)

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
        cluster = self.cluster
        if self._spec.setup_process_group:
            import torch.distributed

            torch.distributed.init_process_group(
                "gloo",
                init_method=self._files.rendezvous("process-group"),
                rank=cluster.rank,
                world_size=cluster.world_size,
            )
        if self._spec.setup_rpc:
            instance = self._item.instance
            options = (
                instance.rpc_backend_options
                if isinstance(instance, RpcAgentTestFixture)
                else cluster.rpc_backend_options()
            )
            cluster._start_rpc(
                cluster.name(cluster.rank), cluster.rank, cluster.world_size, options
            )
        return cluster

    def _shut_down(self, threads_before: set[threading.Thread]) -> None:
        spec, runtime = self._spec, self._runtime
        patience = float(self._config.getini("rpctest_leak_timeout"))
        self._drop_test_references()
        if runtime.supports_faults:
            self.cluster.faults.heal()
        survivors = self._control.ask(Gather(Stage.TEARDOWN))
        graceful = spec.clean_shutdown and (
            runtime.shuts_down_without_dead_peers
            or len(survivors) == self._job.world_size
        )
        if graceful and spec.check_leaks:
            found = leaks.leaked_references(runtime, self._control, patience)
            if found:
                self._report(leak_problem(found))
            # Every rank reports its leaks before any ends, and causes errors.
            self._control.ask(Gather(Stage.TEARDOWN))
        if runtime.is_initialized():
            self.cluster.rpc.shutdown(graceful=graceful)
        if spec.setup_process_group:
            import torch.distributed

            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
        if spec.check_leaks:
            ignored = () if graceful else ("rpcbackends-",)
            found = leaks.leaked_threads(threads_before, ignored, patience)
            if found := found + leaks.leaked_processes(patience):
                self._report(leak_problem(found))

    def _drop_test_references(self) -> None:
        """Let go of fixture values and attributes of `self`, as pytest would later."""
        self._item.funcargs.clear()
        getattr(self._item.instance, "__dict__", {}).clear()

    def _snapshot(self) -> messages.Snapshot:
        running = self._runtime.is_initialized()
        return messages.Snapshot(
            self._runtime.describe_calls() if running else [],
            format_threads(t for t in threading.enumerate() if t.name != THREAD_NAME),
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> object:
        packed = self._job.shared_fixtures.get(sharing.fixture_key(fixturedef))
        if packed is None or not sharing.is_shared(fixturedef):
            return None
        return sharing.supply(fixturedef, request, pickle.loads(packed))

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


def _stopping_at_entry(test: Callable[..., Any], debugger: Debugger) -> Any:
    @functools.wraps(test)
    def run(*args: Any, **kwargs: Any) -> Any:
        return debugger.new().runcall(test, *args, **kwargs)

    return run
