"""The text of an exception, whatever its class does when it is read."""

import traceback
from collections.abc import Callable
from types import TracebackType
from typing import TypeVar

T = TypeVar("T")


def attempt(read: Callable[[], T], otherwise: T) -> T:
    """Run code of an exception's class, which may raise anything at all."""
    try:
        return read()
    except BaseException:
        return otherwise


def traceback_of(error: BaseException) -> TracebackType | None:
    return vars(BaseException)["__traceback__"].__get__(error)


def summarize(error: BaseException) -> str:
    """Return what a traceback ends with: the class, the message and any notes."""
    usual = attempt(lambda: "".join(traceback.format_exception_only(error)), "")
    return _printable(usual or _class_and_message(error))


def format_error(error: BaseException) -> str:
    if usual := attempt(lambda: "".join(traceback.format_exception(error)), ""):
        return _printable(usual)
    frames = "".join(attempt(lambda: traceback.format_tb(traceback_of(error)), []))
    summary = _class_and_message(error)
    return _printable(f"Traceback (most recent call last):\n{frames}{summary}")


def _class_and_message(error: BaseException) -> str:
    name = vars(type)["__qualname__"].__get__(type(error))
    return attempt(lambda: f"{name}: {error!s}", f"{name}: <its text cannot be read>")


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().rstrip()
