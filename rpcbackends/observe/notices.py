"""Loggers for what a user must see, even in a program that has not set up logging."""

import logging


def insistent_logger(name: str) -> logging.Logger:
    """Return the logger, which now falls back on stderr, as the package's do not."""
    logger = logging.getLogger(name)
    logger.addHandler(_LastResort(logging.WARNING))
    return logger


class _LastResort(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logging.lastResort is not None and not _is_handled(record.name):
            logging.lastResort.handle(record)


def _is_handled(name: str) -> bool:
    logger: logging.Logger | None = logging.getLogger(name)
    while logger is not None:
        if not all(
            isinstance(handler, logging.NullHandler | _LastResort)
            for handler in logger.handlers
        ):
            return True
        if not logger.propagate:  # the program has turned these messages off
            return True
        logger = logger.parent
    return False
