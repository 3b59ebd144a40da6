"""The text of an exception, whatever its class does when it is read."""

import functools
import traceback
from collections.abc import Callable
from types import CodeType, TracebackType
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
    """Return what Python prints for an exception that nothing catches."""
    if attempt(lambda: _leads_to_others(error), False) and (
        whole := attempt(lambda: "".join(traceback.format_exception(error)), "")
    ):
        return _printable(whole)
    frames = attempt(lambda: _format_frames(_Frames(traceback_of(error))), "")
    heading = "Traceback (most recent call last):\n" if frames else ""
    return _printable(heading + frames + summarize(error))


def _leads_to_others(error: BaseException) -> bool:
    has_earlier = error.__cause__ is not None or error.__context__ is not None
    return has_earlier or isinstance(error, BaseExceptionGroup)


class _Frames(tuple[tuple[str, CodeType, int], ...]):
    """The places in a traceback. Equal ones have the same text."""

    first: TracebackType | None

    def __new__(cls, first: TracebackType | None) -> "_Frames":
        places, entry = [], first
        while entry is not None:
            code = entry.tb_frame.f_code
            places.append((code.co_filename, code, entry.tb_lasti))
            entry = entry.tb_next
        frames = super().__new__(cls, places)
        frames.first = first
        return frames


@functools.lru_cache(maxsize=256)
def _format_frames(frames: _Frames) -> str:
    """Python parses each line anew, which takes far longer than a remote call."""
    first, frames.first = frames.first, None  # or the cache would keep their variables
    return "".join(traceback.format_tb(first))


def _class_and_message(error: BaseException) -> str:
    name = vars(type)["__qualname__"].__get__(type(error))
    return attempt(lambda: f"{name}: {error!s}", f"{name}: <its text cannot be read>")


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().rstrip()
