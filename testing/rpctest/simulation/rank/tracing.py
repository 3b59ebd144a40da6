"""Makes each line a place to switch threads, and notes what the test's code does.

In a seed that leaves the runtime's lines out, its threads switch at locks and waits.
"""

import bdb
import contextlib
import dis
import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any

from rpctest.simulation.choices import Point
from rpctest.simulation.rank import scheduler as scheduling
from rpctest.simulation.rank.hazards import hazards_of
from rpctest.simulation.rank.scheduler import here, required, unswitchable
from rpctest.simulation.rank.sites import Zone, site_of, zones

_TESTS, _RUNTIME, _LINE = Zone.TESTS, Zone.RUNTIME, Point.LINE
# The runtime calls these of a value's, as it sends it. They are no part of a story.
_UNTOLD = ("__", "<")
_ENDS_OF_ITERATION = StopIteration, StopAsyncIteration, GeneratorExit
_SHARED = "ATTR", "DEREF", "GLOBAL", "SUBSCR"
_CAN_RESUME = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


# These modules' threads run none of the program's code.
_PLUMBING = (
    "rpcbackends._group.",
    "rpcbackends._scheduling.timers",
    "rpctest.simulation.",
)


def trace_thread(target: object) -> None:
    """Start to trace this thread, unless it will never be switched at a line."""
    is_plumbing = str(getattr(target, "__module__", "")).startswith(_PLUMBING)
    if required().switches_in_the_runtime or not is_plumbing:
        sys.settrace(_on_call)


class MainThread:
    """It spends long in pytest, where tracing would only slow it down."""

    def __init__(self) -> None:
        self._function: Any = _on_call  # or a debugger's

    @contextlib.contextmanager
    def traced(self, is_on: bool) -> Iterator[None]:
        was_on = self._turn(is_on)
        try:
            yield
        finally:
            self._turn(was_on)

    def _turn(self, is_on: bool) -> bool:
        current = sys.gettrace()
        self._function = current or self._function
        sys.settrace(self._function if is_on else None)
        return current is not None


def _on_call(frame: FrameType, event: str, argument: object) -> Any:
    zone = zones[frame.f_code.co_filename]
    if zone is _RUNTIME:
        caller = frame.f_back
        if caller and zones[caller.f_code.co_filename] is _TESTS and _is_told(frame):
            _note("calls", caller)
        if (running := scheduling.active) and running.switches_in_the_runtime:
            is_wanted = not running.ambush or hazards_of(frame.f_code, running.ambush)
            return _in_runtime if is_wanted else None
    elif zone is _TESTS:
        if _is_an_entry(frame):
            is_new = frame.f_lineno == frame.f_code.co_firstlineno
            _note("starts" if is_new else "resumes", frame)
        frame.f_trace_opcodes = bool(_splits(frame.f_code))
        return _in_tests
    elif zone is Zone.LIBRARY and _is_a_threads_target(frame) and (scheduler := here()):
        # It may never wait, and so this is the one place where it can be held.
        scheduler.step(site_of(frame, _LINE), True)
    return None


@functools.cache
def _splits(code: CodeType) -> frozenset[int]:
    """Return where the code stores to a shared place that the same line has read."""
    offsets, line = set(), None
    read: set[tuple[str, object]] = set()
    for step in dis.get_instructions(code):
        if step.positions and step.positions.lineno != line:
            read, line = set(), step.positions.lineno
        verb, _, kind = step.opname.partition("_")
        if verb == "STORE" and (kind, step.argval) in read and kind in _SHARED:
            offsets.add(step.offset)
        elif verb == "LOAD":
            read.add((kind, step.argval))
        elif step.opname == "BINARY_SUBSCR" or step.argrepr == "[]":
            read.add(("SUBSCR", None))
    return frozenset(offsets)


def _in_tests(frame: FrameType, event: str, argument: Any) -> Any:
    if event == "line":
        if scheduler := here():
            scheduler.step(site_of(frame, _LINE), True)
    elif event == "opcode":
        if frame.f_lasti in _splits(frame.f_code) and (scheduler := here()):
            scheduler.step(site_of(frame, Point.STORE), True)
    elif event == "return" and _is_an_entry(frame):
        _note("leaves" if frame.f_code.co_flags & _CAN_RESUME else "ends", frame)
    elif event == "exception":
        _note_error(frame, *argument)
    return _in_tests


def _in_runtime(frame: FrameType, event: str, argument: object) -> Any:
    if event == "line" and (scheduler := here()):
        if not scheduler.ambush:
            scheduler.step(site_of(frame, _LINE), False)
        elif point := hazards_of(frame.f_code, scheduler.ambush).get(frame.f_lineno):
            scheduler.step(site_of(frame, point), False)
    return _in_runtime


def _is_an_entry(frame: FrameType) -> bool:
    """Say whether the runtime, a thread or a pool of threads has called it."""
    if (caller := frame.f_back) is None or not _is_told(frame):
        return False
    return zones[caller.f_code.co_filename] is _RUNTIME or _is_a_threads_target(frame)


def _is_a_threads_target(frame: FrameType) -> bool:
    code = frame.f_back.f_code if frame.f_back else frame.f_code
    return code.co_name == "run" and zones[code.co_filename] is Zone.SYNCHRONIZATION


def _is_told(frame: FrameType) -> bool:
    return not frame.f_code.co_name.startswith(_UNTOLD)


def _note(verb: str, frame: FrameType) -> None:
    if (scheduler := here()) and not scheduler.running.unswitchable:
        scheduler.note(verb, site_of(frame, _LINE))


def _note_error(
    frame: FrameType, kind: type, error: object, traceback: TracebackType | None
) -> None:
    """Tell of an error that comes out of the runtime, since the test may catch it."""
    inner = traceback and traceback.tb_next
    is_runtimes = inner and zones[inner.tb_frame.f_code.co_filename] is _RUNTIME
    if is_runtimes and not issubclass(kind, _ENDS_OF_ITERATION):
        _note(f"gets {kind.__name__} in", frame)


def _unseen(function: Callable[..., Any]) -> Callable[..., Any]:
    def run_unseen(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with unswitchable():
            return function(*args, **kwargs)

    return run_unseen


def install() -> None:
    # Python 3.12 traces opcodes only if some frame has asked before tracing starts.
    sys._getframe().f_trace_opcodes = True
    # What is imported already and what is logged depend on pytest's arguments. And an
    # import holds a real lock.
    machinery: Any = importlib._bootstrap
    machinery._find_and_load = _unseen(machinery._find_and_load)
    logging.Logger.handle = _unseen(logging.Logger.handle)  # type: ignore[method-assign]
    _share_with_debuggers()


def _share_with_debuggers() -> None:
    """A thread has one trace function, so a debugger's must do our work too."""
    dispatch = _unseen(bdb.Bdb.trace_dispatch)

    def trace_dispatch(self: Any, frame: FrameType, event: str, argument: Any) -> Any:
        dispatch(self, frame, event, argument)
        zone = zones[frame.f_code.co_filename]
        if event == "call":
            _on_call(frame, event, argument)
        elif zone is _TESTS:
            _in_tests(frame, event, argument)
        elif zone is _RUNTIME and required().switches_in_the_runtime:
            _in_runtime(frame, event, argument)
        return self.trace_dispatch

    def set_continue(self: Any) -> None:
        self._set_stopinfo(self.botframe, None, -1)  # and goes on tracing

    bdb.Bdb.trace_dispatch = trace_dispatch  # type: ignore[method-assign,assignment]
    bdb.Bdb.set_continue = set_continue  # type: ignore[method-assign]
