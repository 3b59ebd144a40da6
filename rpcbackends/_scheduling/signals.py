"""Makes signal handlers wait while the main thread is changing the runtime's state.

Python runs a handler between any two steps of the main thread. A handler that raises
there would leave a change half made, and one that makes a call would need a lock that
its own thread holds. Blocking signals with `pthread_sigmask` does not help: another
thread then takes the signal, and Python still runs the handler on the main thread. A
flag set at each entry would leave a gap before it is set.

So while RPC runs, every handler is called through `call_when_safe`, which reads the
main thread's stack. Each entry to the runtime is `shielded`. A signal that lands under
such a frame is deferred until the frame returns, or until it reaches an `interruptible`
part: a wait, or the program's own code. No lock of the runtime may be held across an
interruptible part.
"""

import _thread
import functools
import inspect
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar, cast

from rpcbackends._process import SignalHandler, is_handler_wrapped, on_fork
from rpcbackends.observe.tracebacks import traceback_of

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# What the main thread must run as soon as it may, given the frame that it is in.
_pending: dict[object, Callable[[FrameType | None], Any]] = {}
# By signal, the exception that its handler raised inside a finalizer, to raise again.
_rescued: dict[int, BaseException] = {}
_finalizers: set[CodeType] = set()


def shielded(function: F) -> F:
    """Defer signal handlers while the main thread is in `function`."""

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
    """Mark a `__del__`, in which Python would print a handler's error and drop it.

    A marked generator counts as one while it is closed, as when a loop leaves it.
    """
    _finalizers.add(function.__code__)
    return function


class finalize(weakref.finalize):
    """A `weakref.finalize` that is marked as a `finalizer`."""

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
        raise raised  # unwrapped, or the interrupted code would seem to have failed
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


def call_when_safe(
    handler: SignalHandler, number: int, frame: FrameType | None
) -> None:
    """Run one of the program's handlers now, or defer it if `frame` is shielded."""
    if number in _rescued:
        handler = _raise_rescued
    if _is_shielded(frame):
        _pending[number] = functools.partial(_handle_now, handler, number)
    else:
        _handle_now(handler, number, frame)


def _is_finalizing(frame: FrameType | None) -> bool:
    is_closing = isinstance(sys.exception(), GeneratorExit)
    while frame is not None:
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if frame.f_code in _finalizers and (is_closing or not is_generator):
            return True
        frame = frame.f_back
    return False


def _handle_now(handler: SignalHandler, number: int, frame: FrameType | None) -> None:
    if not _is_finalizing(frame):
        return _handle(handler, number, frame)
    try:
        _handle(handler, number, frame)
    except BaseException as error:
        if not is_handler_wrapped(number):  # the handler has reset it
            raise_later(error)
            return
        # Nothing of ours runs after a finalizer, so a thread sends the signal again.
        _rescued[number] = error
        _thread.start_new_thread(signal.pthread_kill, (threading.get_ident(), number))


def _raise_rescued(number: int, frame: FrameType | None) -> None:
    if number in _rescued:
        raise _rescued.pop(number)


def _handle(handler: SignalHandler, number: int, frame: FrameType | None) -> None:
    """This frame marks a handler's code, in the stack and in tracebacks."""
    handler(number, frame)


_SHIELD, _HANDLING = shielded(id).__code__, _handle.__code__
_INTERRUPTIBLE = interruptible.__code__, _HANDLING
_cause_of = vars(BaseException)["__cause__"].__get__  # a subclass cannot override it


def _is_shielded(frame: FrameType | None) -> bool:
    # Asking the stack costs nothing until a signal comes, and has no gap at entry.
    while frame is not None and frame.f_code not in _INTERRUPTIBLE:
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


on_fork(in_child=_pending.clear)
on_fork(in_child=_rescued.clear)
