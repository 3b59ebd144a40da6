"""Draws a run as a sequence diagram, in one HTML file that needs nothing else."""

import html
import re
import string
import textwrap
from collections.abc import Sequence
from importlib import resources

from rpctest.simulation.conducting.trace import Event, Topic
from rpctest.simulation.search import story

_MARGIN, _COLUMN, _ROW, _TOP = 110, 400, 20, 44
_LABEL_CHARACTERS = 54
_MOST_EVENTS = 1500
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff]")


def as_html(title: str, summary: str, events: Sequence[Event], ranks: int) -> str:
    page = resources.files(__package__).joinpath("diagram.html").read_text("utf-8")
    omitted = max(len(events) - _MOST_EVENTS, 0)
    return string.Template(page).substitute(
        title=_escape(title),
        summary=_escape(summary),
        omitted=f"The first {omitted} events are left out." if omitted else "",
        drawing=_draw(story.in_order(events)[omitted:], ranks),
    )


def _escape(text: str) -> str:
    return html.escape(_UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text))


def _x(rank: int) -> int:
    return _MARGIN + rank * _COLUMN


def _draw(events: Sequence[Event], ranks: int) -> str:
    # Rows are evenly spaced: a run's events are microseconds or minutes apart.
    moments = [(event.time, 1, n) for n, event in enumerate(events)]
    moments += [(e.arrival, 0, n) for n, e in enumerate(events) if e.arrival]
    starts, arrivals, labels = {}, {}, []
    y = _TOP
    for time, is_start, n in sorted(moments):
        if not is_start:
            arrivals[n] = y - _ROW // 2
            y += _ROW // 4
            continue
        starts[n] = y
        lines = textwrap.wrap(story.sentence(events[n]), _LABEL_CHARACTERS, max_lines=4)
        labels.append(_label(events[n], story.timestamp(time), lines, y))
        y += _ROW * len(lines)
    lanes = [
        f'<line class="lane" x1="{_x(rank)}" x2="{_x(rank)}" y1="22" y2="{y}"/>'
        f'<text class="rank" x="{_x(rank)}" y="14">rank {rank}</text>'
        for rank in range(ranks)
    ]
    arrows = [
        _arrow(event, starts[n], arrivals.get(n))
        for n, event in enumerate(events)
        if event.topic is Topic.MESSAGE
    ]
    size = f'width="{_x(ranks) + 20}" height="{y + _ROW}"'
    return "\n".join([f'<svg role="img" {size}>', *lanes, *arrows, *labels, "</svg>"])


def _classes(event: Event) -> str:
    return event.topic.value + " chosen" * bool(event.choice)


def _label(event: Event, when: str, lines: Sequence[str], y: int) -> str:
    x = _x(event.rank)
    spans = "".join(
        f'<tspan x="{x + 10}" y="{y + 4 + n * _ROW}">{_escape(line)} </tspan>'
        for n, line in enumerate(lines)
    )
    return (
        f'<g class="{_classes(event)}"><title>{_escape(story.sentence(event))}</title>'
        f'<text class="time" x="{_MARGIN - 20}" y="{y + 4}">{when}</text>'
        f'<circle cx="{x}" cy="{y}" r="3"/><text>{spans}</text></g>'
    )


def _arrow(event: Event, start: int, arrival: int | None) -> str:
    source, target = _x(event.rank), _x(event.target or 0)
    if arrival is None:  # it stops halfway
        kind, target, arrival = "lost", (source + target) // 2, start + _ROW // 2
    else:
        kind = "arrow"
    return (
        f'<line class="{kind} {_classes(event)}" '
        f'x1="{source}" y1="{start}" x2="{target}" y2="{arrival}"/>'
    )
