"""Runs in a rank what torch's harness would run in one of its processes."""

import atexit
import logging
import multiprocessing
import sys
import threading
import unittest
import warnings
from collections.abc import Callable
from typing import Any

import pytest

from rpctest.control import Control
from rpctest.messages import Exiting, Gather, Job, Problem, Stage
from rpctest.rank.problems import failure_of, torch_skip_reason
from rpctest.torch_classes import harness
from rpctest.watching.watcher import Watcher

# A spawned interpreter takes about this long to exit, and tests rely on that to keep
# a quick rank from closing its sockets under a slow one.
_LINGER_SECONDS = 1


class TorchProcess:
    def __init__(
        self,
        item: pytest.Function,
        job: Job,
        rank: int,
        control: Control,
        report: Callable[[Problem, Any], None],
        watcher: Watcher,
    ) -> None:
        assert job.torch_test is not None
        self._item = item
        self._class: Any = item.cls
        self._test = job.torch_test
        self._world_size = job.world_size
        self._rank = rank
        self._control = control
        self._report = report
        self._watcher = watcher
        self._skip_reason: str | None = None
        self._has_lingered = False

    def run(self) -> int:
        """Return the exit code."""
        self._look_spawned()
        code, uncaught = 0, None
        try:
            self._run_continuous() if self._test.is_continuous else self._run_once()
        except SystemExit as request:
            code = self._code_of(request)
        except BaseException as error:
            code, uncaught = 1, self._describe(error)
        self._watcher.finish()
        self._control.tell(Exiting(code, self._skip_reason, uncaught))
        self._linger()
        atexit._run_exitfuncs()
        return code

    def _look_spawned(self) -> None:
        import torch.distributed

        multiprocessing.set_start_method("spawn", force=True)
        multiprocessing.current_process().name = f"process {self._rank}"
        torch.distributed.set_debug_level_from_env()
        atexit._clear()
        # These are pytest's, which no process of torch's harness has.
        threading.excepthook = threading.__excepthook__
        sys.unraisablehook = sys.__unraisablehook__
        loggers: list[Any] = [logging.root, *logging.root.manager.loggerDict.values()]
        for logger in loggers:
            for handler in list(getattr(logger, "handlers", ())):
                if type(handler).__module__.startswith("_pytest."):
                    logger.removeHandler(handler)
        filters: Any = warnings.filters
        filters[:] = [rule for rule in filters if rule[0] != "error"]

    def _run_once(self) -> None:
        name, file_name = self._test.name, self._test.file_name
        ours, theirs = multiprocessing.Pipe()
        # The harness sends its traceback here, and would block on a long one.
        threading.Thread(target=_event_listener, args=(ours,), daemon=True).start()
        self._class._run(
            self._rank, name, file_name, theirs, fake_pg=self._test.fake_pg
        )

    def _run_continuous(self) -> None:
        queue = _OneTest(self._test.name, self._complete, self._linger)
        self._class._worker_loop(
            self._rank, self._world_size, self._test.file_name, queue, queue
        )

    def _complete(self, result: object) -> None:
        if isinstance(result, BaseException):
            if isinstance(result, unittest.SkipTest):
                self._skip_reason = str(result)
                # Without a group, the harness's loop would fail to destroy one.
                sys.exit(harness().TEST_SKIPS["generic"].exit_code)
            error = result.__cause__ or result
            self._report(self._describe(error), error.__traceback__)

    def _code_of(self, request: SystemExit) -> int:
        if not isinstance(request.code, int):
            return int(request.code is not None)
        cause = request.__context__
        if isinstance(cause, unittest.SkipTest):
            self._skip_reason = str(cause)
        self._skip_reason = self._skip_reason or torch_skip_reason(request.code)
        if request.code == getattr(self._class, "TEST_ERROR_EXIT_CODE", None):
            error = cause or request
            self._report(self._describe(error), error.__traceback__)
        return request.code % 256

    def _describe(self, error: BaseException) -> Problem:
        info = pytest.ExceptionInfo.from_exception(error)
        return failure_of("call", self._item.repr_failure(info), info)

    def _linger(self) -> None:
        if not self._has_lingered:
            self._has_lingered = True
            self._control.ask(Gather(Stage.BODY_ENDED), _LINGER_SECONDS)


def _event_listener(pipe: Any) -> None:
    """Named as the harness's own, so that neither counts as a thread of the test."""
    try:
        while True:
            pipe.recv_bytes()
    except (EOFError, OSError):
        return


class _OneTest:
    """Both queues of a continuous test's worker, which gets one test and then ends."""

    def __init__(
        self, test: str, put: Callable[[object], None], linger: Callable[[], None]
    ) -> None:
        self._tests = [test]
        self._linger = linger
        self.put = put

    def get(self) -> str | None:
        if self._tests:
            return self._tests.pop()
        self._linger()
        return None
