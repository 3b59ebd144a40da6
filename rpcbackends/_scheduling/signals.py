"""Makes signal handlers wait while the main thread is changing the runtime's state.

Python runs a handler between any two steps of the main thread. One that raises there
would leave a change half made, and one that makes a call would need a lock that its
own thread holds. So each entry to the runtime is `shielded`, and a signal that lands
in one is handled when it returns, or at the next `interruptible` part: a wait, or the
program's own code. No lock of the runtime may be held across such a part.

Python has no way to hold its handlers back, so each is called through `_Handler`.
`signal.signal` and `signal.getsignal` hide that, and go on giving the program's own.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import ctypes
import functools
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar, cast

from rpcbackends._process import on_fork
from rpcbackends.observe.tracebacks import traceback_of

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_SIGACTION_BYTES = 512  # more than the struct takes on any system

# What the main thread must run as soon as it may, given the frame that it is in.
_pending: dict[object, Callable[[FrameType | None], Any]] = {}
# By signal, what its handler raised inside a finalizer.
_rescued: dict[int, BaseException] = {}
_finalizers: set[CodeType] = set()
_set_handler, _get_handler = _signal.signal, _signal.getsignal


def shielded(function: F) -> F:
    @functools.wraps(function)
    def shield(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            leaving = True  # noqa: F841 (`_is_shielded` reads it)
            if _pending:
                _run_pending(sys._getframe())

    return cast(F, shield)


def finalizer(function: F) -> F:
    """Mark a `__del__`, in which Python would print a handler's error and drop it."""
    _finalizers.add(function.__code__)
    return function


class finalize(weakref.finalize):
    """`weakref.finalize`, marked likewise."""

    @finalizer
    def __call__(self, _: Any = None) -> Any:
        return super().__call__()


def interruptible(function: Callable[..., T], *args: Any) -> T:
    """Call `function` with signals allowed, from shielded code that holds no lock."""
    try:
        if _pending:
            _run_pending(sys._getframe())
        return function(*args)
    except Exception as error:
        raised = raised_by_handler(error)
        if raised is None or raised is error:
            raise
    try:
        raise raised  # not as the fault of whatever it interrupted
    finally:
        del raised


def raised_by_handler(error: BaseException) -> BaseException | None:
    """Return this exception, or its cause, if a signal handler raised that."""
    for candidate in error, _cause_of(error):
        if candidate is not None:
            frames = traceback.walk_tb(traceback_of(candidate))
            if any(frame.f_code is _HANDLING for frame, _ in frames):
                return candidate
    return None


def raise_later(error: BaseException) -> None:
    """Raise a handler's exception again, once the shielded code has finished."""

    def raise_it(frame: FrameType | None) -> NoReturn:
        raise error

    _pending[raise_it] = raise_it


def take_over_handlers() -> None:
    """Start to shield. Only the main thread can, so it may be at its next entry."""
    if _signal.signal is _set_handler:
        _pending[_wrap_handlers] = _wrap_handlers
        _run_pending(None)


class _Handler:
    def __init__(self, own: Callable[[int, FrameType | None], Any]) -> None:
        self.own = own

    def __call__(self, number: int, frame: FrameType | None) -> None:
        own = _raise_rescued if number in _rescued else self.own
        if _is_shielded(frame):
            _pending[number] = functools.partial(_handle, own, number)
        elif _is_finalizing(frame):
            _handle_and_rescue(own, number, frame)
        else:
            _handle(own, number, frame)


def _is_finalizing(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code not in _finalizers:
        frame = frame.f_back
    return frame is not None


def _handle_and_rescue(
    own: Callable[..., Any], number: int, frame: FrameType | None
) -> None:
    try:
        _handle(own, number, frame)
    except BaseException as error:
        if type(_get_handler(number)) is not _Handler:  # the handler has reset it
            raise_later(error)
            return
        # Nothing of ours runs after a finalizer, so a thread sends the signal again.
        _rescued[number] = error
        _thread.start_new_thread(signal.pthread_kill, (threading.get_ident(), number))


def _raise_rescued(number: int, frame: FrameType | None) -> None:
    if number in _rescued:
        raise _rescued.pop(number)


def _handle(own: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    own(number, frame)


_SHIELD, _HANDLING = shielded(id).__code__, _handle.__code__
_OPEN = interruptible.__code__, _HANDLING
_cause_of = vars(BaseException)["__cause__"].__get__  # whatever a class says


def _is_shielded(frame: FrameType | None) -> bool:
    # Asking the stack costs nothing until a signal comes, and has no gap at entry.
    while frame is not None and frame.f_code not in _OPEN:
        if frame.f_code is _SHIELD and "leaving" not in frame.f_locals:
            return True
        frame = frame.f_back
    return False


def _run_pending(frame: FrameType | None) -> None:
    if threading.get_ident() != threading.main_thread().ident or _is_shielded(frame):
        return
    try:
        first = next(iter(_pending), None)
        if (run := _pending.pop(first, None)) is not None:
            run(frame)
    finally:
        if _pending:
            _run_pending(frame)


def _wrap_handlers(frame: FrameType | None) -> None:
    _signal.signal, _signal.getsignal = _set_wrapped, _get_unwrapped
    sigaction = ctypes.CDLL(None).sigaction
    for number in signal.valid_signals():
        if callable(own := _get_unwrapped(number)):
            # Setting a handler also resets its flags, and any that C code put first.
            action = ctypes.create_string_buffer(_SIGACTION_BYTES)
            sigaction(number, None, action)
            _set_wrapped(number, own)
            sigaction(number, action, None)


def _set_wrapped(number: int, own: Any, /) -> Any:
    return _unwrapped(_set_handler(number, _Handler(own) if callable(own) else own))


def _get_unwrapped(number: int, /) -> Any:
    return _unwrapped(_get_handler(number))


def _unwrapped(handler: Any) -> Any:
    return handler.own if type(handler) is _Handler else handler


on_fork(in_child=_pending.clear)
on_fork(in_child=_rescued.clear)
