"""Describes what went wrong in a rank, for the driver."""

import sys

import pytest

from rpctest.control import Aborted
from rpctest.messages import Problem, Verdict
from rpctest.rank.examples import FailedElsewhere
from rpctest.runtimes import is_rpc_running

_COMPAT_HINT = (
    "\n\nThe test calls torch.distributed.rpc, but dist_init has started another "
    "runtime. Call rpcbackends.compat.install() at the top of conftest.py, use "
    "cluster.rpc, or pass --rpc-backend tensorpipe."
)


def problem_of(
    item: pytest.Item,
    report: pytest.TestReport,
    error: pytest.ExceptionInfo[BaseException] | None,
) -> Problem | None:
    """Describe a phase of the test, unless it passed."""
    phase = report.when or "call"
    value = error.value if error else None
    if isinstance(value, Aborted) or _failed_elsewhere(value):
        return Problem(Verdict.ABORTED, phase, str(value))
    if isinstance(value, SystemExit) and (reason := torch_skip_reason(value.code)):
        return Problem(Verdict.SKIPPED, phase, reason)
    # Whether an xfail test passed is known only of all ranks together.
    if report.passed or _is_unexpected_success(report):
        return None
    if hasattr(report, "wasxfail"):
        excuses_anything = not isinstance(value, pytest.xfail.Exception) and not any(
            "raises" in mark.kwargs for mark in item.iter_markers("xfail")
        )
        return Problem(
            Verdict.XFAILED, phase, report.wasxfail, is_final=excuses_anything
        )
    if report.skipped:
        assert isinstance(report.longrepr, tuple)
        reason = report.longrepr[2].removeprefix("Skipped: ")
        return Problem(Verdict.SKIPPED, phase, reason)
    return failure_of(phase, report.longrepr, error)


def _is_unexpected_success(report: pytest.TestReport) -> bool:
    text = report.longreprtext.removeprefix("Failed: ")
    return text.startswith(("[XPASS(strict)]", "Unexpected success"))


def failure_of(
    phase: str, shown: object, error: pytest.ExceptionInfo[BaseException] | None
) -> Problem:
    """Describe a failure that pytest has formatted as `shown`."""
    crash = getattr(shown, "reprcrash", None)
    return Problem(
        Verdict.FAILED,
        phase,
        summary=crash.message if crash else error.exconly() if error else str(shown),
        detail=str(shown).strip() + _COMPAT_HINT * _called_torchs_rpc(error),
        location=f"{crash.path}:{crash.lineno}" if crash else "",
        may_follow_a_crash=bool(error and error.errisinstance((RuntimeError, OSError))),
    )


def _called_torchs_rpc(error: pytest.ExceptionInfo[BaseException] | None) -> bool:
    """Say whether torch's own RPC refused a call while the rank runs another."""
    if error is None or not is_rpc_running():
        return False
    place = error.traceback[-1].frame
    torchs = sys.modules.get("torch.distributed.rpc")
    return (
        place.f_globals.get("__name__") == "torch.distributed.rpc.api"
        and torchs is not None
        and not torchs._is_current_rpc_agent_set()
    )


def torch_skip_reason(exit_code: object) -> str | None:
    """Say what an exit code means, if torch's decorators use it to skip a test."""
    harness = sys.modules.get("torch.testing._internal.common_distributed")
    skips = harness.TEST_SKIPS.values() if harness else ()
    return next((skip.message for skip in skips if skip.exit_code == exit_code), None)


def _failed_elsewhere(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_failed_elsewhere, error.exceptions))
    return isinstance(error, FailedElsewhere)


def leak_problem(leaks: list[str]) -> Problem:
    headlines = [leak.partition("\n")[0] for leak in leaks]
    return Problem(
        Verdict.FAILED,
        "teardown",
        summary=f"leaked {'; '.join(headlines)}",
        detail="\n".join(leak.partition("\n")[2] for leak in leaks).strip(),
    )
