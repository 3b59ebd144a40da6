"""Works out what happened before what, and so which uses of a file were a race.

That two uses came in the right order in this run proves nothing. They are ordered only
if a chain of collectives, messages or other signals leads from one to the other. Each
rank has a vector clock, which a signal carries from its sender to its receiver.

Events arrive from the ranks in no common order, so they are logged, and replayed by
their times. A rank tells of a release before it makes it, and of an acquire after,
so the replay meets every cause before its effect.

Nobody sees a collective end if C++ waits for it. So a rank hears from each source of a
call as soon as that source has made it too. That can only add order, and so can only
hide a race.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rpctest.checks import events
from rpctest.checks.events import FileUsed, Use
from rpctest.collectives import calls
from rpctest.usercode import closest, format_stacks

Clock = dict[int, int]

_LONGEST_LOG = 100_000
_FROM_THE_ROOT = ("broadcast", "scatter")
_TO_THE_ROOT = ("reduce", "gather")
_CONFLICTS = {
    Use.READ: (Use.WRITE, Use.REMOVE),
    Use.WRITE: (Use.READ, Use.WRITE, Use.REMOVE),
    Use.REMOVE: (Use.READ, Use.WRITE),
}


class _Access(NamedTuple):
    rank: int
    tick: int  # of the rank's own clock
    event: FileUsed


class _Wait(NamedTuple):
    """A call, whose caller has yet to hear from some of its sources."""

    arrivals: dict[int, Clock]  # by position in the group; shared by the callers
    sources: set[int]


@dataclass
class _Rank:
    clock: Clock
    world: int = 0
    waits: list[_Wait] = field(default_factory=list)
    deferred: dict[int, _Wait] = field(default_factory=dict)  # by call
    counts: Counter[Hashable] = field(default_factory=Counter)
    last_counted: Hashable = None
    takes_any_source: bool = False
    # A file's use is told before it is made, so these are acquired once more later.
    channels: list[Hashable] = field(default_factory=list)
    looked_for: str | None = None


class Order:
    """The happens-before relation of one world's ranks."""

    def __init__(self) -> None:
        self._log: list[tuple[float, int, events.Event]] = []
        self._ranks: dict[int, _Rank] = {}
        self._channels: dict[Hashable, Clock] = defaultdict(dict)
        self._rounds: dict[Hashable, dict[int, Clock]] = {}
        self._accesses: dict[str, dict[tuple[int, Use], _Access]] = defaultdict(dict)
        self._makers: dict[str, dict[int, _Access]] = defaultdict(dict)  # of folders
        self._locks: set[str] = set()
        self._races: dict[str, tuple[_Access, _Access]] = {}

    def add(self, rank: int, time: float, event: events.Event) -> None:
        self._log.append((time, rank, event))
        if len(self._log) > _LONGEST_LOG:
            self._replay(_LONGEST_LOG // 2)

    def take_races(self, lost: set[int]) -> list[str]:
        """Describe the new races. Others may have waited for a `lost` rank's death."""
        self._replay(len(self._log))
        races, self._races = self._races, {}
        by_lines = {
            frozenset(access.event.stack for access in race): race
            for path, race in reversed(races.items())
            if path not in self._locks and race[0].rank not in lost
        }
        return [_describe(*race) for race in reversed(by_lines.values())]

    def _replay(self, count: int) -> None:
        self._log.sort(key=lambda entry: entry[0])
        due, self._log = self._log[:count], self._log[count:]
        for _, number, event in due:
            rank = self._ranks.setdefault(number, _Rank({number: 1}))
            self._catch_up(rank)
            match event:
                case events.Released(channel):
                    _join(self._channels[channel], self._tick(number))
                case events.Acquired(channel):
                    self._acquire(rank, channel)
                case calls.Joined():
                    rank.world += 1
                case calls.Call():
                    self._call(number, event)
                case calls.Refused():
                    rank.counts[rank.last_counted] -= 1
                case calls.Waited(call) if call in rank.deferred:
                    rank.waits.append(rank.deferred.pop(call))
                case FileUsed():
                    self._use_file(number, event)

    def _tick(self, number: int) -> Clock:
        """Return what a signal from the rank carries: all that it has done so far."""
        clock = self._ranks[number].clock
        carried = dict(clock)
        clock[number] += 1
        return carried

    def _acquire(self, rank: _Rank, channel: Hashable) -> None:
        _join(rank.clock, self._channels.get(channel, {}))

    def _catch_up(self, rank: _Rank) -> None:
        for arrivals, sources in rank.waits:
            for source in sources & arrivals.keys():
                _join(rank.clock, arrivals[source])
                sources.remove(source)
        rank.waits = [wait for wait in rank.waits if wait.sources]
        while rank.channels:
            self._acquire(rank, rank.channels.pop())

    def _call(self, number: int, call: calls.Call) -> None:
        rank, signature, own = self._ranks[number], call.signature, call.position
        operation, peer = signature.operation, signature.peer
        group = rank.world, call.group, call.backend, call.members
        carried = self._tick(number)
        line: Hashable = group
        size = len(call.members)
        sources = set(range(size))
        if operation == calls.NEW_GROUP:  # its store orders the members
            return
        if operation == calls.SEND:
            line, size, sources = (group, own, peer, signature.tag), 2, set()
            _join(self._channels[group, peer], carried)
        elif operation == calls.RECEIVE:
            rank.takes_any_source |= peer is None
            if peer is None or rank.takes_any_source:  # so the counts are unknown
                rank.waits.append(_Wait({-1: self._channels[group, own]}, {-1}))
                return
            line, size, sources = (group, peer, own, signature.tag), 2, {peer}
        elif operation in _FROM_THE_ROOT:
            sources &= {signature.root}
        elif operation in _TO_THE_ROOT and own != signature.root:
            sources = set()
        rank.counts[line] += 1
        rank.last_counted = line
        key = line, rank.counts[line]
        arrivals = self._rounds.setdefault(key, {})
        arrivals[own] = carried
        if len(arrivals) == size:
            del self._rounds[key]
        if call.is_deferred:
            rank.deferred[call.id] = _Wait(arrivals, sources)
        else:
            rank.waits.append(_Wait(arrivals, sources))

    def _use_file(self, number: int, event: FileUsed) -> None:
        """A name is a signal too: to see a file is to come after its creation."""
        rank, (path, use, _) = self._ranks[number], event
        if use is Use.LOCK:
            self._locks.add(path)
            return
        if use is not Use.WRITE:
            rank.channels += [("names in", path)] if use is Use.LIST else []
            rank.channels += _with_parents(path)
            for channel in rank.channels:
                self._acquire(rank, channel)
        if use is Use.MAKE:
            self._makers[path][number] = _Access(number, rank.clock[number], event)
        if use in (Use.WRITE, Use.REMOVE, Use.PUBLISH, Use.MAKE):
            # The content comes after the name, so a write is past this tick.
            carried = self._tick(number)
            for channel in (path, ("names in", os.path.dirname(path))):
                _join(self._channels[channel], carried)
        # A rank that waits for a file and then removes it, unread, takes it as a flag.
        is_flag = use is Use.REMOVE and rank.looked_for == path
        rank.looked_for = path if use is Use.LOOK else None
        if use not in _CONFLICTS:
            return
        access = _Access(number, rank.clock[number], event)
        for (other, other_use), earlier in self._accesses[path].items():
            if (
                other_use in _CONFLICTS[use]
                and earlier.tick > rank.clock.get(other, 0)
                and not (is_flag and other_use is Use.WRITE)
            ):
                self._races.setdefault(path, (earlier, access))
        self._accesses[path][number, use] = access
        # A file's folder must be there first. If several ranks made it, any will do.
        makers = list(self._makers.get(os.path.dirname(path), {}).values())
        if makers and all(made.tick > rank.clock.get(made.rank, 0) for made in makers):
            self._races.setdefault(makers[0].event.path, (makers[0], access))


def _join(clock: Clock, other: Clock) -> None:
    for rank, tick in other.items():
        if tick > clock.get(rank, 0):
            clock[rank] = tick


def _with_parents(path: str) -> Iterator[str]:
    while path != (parent := os.path.dirname(path)):
        yield path
        path = parent


def _describe(first: _Access, second: _Access) -> str:
    kind, things, cure = "file", ("it", "it"), ""
    if first.event.use is Use.MAKE:
        kind, things = "folder", ("it", "a file in it")
        cure = ", or have every rank make the folder"
    elif first.event.use is second.event.use:
        cure = ", or have only one rank write it"
    rows = [
        f"  rank {rank} {event.use.value} {thing} at {closest(event.stack)}"
        for (rank, _, event), thing in zip((first, second), things, strict=True)
    ]
    stacks = {rank: event.stack for rank, _, event in (first, second)}
    return "\n".join(
        [
            f"ranks {first.rank} and {second.rank} race for the {kind} "
            f"{first.event.path}",
            "",
            *rows,
            "",
            "No collective or message orders the two, so either may come first. Put "
            f"a barrier between them{cure}.",
            "",
            format_stacks(stacks),
        ]
    )
