"""Logging that cannot end the runtime's thread that does it."""

import contextlib
import logging
from typing import Any

from rpcbackends.observe.tracebacks import attempt, format_error


class RuntimeLogger(logging.LoggerAdapter[logging.Logger]):
    """A handler can raise, as one that opens its file does when descriptors run out."""

    def __init__(self, name: str) -> None:
        super().__init__(logging.getLogger(name))

    def log(self, level: int, msg: Any, *args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(Exception):  # there is nowhere left to report it
            self.logger.log(level, msg, *args, stacklevel=2, **kwargs)

    def failure(self, what: str, error: BaseException) -> None:
        """Like `exception`, which an exception's class can make raise in its turn."""
        self.error("%s\n%s", what, attempt(lambda: format_error(error), ""))
