"""Says how far a run has got: in one line on a terminal, now and then in a log."""

import sys
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import pytest

from rpctest.conformance.results import Outcome, Result, tally
from rpctest.settings import selected_backends

_SECONDS_BETWEEN_LINES = 10


class Progress:
    """A pytest plugin, in place of pytest's dots."""

    def __init__(self, config: pytest.Config, results: Mapping[str, Result]) -> None:
        self._config = config
        self._results = results
        self._total = 0
        self._done: list[Result] = []
        self._start = time.monotonic()
        self._next_line = 0.0

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        self._terminal: Any = self._config.pluginmanager.get_plugin("terminalreporter")
        backends = ", ".join(selected_backends(self._config))
        self._write(f"Checking {backends}. Workers take a few seconds to start.\n")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._total = len(session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._total = len(ids)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self) -> Generator[None, Any, Any]:
        category, _, word = yield
        return category, "", word

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if nodeid not in self._results:
            return
        self._done.append(result := self._results[nodeid])
        case, now = result.case, time.monotonic()
        erase = "\r\x1b[K" if sys.stdout.isatty() else ""
        if result.outcome is Outcome.FAILED:
            mode = f" ({case.mode})" if case.mode else ""
            self._write(f"{erase}FAILED {case.backend} {case.path}{mode}\n")
        count = f"{len(self._done):{len(str(self._total))}}/{self._total}"
        line = f"[{count}] {now - self._start:3.0f} s  {tally(self._done)}"
        if len(self._done) == self._total:
            self._write(f"{erase}{line}\n")
        elif erase:
            self._write(f"{erase}{line}; in {case.topic}")
        elif now >= self._next_line:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            self._write(f"{line}; in {case.topic}\n")

    def _write(self, text: str) -> None:
        self._terminal.write(text, flush=True)
