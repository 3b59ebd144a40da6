"""Logging that never raises, so that it cannot end a thread of the runtime."""

import contextlib
import logging
from typing import Any

from rpcbackends.observe.tracebacks import attempt, format_error


class RuntimeLogger(logging.LoggerAdapter[logging.Logger]):
    """Swallows a handler's errors, such as running out of file descriptors."""

    def __init__(self, name: str) -> None:
        super().__init__(logging.getLogger(name))

    def log(self, level: int, msg: Any, *args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(Exception):  # there is nowhere left to report it
            self.logger.log(level, msg, *args, stacklevel=2, **kwargs)

    def failure(self, what: str, error: BaseException) -> None:
        """Log a traceback, even of an exception that raises when it is read."""
        self.error("%s\n%s", what, attempt(lambda: format_error(error), ""))

    def unread(self, what: str, error: BaseException, function: str = "") -> None:
        """Log an error that has reached no code, of a call to `function` if of any.

        The record's `unread_error` and `unread_function` are public, for the test kit.
        """
        marks = {"unread_error": type(error), "unread_function": function}
        self.error(
            "%s\n%s", what, attempt(lambda: format_error(error), ""), extra=marks
        )
