"""A trace of the whole group, recorded from any one worker."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Iterator
from typing import Any

from rpcbackends._runtime.current import current_agent
from rpcbackends.errors import RpcTimeoutError, ShutdownError, WorkerLostError
from rpcbackends.observe.trace import Span, Timeline, new_recording, to_trace_events
from rpcbackends.rpc.calls import rpc_sync
from rpcbackends.rpc.workers import get_worker_infos

logger = logging.getLogger(__name__)

_CLOCK_SAMPLES = 5


@contextlib.contextmanager
def trace(path: str | os.PathLike[str], *, operators: bool = False) -> Iterator[None]:
    """Record every worker's calls and backward passes during a `with` block.

    Use it on one worker at a time. The trace covers the workers that are live both when
    it starts and when it ends, the calls that end in between, and each worker's last
    million spans. A worker that is lost meanwhile is left out, with a warning. Clocks
    of different hosts are aligned to within half a round trip.

    Args:
        path: The JSON file to write, which https://ui.perfetto.dev opens.
        operators: Whether to add the torch operators that served functions and actors'
            methods run, at some cost to their speed. The bodies of coroutines and
            generators are left out.
    """
    workers = get_worker_infos()
    with open(path, "w") as file:  # first, so that a bad path wastes no run
        offsets = {}
        for worker in workers:
            with _leaving_out(worker.name):
                offset = _clock_offset(worker.name)
                rpc_sync(worker, _start_recording, (operators,))
                offsets[worker] = offset
        try:
            yield
        finally:
            timelines = []
            for worker, offset in offsets.items():
                with _leaving_out(worker.name):
                    spans = [Span(*row) for row in rpc_sync(worker, _stop_recording)]
                    timelines.append(Timeline(worker.name, worker.id, offset, spans))
            json.dump(to_trace_events(timelines), file)


@contextlib.contextmanager
def _leaving_out(worker: str) -> Iterator[None]:
    try:
        yield
    except (WorkerLostError, RpcTimeoutError, ShutdownError) as error:
        logger.warning("the trace leaves out %s: %s", worker, error)


def _clock_offset(worker: str) -> float:
    """Return its clock less ours, from the quickest of a few round trips."""
    samples = []
    for _ in range(_CLOCK_SAMPLES):
        before = time.monotonic()
        theirs = rpc_sync(worker, _read_clock)
        after = time.monotonic()
        # On one host the clocks are the same, and an estimate would only add error.
        offset = 0.0 if before <= theirs <= after else theirs - (before + after) / 2
        samples.append((after - before, offset))
    return min(samples)[1]


def _read_clock() -> float:
    return time.monotonic()


def _start_recording(operators: bool) -> None:
    observers = current_agent().observers
    observers.spans = new_recording()
    observers.operator_spans = observers.spans if operators else None


def _stop_recording() -> list[tuple[Any, ...]]:
    observers = current_agent().observers
    spans, observers.spans = list(observers.spans or ()), None
    observers.operator_spans = None
    return [tuple(span) for span in spans if not span.name.startswith(__name__)]
