"""Pairs up the collectives of all ranks. It does no I/O."""

import collections
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rpctest.collectives import calls
from rpctest.collectives.calls import NEW_GROUP, RECEIVE, SEND, Signature


class Entry(NamedTuple):
    """One rank's call. Ranks are the test's."""

    rank: int
    call: calls.Call
    time: float


@dataclass
class Group:
    """The calls of one process group that still lack a partner."""

    name: str
    ranks: tuple[int | None, ...]  # by position; None for one that has not joined yet
    counts: collections.Counter[int] = field(default_factory=collections.Counter)
    rounds: dict[int, dict[int, Entry]] = field(default_factory=dict)
    transfers: list[Entry] = field(default_factory=list)
    last_matched: Entry | None = None
    has_failed: bool = False  # a rank has seen an error, so counts may differ from here
    takes_any_source: bool = False

    def entries(self) -> Iterator[Entry]:
        for entries in self.rounds.values():
            yield from entries.values()
        yield from self.transfers


class Mismatch(NamedTuple):
    group: Group
    number: int | None  # of the collective, from 1; None for a send and its receive
    aspect: str
    entries: list[Entry]


class Ledger:
    """Follows the groups of default process groups that span all of a test's ranks."""

    def __init__(
        self, world_size: int, patience: float, clock: Callable[[], float]
    ) -> None:
        self.mismatch: Mismatch | None = None
        self.saw_errors: set[int] = set()
        self._world_size = world_size
        # A test that gives a call no longer than this may mean it to time out.
        self._patience = patience
        self._clock = clock
        # For each default group in turn: the test's rank at each of its own.
        self._worlds: list[dict[int, int]] = []
        self._world_of: dict[int, int | None] = {}
        self._lost: set[tuple[int, int]] = set()
        self._groups: dict[tuple[int, str, str, tuple[int, ...]], Group] = {}
        self._starting: dict[tuple[int, int], calls.Call] = {}

    def add(self, rank: int, event: calls.Event) -> None:
        match event:
            case calls.Joined():
                self._join(rank, event)
            case calls.Call():
                self._starting[rank, event.id] = event
            case calls.Launched(number) if (rank, number) in self._starting:
                self._enter(rank, self._starting.pop((rank, number)))
            case calls.Refused(number) if (rank, number) in self._starting:
                del self._starting[rank, number]
            case calls.Refused() | calls.WaitFailed():
                self.saw_errors.add(rank)
                for group in self._groups.values():
                    group.has_failed |= any(e.rank == rank for e in group.entries())

    def settle(self, rank: int) -> None:
        """Count the calls that `rank` is still inside of, or has died in."""
        for key in [key for key in self._starting if key[0] == rank]:
            self._enter(rank, self._starting.pop(key))

    def lose(self, rank: int) -> None:
        """Expect nothing more of the groups of a rank that was meant to die."""
        self._lost |= {
            (number, rank)
            for number, world in enumerate(self._worlds)
            if rank in world.values()
        }

    def open_groups(self) -> list[Group]:
        """Return the groups that have unmatched calls, and have lost no rank."""
        for (world, _, _, members), group in self._groups.items():
            group.ranks = tuple(map(self._worlds[world].get, members))
        return [
            group
            for (world, *_), group in self._groups.items()
            if (group.rounds or group.transfers)
            and not any((world, rank) in self._lost for rank in group.ranks)
        ]

    def unexcused_groups(self) -> list[Group]:
        """Return the open groups, but for those whose calls have visibly failed."""
        now = self._clock()
        return [
            group
            for group in self.open_groups()
            if not group.has_failed
            and not any(
                entry.call.timeout <= min(self._patience, now - entry.time)
                for entry in group.entries()
            )
        ]

    def left_unmatched(self) -> list[Group]:
        """Return the groups whose calls are mistakes if the run ends now.

        A rank that never makes a last new group has harmed nobody.
        """
        return [
            group
            for group in self.unexcused_groups()
            if next(group.entries()).call.signature.operation != NEW_GROUP
        ]

    def waiting_ranks(self) -> set[int]:
        """Return the ranks with an unmatched call, and none that will soon time out."""
        entries = [e for group in self.unexcused_groups() for e in group.entries()]
        hasty = {
            entry.rank for entry in entries if entry.call.timeout <= self._patience
        }
        return {entry.rank for entry in entries} - hasty

    def _join(self, rank: int, joined: calls.Joined) -> None:
        # Smaller worlds cannot be told from each other, and larger ones have strangers.
        if joined.world_size != self._world_size:
            self._world_of[rank] = None
            return
        number = sum(rank in world.values() for world in self._worlds)
        if number == len(self._worlds):
            self._worlds.append({})
        self._worlds[number][joined.rank] = rank
        self._world_of[rank] = number

    def _enter(self, rank: int, call: calls.Call) -> None:
        world = self._world_of.get(rank)
        if world is None:
            return
        key = world, call.group, call.backend, call.members
        group = self._groups.setdefault(key, Group(call.group, ()))
        group.ranks = tuple(map(self._worlds[world].get, call.members))
        if group.has_failed or any((world, r) in self._lost for r in group.ranks):
            return
        entry = Entry(rank, call, self._clock())
        if call.signature.operation in (SEND, RECEIVE):
            self._enter_transfer(group, entry)
        else:
            self._enter_collective(group, entry)

    def _enter_collective(self, group: Group, entry: Entry) -> None:
        group.counts[entry.rank] += 1
        number = group.counts[entry.rank]
        entries = group.rounds.setdefault(number, {})
        aspects = (_disagreement(group, entry, other) for other in entries.values())
        aspect = next(filter(None, aspects), None)
        entries[entry.rank] = entry
        found = self.mismatch
        if found and found.group is group and found.number == number:
            found.entries.append(entry)
        elif aspect and not found:
            self.mismatch = Mismatch(group, number, aspect, list(entries.values()))
        if len(entries) == len(group.ranks):
            del group.rounds[number]
            if not self.mismatch:
                group.last_matched = entry

    def _enter_transfer(self, group: Group, entry: Entry) -> None:
        group.takes_any_source |= entry.call.signature.peer is None
        partners = [other for other in group.transfers if _pair(group, entry, other)]
        if not partners:
            group.transfers.append(entry)
            return
        partner = partners[0]
        group.transfers.remove(partner)
        # Which send a receive from any rank has taken is not known here.
        if not group.takes_any_source and not self.mismatch:
            aspect = _tensor_disagreement(entry.call.signature, partner.call.signature)
            if aspect:
                self.mismatch = Mismatch(group, None, aspect, [partner, entry])


def _pair(group: Group, first: Entry, second: Entry) -> bool:
    by_operation = {entry.call.signature.operation: entry for entry in (first, second)}
    if len(by_operation) == 1:
        return False
    sender, receiver = by_operation[SEND], by_operation[RECEIVE]
    send, receive = sender.call.signature, receiver.call.signature
    return (
        send.tag == receive.tag
        and send.peer == group.ranks.index(receiver.rank)
        and (group.takes_any_source or receive.peer == group.ranks.index(sender.rank))
    )


def _disagreement(group: Group, first: Entry, second: Entry) -> str | None:
    one, other = first.call.signature, second.call.signature
    if one.operation != other.operation:
        return "operation"
    if one.ranks != other.ranks:
        return "members"
    layers = first.call.layer, second.call.layer
    if all(layers) and layers[0] != layers[1]:
        return "layer"
    if aspect := _tensor_disagreement(one, other):
        return aspect
    if one.strides != other.strides:
        return "memory layout"
    if one.reduction != other.reduction:
        return "reduction"
    if one.root != other.root:
        return "root"
    if len(one.sends) == len(other.sends) == len(group.ranks):
        here, there = group.ranks.index(first.rank), group.ranks.index(second.rank)
        if (one.sends[there], one.receives[there]) != (
            other.receives[here],
            other.sends[here],
        ):
            return "split sizes"
    return None


def _tensor_disagreement(one: Signature, other: Signature) -> str | None:
    if one.dtypes != other.dtypes:
        return "dtype"
    if len(one.shapes) != len(other.shapes) or not all(
        map(_fit, one.shapes, other.shapes)
    ):
        return "shape"
    return None


def _fit(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """A flat buffer takes any shape of its size."""
    one, other = _squeezed(one), _squeezed(other)
    is_flat = min(len(one), len(other)) == 1
    return one == other or (is_flat and math.prod(one) == math.prod(other))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A scalar is often received into a tensor of one element, and that is sound."""
    return tuple(n for n in shape if n != 1) if math.prod(shape) else (0,)
