"""The pytest plugin of the suite: known failures, topics and the reports."""

import shlex
import signal
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from rpctest.cluster import UNSUPPORTED
from rpctest.conformance import known
from rpctest.conformance.formats import as_json, as_table
from rpctest.conformance.matrix import as_html
from rpctest.conformance.progress import Progress
from rpctest.conformance.results import Case, Outcome, Report, Result
from rpctest.driver import chaos
from rpctest.driver.own_tests import TIMEOUT
from rpctest.runtimes import SIMULATED, Feature, known_backends, runtime_for
from rpctest.settings import in_rank_process, selected_backends
from rpctest.simulation.search.driver import MAY_BE_UNSUPPORTED
from rpctest.simulation.search.seeds import COMMAND

pytest.register_assert_rewrite("rpctest.conformance.cases")

_FORMATS = {"conformance_json": as_json, "conformance_html": as_html}
_ECHO_SECONDS = 3.0
_CASE = pytest.StashKey[Case]()
_KNOWN = pytest.StashKey[known.KnownFailure]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance")
    group.addoption("--conformance-json", type=Path, metavar="FILE")
    group.addoption("--conformance-html", type=Path, metavar="FILE")
    group.addoption("--known-failures", type=Path, action="append", default=[])
    group.addoption("--all-backends", action="store_true")
    group.addoption("--topic", action="append", default=[])


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    if config.option.all_backends:
        is_chaotic = config.option.rpc_chaos is not None
        config.option.rpc_backend = [
            runtime.name
            for runtime in map(runtime_for, known_backends())
            if runtime.name != SIMULATED
            and not runtime.why_unavailable()
            and (Feature.FAULTS in runtime.features or not is_chaotic)
        ]


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if in_rank_process(config):
        return
    examiner = Examiner(config)
    config.pluginmanager.register(examiner)
    if not hasattr(config, "workerinput") and not config.option.collectonly:
        recorder = Recorder(config, examiner)
        config.pluginmanager.register(recorder)
        config.pluginmanager.register(Progress(config, recorder.results))
        _ignore_echoes_of_ctrl_c()


def _ignore_echoes_of_ctrl_c() -> None:
    """One comes from the terminal, and another from `rpcbackends conformance`."""
    last = -_ECHO_SECONDS

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last > _ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)


def case_of(item: pytest.Function) -> Case:
    name = item.originalname.removeprefix("test_")
    params = item.callspec.params
    backend = str(params["rpc_backend"])
    mode = getattr(params.get("exec_mode"), "value", None)
    own_id = f"-{item.callspec.id}-"
    for part in filter(None, (mode, backend)):
        before, _, after = own_id.rpartition(f"-{part}-")
        own_id = f"{before}-{after}"
    own_id = own_id[1:-1]
    topic = item.path.stem.removeprefix("test_")
    return Case(backend, topic, f"{name}[{own_id}]" if own_id else name, mode)


class Examiner:
    """Runs where tests do: names each case, and applies the known failures."""

    def __init__(self, config: pytest.Config) -> None:
        self._backends = selected_backends(config)
        try:
            self._known = known.load_all(self._backends, config.option.known_failures)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from error
        self._cases: list[Case] = []
        self.errors: list[str] = []

    def pytest_itemcollected(self, item: pytest.Function) -> None:
        case = item.stash[_CASE] = case_of(item)
        self._cases.append(case)
        item.stash[MAY_BE_UNSUPPORTED] = True
        command = f"python -m rpctest.conformance -k {shlex.quote(item.name)}"
        command += f" --rpc-backend {SIMULATED}"
        item.stash[COMMAND] = lambda options: " ".join([command, *options])
        topics = runtime_for(case.backend).topics
        if topics is not None and case.topic not in topics:
            reason = f"{UNSUPPORTED}: the runtime does not offer this topic"
            item.add_marker(pytest.mark.skip(reason))
        if failure := next((k for k in self._known if k.matches(case)), None):
            item.stash[_KNOWN] = failure
            if failure.timeout:
                item.stash[TIMEOUT] = failure.timeout

    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        # Against all cases, so that selecting a few makes no entry look stale.
        self.errors += [
            f"{failure.file}: {failure.pattern!r} matches no case"
            for failure in self._known
            if any(map(failure.applies_to, self._backends))
            and not any(map(failure.matches, self._cases))
        ]
        topics = sorted({case.topic for case in self._cases})
        self.errors += [
            f"{backend} declares the unknown topic {topic!r}; choose from "
            f"{', '.join(topics)}"
            for backend in self._backends
            for topic in runtime_for(backend).topics or ()
            if topic not in topics
        ]
        if wanted := config.option.topic:
            self.errors += [
                f"unknown topic {topic!r}; choose from {', '.join(topics)}"
                for topic in wanted
                if topic not in topics
            ]
            items[:] = [item for item in items if item.stash[_CASE].topic in wanted]
        if hasattr(config, "workeroutput"):
            config.workeroutput["conformance_errors"] = self.errors

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, Any, pytest.TestReport]:
        report = yield
        report.conformance_case = tuple(item.stash[_CASE])
        failure = item.stash.get(_KNOWN, None)
        # Only the call: a case that could not even start has shown nothing.
        if failure and report.when == "call":
            if report.failed:
                report.outcome, report.wasxfail = "skipped", failure.reason
            elif report.passed:
                report.outcome = "failed"
                report.longrepr = (
                    f"passed, but {failure.file} lists it as a known failure, "
                    f"under {failure.pattern!r}"
                )
        return report


class Recorder:
    """Runs where results arrive: collects them, and writes the reports."""

    def __init__(self, config: pytest.Config, examiner: Examiner) -> None:
        self._config = config
        self._errors = examiner.errors
        self.results: dict[str, Result] = {}
        # Kept apart, so that a case that is interrupted has no result.
        self._setup_seconds: dict[str, float] = {}
        seed = config.stash.get(chaos.SEED, None)
        self._report = Report(selected_backends(config), seed)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._errors += getattr(node, "workeroutput", {}).get("conformance_errors", [])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors.append(f"cannot collect {report.nodeid}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, "conformance_case"):  # a pytest process died
            self._errors.append(report.longreprtext)
            return
        if report.passed and report.when == "setup":
            self._setup_seconds[report.nodeid] = report.duration
            return
        case = Case(*report.conformance_case)
        result = self.results.setdefault(report.nodeid, Result(case))
        result.seconds += report.duration + self._setup_seconds.pop(report.nodeid, 0)
        if report.failed:
            result.outcome, result.detail = Outcome.FAILED, _detail(report)
        elif hasattr(report, "wasxfail"):
            result.outcome, result.detail = Outcome.KNOWN_FAILURE, _detail(report)
            result.reason = report.wasxfail
        elif report.skipped:
            assert report.longrepr is not None
            reason = report.longrepr[2].removeprefix("Skipped: ")  # type: ignore[index]
            result.outcome = Outcome.UNSUPPORTED
            result.reason = reason.removeprefix(f"{UNSUPPORTED}: ")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        report = self._report
        report.results = sorted(self.results.values(), key=_position)
        if report.results and all(
            r.outcome is Outcome.UNSUPPORTED for r in report.results
        ):
            self._errors.append("no case ran: all that were chosen are unsupported")
        report.errors = list(dict.fromkeys(self._errors))
        report.complete = len(report.results) == session.testscollected > 0
        if report.errors and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        for option, render in _FORMATS.items():
            if path := self._config.getoption(option):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(render(report), "utf-8", errors="replace")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._report.results:
            terminalreporter.section("conformance")
            terminalreporter.write_line(as_table(self._report))
        for error in self._report.errors:
            terminalreporter.write_line(f"ERROR: {error}", red=True, bold=True)


def _position(result: Result) -> tuple[str, ...]:
    backend, topic, case, mode = result.case
    return topic, case, mode or "", backend


def _detail(report: pytest.TestReport) -> str:
    captured = [f"--- {title} ---\n{text}" for title, text in report.sections]
    return "\n\n".join([report.longreprtext, *captured])
