"""Tells a failing run in a few lines."""

import collections
from collections.abc import Sequence

from rpctest.simulation import turns
from rpctest.simulation.choices import Choice, Collect, Delay, Fault, Liberty, Switch
from rpctest.simulation.conducting.trace import Event, Topic, duration

_NOUNS = {
    Fault: "fault",
    Switch: "forced switch",
    Delay: "slow message",
    Liberty: "backend's choice",
    Collect: "garbage collection",
}
_MOST_CHOICES = 10
_BEFORE, _AFTER, _AT_THE_END = 1, 4, 6  # of the test's own events
_WITHOUT_CHOICES = 14


def count(choices: Sequence[Choice]) -> str:
    counts = collections.Counter(map(type, choices))
    parts = [
        f"{counts[kind]} {noun}{('es' if kind is Switch else 's') * (counts[kind] > 1)}"
        for kind, noun in _NOUNS.items()
        if counts[kind]
    ]
    return ", ".join(parts) or "no fault, forced switch or slow message"


def in_order(events: Sequence[Event]) -> list[Event]:
    return sorted(events, key=lambda event: event.time)


def timestamp(time: float) -> str:
    seconds = time - turns.START
    return f"{seconds:.4f} s" if seconds >= 10 else f"{seconds * 1000:.3f} ms"


def sentence(event: Event) -> str:
    if isinstance(event.choice, Delay):
        return f"{event.text}, delayed by {duration(event.choice.seconds)}"
    return event.text


def stages_to_tell(
    stages: Sequence[Sequence[Event]], titles: Sequence[str]
) -> list[tuple[str, Sequence[Event]]]:
    """Return the stage that failed, after each earlier one that has a choice."""
    *earlier, last = zip(titles, stages, strict=False)
    return [*(s for s in earlier if any(event.choice for event in s[1])), last]


def tell_stages(stages: Sequence[Sequence[Event]], titles: Sequence[str]) -> list[str]:
    told = stages_to_tell(stages, titles)
    if len(told) == 1:
        return tell(told[0][1])
    parts = ([f"In {title}:", *tell(events)] for title, events in told)
    return [line for part in parts for line in part]


def tell(events: Sequence[Event]) -> list[str]:
    """Return each choice, marked with a star, amid what the test's code did."""
    told = [
        event
        for event in in_order(events)
        if event.choice or event.topic in (Topic.CODE, Topic.FAULT, Topic.FAILURE)
    ]
    marked = [n for n, event in enumerate(told) if event.choice][-_MOST_CHOICES:]
    last = _AT_THE_END if marked else _WITHOUT_CHOICES
    shown = set(range(len(told) - last, len(told)))
    for n in marked:
        shown.update(range(n - _BEFORE, n + _AFTER + 1))
    lines = []
    for n, event in enumerate(told):
        if n in shown:
            star = "*" if event.choice else " "
            when = timestamp(event.time)
            lines.append(f"{star} {when:>11}  rank {event.rank}  {sentence(event)}")
        elif n - 1 in shown:
            lines.append(f"{'...':>13}")
    return lines
