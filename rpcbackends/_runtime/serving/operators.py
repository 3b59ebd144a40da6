"""Records the operators that served functions run, through torch's profiler."""

import collections
import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from rpcbackends import _torch
from rpcbackends.observe.trace import Span

_MARK = "rpcbackends.call"


def recording(spans: collections.deque[Span], function: Any) -> Callable[..., Any]:
    """Return a function that adds the operators of each run to `spans`."""
    if _torch.is_profiling():  # its caller's profiler has this thread
        return function
    return functools.partial(_run, spans, function)


def _run(
    spans: collections.deque[Span], function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    # torch's other profiler allows one session in a process; this has one a thread.
    profile = _torch.thread_profiler()
    try:
        with profile:
            started = time.monotonic()
            with torch.autograd.profiler.record_function(_MARK):
                return function(*args, **kwargs)
    finally:
        events = profile.function_events or ()
        marks = [event.time_range.start for event in events if event.name == _MARK]
        for event in events if marks else ():
            if event.name != _MARK and not event.name.startswith("profiler::"):
                span = event.time_range.start, event.time_range.end
                start, end = (started + (moment - marks[0]) / 1e6 for moment in span)
                spans.append(Span("operators", event.name, start, end))
