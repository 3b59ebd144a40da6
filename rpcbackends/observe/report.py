"""Logs and reports the exception that ended a `with` block."""

import inspect
import logging
import traceback
from collections.abc import Callable
from types import TracebackType

from rpcbackends.observe.guard import Guard

__all__ = ["report_failure"]

logger = logging.getLogger(__name__)


def report_failure(
    error: BaseException, what: str, reporter: Callable[[BaseException], None] | None
) -> None:
    """Log "`what` failed" with one traceback, then pass `error` to `reporter`.

    The traceback runs from the program's entry point to the line that raised, and
    goes on into any remote frames, which are part of the exception's text. Neither
    step changes `error` or raises an exception of its own.
    """
    Guard("failure log").call(_log, error, what)
    if reporter is not None:
        Guard("failure reporter").call(reporter, error)


def _log(error: BaseException, what: str) -> None:
    lines = traceback.format_exception(type(error), error, _whole_traceback(error))
    logger.error("%s failed:\n%s", what, "".join(lines).rstrip())


def _whole_traceback(error: BaseException) -> TracebackType | None:
    """Prepend the frames that the exception has not unwound through yet."""
    joined = error.__traceback__
    frame = joined.tb_frame.f_back if joined else inspect.currentframe()
    while frame is not None:
        joined = TracebackType(joined, frame, frame.f_lasti, frame.f_lineno)
        frame = frame.f_back
    return joined
