"""Draws a run as a sequence diagram, in one HTML file that needs nothing else.

Each event has a row, and its words stand to the right of all the lanes. So no label
can meet another, or a lane or an arrow, however many ranks and threads there are.
"""

import bisect
import html
import itertools
import re
import string
import textwrap
from collections.abc import Iterator, Sequence
from importlib import resources

from rpctest.simulation.conducting.run import BODY_STARTS
from rpctest.simulation.conducting.trace import Event, Topic, place
from rpctest.simulation.search import story
from rpctest.simulation.search.lanes import Lane, Lanes, Span

_MARGIN, _LANE, _LEAST_RANK, _GAP, _ROW = 100, 28, 64, 10, 20
_CHARACTER = 7.3  # the width of one, in the page's font
_LABEL_CHARACTERS, _NAME_CHARACTERS = 84, 22
_MOST_EVENTS = 1500
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff]")


def as_html(
    title: str, summary: str, stages: Sequence[tuple[str, Sequence[Event]]]
) -> str:
    page = resources.files(__package__).joinpath("diagram.html").read_text("utf-8")
    return string.Template(page).substitute(
        title=_escape(title),
        summary=_escape(summary),
        drawings="\n".join(line for stage in stages for line in _section(*stage)),
    )


def _section(title: str, events: Sequence[Event]) -> Iterator[str]:
    # Start-up is left out, unless it has a part in the failure.
    starts = (n for n, e in enumerate(events) if e.choice or e.text == BODY_STARTS)
    events = story.in_order(events[next(starts, 0) :])
    omitted = max(len(events) - _MOST_EVENTS, 0)
    yield "<section>"
    if title:
        yield f"<h2>{_escape(title.capitalize())}</h2>"
    if omitted:
        yield f"<p>The first {omitted} events are left out.</p>"
    yield from _Drawing(events[omitted:]).lines()
    yield "</section>"


def _escape(text: str) -> str:
    return html.escape(_UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text))


class _Drawing:
    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        self._lanes = Lanes(events)
        self._names = {
            lane: (
                name[: _NAME_CHARACTERS - 1] + "…" if name[_NAME_CHARACTERS:] else name
            )
            for lane, name in self._lanes.names.items()
        }
        self._place_lanes()
        self._place_rows()

    def _place_lanes(self) -> None:
        self._x: dict[Lane, int] = {}
        self._bands: dict[int, tuple[int, int]] = {}  # each rank's left edge and width
        left = _MARGIN
        for rank, group in itertools.groupby(self._names, lambda lane: lane.rank):
            lanes = list(group)
            width = max(len(lanes) * _LANE, _LEAST_RANK)
            first = left + (width - (len(lanes) - 1) * _LANE) // 2
            self._x |= {lane: first + n * _LANE for n, lane in enumerate(lanes)}
            self._bands[rank] = left, width
            left += width + _GAP
        owners = map(self._owner, self._names)
        self._owners_x = left
        self._labels_x = left + round(
            (max(map(len, owners), default=0) + 2) * _CHARACTER
        )
        self._width = self._labels_x + round((_LABEL_CHARACTERS + 1) * _CHARACTER)

    def _place_rows(self) -> None:
        """Rows are evenly spaced: a run's events are microseconds or minutes apart."""
        events = self._events
        self._times = [event.time for event in events]
        self._labels = [
            textwrap.wrap(_words(event), _LABEL_CHARACTERS, max_lines=4)
            for event in events
        ]
        heights = (_ROW * len(lines) for lines in self._labels)
        self._y = list(itertools.accumulate(heights, initial=_ROW))

    def _y_at(self, time: float) -> int:
        """Return the place just above the first row that is not earlier."""
        return self._y[bisect.bisect_left(self._times, time)] - _ROW // 3

    def _owner(self, lane: Lane) -> str:
        return f"rank {lane.rank} {self._names[lane]}"

    def lines(self) -> Iterator[str]:
        yield from self._heading()
        yield f'<svg role="img" width="{self._width}" height="{self._y[-1]}">'
        yield from self._backdrop(self._y[-1])
        for x in self._x.values():
            yield f'<line class="lane" x1="{x}" x2="{x}" y1="0" y2="{self._y[-1]}"/>'
        spans = self._lanes.spans(self._events)
        yield from map(self._span, sorted(spans, key=lambda span: span.first))
        for event, y in zip(self._events, self._y, strict=False):
            if event.topic is Topic.MESSAGE:
                yield self._arrow(event, y)
        yield from map(self._row, self._events, self._y, self._labels)
        yield "</svg>"

    def _backdrop(self, height: int) -> Iterator[str]:
        for left, width in self._bands.values():
            yield f'<rect class="band" x="{left}" width="{width}" height="{height}"/>'

    def _heading(self) -> Iterator[str]:
        longest = max(map(len, self._names.values()), default=0)
        height = round(longest * _CHARACTER) + 2 * _ROW
        yield f'<svg class="heading" width="{self._width}" height="{height}">'
        yield from self._backdrop(height)
        for rank, (left, width) in self._bands.items():
            middle = left + width // 2
            yield f'<text class="rank" x="{middle}" y="16">rank {rank}</text>'
        for lane, name in self._names.items():
            turned = f"translate({self._x[lane] + 4} {height - 6}) rotate(-90)"
            yield f'<text class="thread" transform="{turned}">{_escape(name)}</text>'
        yield "</svg>"

    def _span(self, span: Span) -> str:
        x, top = self._x[self._lanes.of(self._events[span.first])], self._y[span.first]
        bottom = self._y[-1 if span.last is None else span.last]
        if span.until is not None:
            bottom = self._y_at(span.until)
        if span.kind == "collective":  # these can overlap in any way
            return f'<path class="collective" d="M{x} {top}h9V{bottom}h-9"/>'
        size = f'width="8" height="{bottom - top}"'
        return f'<rect class="{span.kind}" x="{x - 4}" y="{top}" {size}/>'

    def _arrow(self, event: Event, y: int) -> str:
        source = self._x[self._lanes.of(event)]
        target = self._x[self._lanes.of_target(event)]
        if event.arrival is None:  # it stops halfway
            kind, target, end = "lost", (source + target) // 2, y + _ROW // 2
        else:
            kind, end = "arrow", self._y_at(event.arrival)
        return (
            f'<line class="{kind} {_classes(event)}" '
            f'x1="{source}" y1="{y}" x2="{target}" y2="{end}"/>'
        )

    def _row(self, event: Event, y: int, lines: Sequence[str]) -> str:
        lane, base, left = self._lanes.of(event), y + 4, self._labels_x
        spans = "".join(
            f'<tspan x="{left}" y="{base + n * _ROW}">{_escape(line)} </tspan>'
            for n, line in enumerate(lines)
        )
        x, when = self._x[lane], story.timestamp(event.time)
        return (
            f'<g class="{_classes(event)}">'
            f"<title>{_escape(_words(event))}</title>"
            f'<line class="leader" x1="{x}" x2="{self._owners_x}" y1="{y}" y2="{y}"/>'
            f'<circle cx="{x}" cy="{y}" r="3"/>'
            f'<text class="time" x="{_MARGIN - _GAP}" y="{base}">{when}</text>'
            f'<text class="owner" x="{self._owners_x}" y="{base}">'
            f"{_escape(self._owner(lane))}</text><text>{spans}</text></g>"
        )


def _words(event: Event) -> str:
    return story.sentence(event) + (place(event.site) if event.site else "")


def _classes(event: Event) -> str:
    return event.topic.value + " chosen" * bool(event.choice)
