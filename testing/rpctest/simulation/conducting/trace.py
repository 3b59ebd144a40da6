"""The record of a run: what happened, where, and at what virtual time."""

import enum
import itertools
import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass

from rpctest.simulation import turns
from rpctest.simulation.choices import Choice, Collect, Fault, FaultKind, Point, Site

_MOMENTS = {
    Point.WAKE: "as it wakes from",
    Point.STORE: "between the read and the write of",
    Point.FILE: "in the middle of",
}


class Topic(enum.Enum):
    MESSAGE = "message"
    CODE = "code"  # what the test's own code does
    HARNESS = "harness"  # barriers, flags, and the phases of the test
    SWITCH = "switch"
    FAULT = "fault"
    FAILURE = "failure"


@dataclass(slots=True)
class Event:
    time: float
    rank: int
    topic: Topic
    subject: object  # text, or what `text` describes when asked
    choice: Choice | None = None  # the departure from the plain schedule that it shows
    target: int | None = None  # of a message, as are the next three
    site: Site | None = None
    arrival: float | None = None
    checksum: int = 0
    thread: turns.Thread | None = None
    start: "Event | None" = None  # of the collective that it ends

    @property
    def text(self) -> str:
        match self.subject:
            case turns.Note() as note:
                return _describe_note(note)
            case turns.FileStep(verb, name, site):
                return f"{verb} {name}{place(site)}"
            case turns.Made() as made:
                return _describe_made(made)
            case Fault() as fault:
                return _describe_fault(fault)
        return str(self.subject)

    def __str__(self) -> str:
        text = self.text
        if isinstance(step := self.subject, turns.FileStep):
            text = f"{step.verb} a file{place(step.site)}"  # its name may hold a pid
        line = f"{self.time - turns.START:.7f} rank {self.rank} {text}"
        if self.topic is Topic.MESSAGE:
            fate = f"{self.arrival - turns.START:.7f}" if self.arrival else "never"
            line += f" [content {self.checksum:08x}, arrives {fate}]"
        elif self.checksum:
            line += f" [content {self.checksum:08x}]"
        return line


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {' and '.join(map(str, ranks))}"


def first_difference(first: Sequence[str], second: Sequence[str]) -> str | None:
    """Show where two traces part, if they do."""
    pairs = itertools.zip_longest(first, second, fillvalue="(the run has ended)")
    for number, (one, other) in enumerate(pairs):
        if one != other:
            shared = "".join(f"  both:   {line}\n" for line in first[:number][-3:])
            return f"at event {number + 1}:\n{shared}  first:  {one}\n  second: {other}"
    return None


def _place(site: Site) -> str:
    return f"{site.function} ({os.path.basename(site.file)}:{site.line})"


def place(site: Site) -> str:
    """Return the end of a sentence, which is empty outside the test's own code."""
    return f", in {_place(site)}" if site.file else ""


def _source(site: Site) -> str:
    return linecache.getline(site.file, site.line or 0).strip()


def _thread(name: str) -> str:
    return "" if name == "MainThread" else f" [{name.removeprefix('rpcbackends-')}]"


def _describe_note(note: turns.Note) -> str:
    if note.verb == "calls":
        return f"in {_place(note.site)}: {_source(note.site)}"
    return f"{note.verb} {_place(note.site)}"


def _describe_made(made: turns.Made) -> str:
    choice, site = made.choice, made.choice.site
    if isinstance(choice, Collect):
        what = "collects garbage"
    else:
        what = f"is held for {duration(choice.pause)}" if choice.pause else "gives way"
    if not site.file:
        return f"{what} as it wakes{_thread(made.thread)}"
    when = _MOMENTS.get(site.point, "before")
    return f"{what} in {_place(site)}{_thread(made.thread)}, {when}: {_source(site)}"


def _describe_fault(fault: Fault) -> str:
    lasting = duration(fault.seconds)
    others = name_ranks(fault.ranks[1:])
    match fault.kind:
        case FaultKind.KILL:
            return "is killed"
        case FaultKind.RESTART:
            return f"is killed, to restart in {lasting}"
        case FaultKind.FREEZE:
            return f"freezes for {lasting}"
        case FaultKind.CUT:
            return f"loses its connection to {others}"
    company = f", with {others}," if fault.ranks[1:] else ""
    return f"is cut off{company} from the rest for {lasting}"
