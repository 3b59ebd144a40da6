"""Spans from many workers as one trace, in the JSON format that Perfetto opens."""

import collections
import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

MOST_SPANS = 1_000_000  # on one worker; the oldest give way
_TRACKS = ("outgoing", "incoming", "backward", "gradients", "operators")
_ROWS_PER_TRACK = 100_000


class Span(NamedTuple):
    """One bar in a trace: a call, a backward pass or an operator."""

    track: str  # one of _TRACKS
    name: str
    start: float  # on the worker's monotonic clock
    end: float
    # An arrow joins the two spans that have the same `arrow`, from the one that sends.
    arrow: str | None = None
    sends: bool = False
    peer: str | None = None
    failed: bool = False


class Timeline(NamedTuple):
    """One worker's spans, and how its clock differs from the collecting worker's."""

    worker: str
    rank: int
    clock_offset: float  # subtracted from its times
    spans: Sequence[Span]


def new_recording() -> collections.deque[Span]:
    return collections.deque(maxlen=MOST_SPANS)


def to_trace_events(timelines: Sequence[Timeline]) -> dict[str, Any]:
    # Perfetto drops what starts before zero, as a call already in flight would.
    origin = min(
        (span.start - line.clock_offset for line in timelines for span in line.spans),
        default=0.0,
    )
    events: list[dict[str, Any]] = []
    ends: dict[str, dict[bool, dict[str, Any]]] = collections.defaultdict(dict)
    for timeline in timelines:
        pid = timeline.rank + 1  # viewers treat process 0 specially
        events.append(_label("process_name", pid, 0, timeline.worker))
        rows = {}
        for row, span in _in_rows(timeline.spans):
            tid = _TRACKS.index(span.track) * _ROWS_PER_TRACK + row + 1
            rows[tid] = span.track
            start = round((span.start - timeline.clock_offset - origin) * 1e6, 3)
            place = {"pid": pid, "tid": tid, "ts": start}
            events.append(
                {
                    "ph": "X",
                    "name": span.name,
                    "cat": span.track,
                    "dur": round((span.end - span.start) * 1e6, 3),
                    "args": {"peer": span.peer, "failed": span.failed},
                    **place,
                }
            )
            if span.arrow is not None:
                ends[span.arrow][span.sends] = place
        events += [_label("thread_name", pid, *row) for row in rows.items()]
    for number, pair in enumerate(ends.values(), 1):
        if len(pair) == 2:
            arrow = {"name": "message", "cat": "rpc", "id": number}
            events.append({"ph": "s", **arrow, **pair[True]})
            events.append({"ph": "f", "bp": "e", **arrow, **pair[False]})
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _label(kind: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}


def _in_rows(spans: Iterable[Span]) -> Iterator[tuple[int, Span]]:
    """Give each span the first row of its track that is free, since calls overlap."""
    busy: dict[str, list[tuple[float, int]]] = collections.defaultdict(list)
    free: dict[str, list[int]] = collections.defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start):
        taken, spare = busy[span.track], free[span.track]
        while taken and taken[0][0] < span.start:
            heapq.heappush(spare, heapq.heappop(taken)[1])
        row = heapq.heappop(spare) if spare else len(taken)
        heapq.heappush(taken, (span.end, row))
        yield row, span
