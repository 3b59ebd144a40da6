"""`--rpc-check-children`: a test fails for a finding in the ranks that it started."""

import signal
import threading
from collections.abc import Generator
from typing import Any

import pytest

from rpctest.checks import Check
from rpctest.children import agent
from rpctest.children.monitor import Monitor
from rpctest.server import ABORT_SIGNAL
from rpctest.settings import checks_of, checks_of_run


class ChildrenChecker:
    """The pytest plugin. A finding goes to the phase of a test in which it comes.

    One that comes outside any test, as when a pool ends, fails the session.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._monitor = Monitor(checks_of_run(config), self._interrupt)
        self._is_in_a_test = False
        self._late: list[str] = []
        self._ranks_of_workers = 0
        patch = pytest.MonkeyPatch()
        for name, value in self._monitor.environment.items():
            patch.setenv(name, value)
        agent.install()  # for forked children, which start no interpreter
        config.add_cleanup(self._monitor.close)
        config.add_cleanup(patch.undo)

    def _check_a_phase(self, item: pytest.Item) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        self._monitor.mute(set(Check) - checks_of(item))
        previous = signal.signal(ABORT_SIGNAL, self._on_deadlock)
        self._is_in_a_test = True
        try:
            result = yield
        except (Exception, pytest.fail.Exception) as error:
            self._is_in_a_test = False
            self._fail_for_findings(error)
            raise
        finally:
            self._is_in_a_test = False
            signal.signal(ABORT_SIGNAL, previous)
        self._fail_for_findings(None)
        return result

    pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = (
        pytest.hookimpl(wrapper=True)(_check_a_phase)
    )

    def _fail_for_findings(self, error: BaseException | None) -> None:
        __tracebackhide__ = True
        if findings := self._monitor.take_findings():
            if error and not isinstance(error, _Deadlocked):
                findings.append(f"The test then raised {type(error).__name__}: {error}")
            raise pytest.fail.Exception("\n\n".join(findings), pytrace=False) from None

    def _interrupt(self) -> None:
        """End the test's wait: a pool would wait for ever for its killed workers."""
        if self._is_in_a_test and (main := threading.main_thread().ident):
            signal.pthread_kill(main, ABORT_SIGNAL)

    def _on_deadlock(self, *_: object) -> None:
        if self._is_in_a_test:
            raise _Deadlocked("the ranks deadlocked")

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._late += self._monitor.take_findings()
        if hasattr(session.config, "workeroutput"):
            outcome = self._late, self._monitor.ranks_seen
            session.config.workeroutput["rpctest_children"] = outcome
        elif self._late and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        late, ranks = getattr(node, "workeroutput", {}).get("rpctest_children", ([], 0))
        self._late += late
        self._ranks_of_workers += ranks

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        ranks = self._monitor.ranks_seen + self._ranks_of_workers
        terminalreporter.write_line(f"rpctest checked {ranks} ranks that tests started")
        for finding in self._late:
            terminalreporter.section("found after the last test", red=True)
            terminalreporter.write_line(finding)


class _Deadlocked(pytest.fail.Exception):  # type: ignore[name-defined]
    """No `except Exception` in the test stops it."""
