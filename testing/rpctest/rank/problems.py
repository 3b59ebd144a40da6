"""Describes what went wrong in a rank, for the driver."""

import pytest

from rpctest.messages import Problem, Verdict
from rpctest.rank.control import Aborted


def problem_of(
    report: pytest.TestReport, error: pytest.ExceptionInfo[BaseException]
) -> Problem:
    """Describe a phase of the test that raised `error`."""
    phase = report.when or "call"
    if error.errisinstance(Aborted):
        return Problem(Verdict.ABORTED, phase, str(error.value))
    if hasattr(report, "wasxfail"):
        return Problem(Verdict.XFAILED, phase, report.wasxfail)
    if report.skipped:
        assert isinstance(report.longrepr, tuple)
        reason = report.longrepr[2].removeprefix("Skipped: ")
        return Problem(Verdict.SKIPPED, phase, reason)
    crash = getattr(report.longrepr, "reprcrash", None)
    return Problem(
        Verdict.FAILED,
        phase,
        summary=crash.message if crash else error.exconly(),
        detail=report.longreprtext,
        location=f"{crash.path}:{crash.lineno}" if crash else "",
        may_follow_a_crash=error.errisinstance((RuntimeError, OSError)),
    )


def leak_problem(leaks: list[str]) -> Problem:
    headlines = [leak.partition("\n")[0] for leak in leaks]
    return Problem(
        Verdict.FAILED,
        "teardown",
        summary=f"leaked {'; '.join(headlines)}",
        detail="\n".join(leak.partition("\n")[2] for leak in leaks).strip(),
    )
