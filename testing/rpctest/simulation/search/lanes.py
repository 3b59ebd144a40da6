"""Says where a diagram puts each event: in which lane, and within what span."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rpctest.simulation import turns
from rpctest.simulation.choices import Switch
from rpctest.simulation.conducting.trace import Event, Topic

_MAIN, _NETWORK = 0, -1
_OPENING, _CLOSING = ("starts", "resumes"), ("ends", "leaves")


class Lane(NamedTuple):
    rank: int
    thread: int


class Span(NamedTuple):
    """What a thread was in the middle of, from an event until a time or an event."""

    kind: str
    first: int  # the number of an event, as is `last`
    last: int | None = None
    until: float | None = None  # with neither, it never ended


class Lanes:
    """A thread gets a lane if it does more than carry the runtime's messages."""

    def __init__(self, events: Sequence[Event]) -> None:
        self.names: dict[Lane, str] = {}
        names = self.names
        for event in events:
            if event.topic is not Topic.MESSAGE:
                number, name = event.thread or (_MAIN, "")
                names[Lane(event.rank, number)] = _short(number, name)
        for event in events:
            if event.topic is Topic.MESSAGE:
                names.setdefault(self.of(event), "network")
                names.setdefault(self.of_target(event), "network")
        self.names = dict(sorted(names.items()))

    def of(self, event: Event) -> Lane:
        if event.topic is not Topic.MESSAGE:
            return Lane(event.rank, event.thread.number if event.thread else _MAIN)
        if event.thread and Lane(event.rank, event.thread.number) in self.names:
            return Lane(event.rank, event.thread.number)
        return Lane(event.rank, _NETWORK)

    def of_target(self, message: Event) -> Lane:
        return Lane(message.target or 0, _NETWORK)

    def spans(self, events: Sequence[Event]) -> Iterator[Span]:
        numbers = {id(event): n for n, event in enumerate(events)}
        entered: dict[Lane, list[int]] = {lane: [] for lane in self.names}
        for n, event in enumerate(events):
            functions = entered[self.of(event)]
            verb = event.subject.verb if isinstance(event.subject, turns.Note) else ""
            if verb in _OPENING:
                functions.append(n)
            elif verb in _CLOSING and functions:
                yield Span("function", functions.pop(), n)
            elif id(event.start) in numbers:
                yield Span("collective", numbers[id(event.start)], n)
            elif isinstance(event.choice, Switch) and event.choice.pause:
                yield Span("held", n, until=event.time + event.choice.pause)
        yield from (Span("function", n) for left in entered.values() for n in left)


def _short(number: int, name: str) -> str:
    if number == _MAIN:
        return "main"
    if name.startswith("Thread-"):  # which has its number already
        return name
    return f"{name.removeprefix('rpcbackends-').removeprefix('rpctest-')} #{number}"
