"""The roster and the vote of a large fixed group, in which few pairs are connected.

Connecting every pair, and telling everyone of everything, costs n² sockets and
messages. Instead the ranks form a ring. A worker's neighbours are the nearest live ones
that are 1, 2, 4, ... ranks away in each direction, so it has about 2 log n of them, and
news that each passes on reaches everyone in about log n hops. Other pairs connect on
their first call.

Start-up checks that each worker can be reached from one peer, so a blocked path between
two others may show only later, as a lost worker. Over `tcp`, only three peers watch
each worker for a freeze, so one that freezes together with all three is not noticed. A
dynamic group is never a ring: every pair connects, and watches.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from rpcbackends._protocol import roster
from rpcbackends._protocol.frames import Kind
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import Ready, carried_as
from rpcbackends._protocol.roster import Ask, Out, Roster, View

LARGEST_MESH = 16  # up to here, every pair is connected from the start


def neighbours(rank: int, size: int, is_live: Callable[[int], bool]) -> set[int]:
    found = set()
    for direction in 1, -1:
        for power in range((size - 1).bit_length()):
            ranks = ((rank + direction * far) % size for far in range(1 << power, size))
            found.add(next(filter(is_live, ranks), rank))
    return found - {rank}


class Effects(roster.Effects, Protocol):
    def is_linked(self, worker: int) -> bool:
        """Say whether a message to the worker needs no new connection."""


class RingRoster(Roster):
    """A roster that tells only its neighbours, each of which judges and tells its own.

    Every member counts as connected from the start, since any can be dialled on demand.
    When a neighbour is lost, the next live rank takes its place and is sent a `View`.
    """

    _effects: Effects

    def __init__(self, me: Member, effects: Effects) -> None:
        super().__init__(me, effects)
        self.neighbours: set[int] = set()
        self.is_ready = False
        self._by_rank: dict[int, int] = {}

    def expect(self, members: Iterable[Member]) -> None:
        super().expect(members)
        self._connected = {id: member.rank for id, member in self._known.items()}
        self._by_rank = {rank: id for id, rank in self._connected.items()}
        self.neighbours = self._find_neighbours()

    def pass_on_ready(self) -> None:
        """Spread rank 0's word that the whole group has connected, once."""
        if not self.is_ready:
            self.is_ready = True
            for neighbour in self.neighbours:
                self._effects.send(neighbour, Ready())

    def receive(self, sender: int, message: roster.News) -> None:
        # The sender may not have heard that the accuser is out.
        if type(message) is Ask and self._lost.get(message.accuser):
            self._effects.send(sender, Out(message.accuser, "the group has dropped it"))
        super().receive(sender, message)

    def _find_neighbours(self) -> set[int]:
        by_rank = self._by_rank
        ranks = neighbours(
            self._me.rank, len(by_rank) + 1, lambda rank: self.is_known(by_rank[rank])
        )
        return {by_rank[rank] for rank in ranks}

    def _view(self) -> View:
        return super()._view()._replace(connected=())

    def _forget(self, worker: int, why: str, flush: bool) -> None:
        super()._forget(worker, why, flush)
        if worker in self.neighbours and self.why_expelled is None:
            before, self.neighbours = self.neighbours, self._find_neighbours()
            for newcomer in self.neighbours - before:
                self._effects.send(newcomer, self._view())

    def _tell_all(self, message: Any, but: int | None) -> None:
        told = self.neighbours
        if self.is_known(message.worker) and self._effects.is_linked(message.worker):
            told = told | {message.worker}
        for worker in told - {but}:
            self._effects.send(worker, message)


@carried_as(Kind.SHUTDOWN)
class Tally(NamedTuple):
    """Whether any of the 2**step workers up to its sender was active."""

    view: int
    round: int
    step: int
    was_active: bool


class RingVote:
    """The vote of `vote.py`, in log n messages for each worker and round.

    In step s of a round, a worker tells the one 2**s places ahead whether any worker
    that it has heard of was active. So each step doubles how many it has heard of.

    A tally counts only among workers that agree on who is live, so each loss starts the
    vote again. A tally may take another route than the work that was sent before it,
    and overtake that work. So a worker may `report` only once all that it sent has been
    acknowledged. The caller holds a lock.
    """

    def __init__(self, me: int, send: Callable[[int, Tally], None]) -> None:
        self.round = 0
        self._me = me
        self._send = send
        self._live: Sequence[int] = ()
        self._view = 0  # a checksum of who is live
        self._position = self._step = 0
        self._activity: int | None = None
        self._was_active = True
        self._tallies: dict[tuple[int, ...], bool] = {}

    def follow(self, live: Sequence[int]) -> None:
        """Take the live workers, this one among them, in an order that all share."""
        if len(live) != len(self._live):  # workers only ever leave
            self._live, self._position = live, live.index(self._me)
            self._view = sum(worker + 1 for worker in live) % (1 << 63)
            self.round, self._activity = 0, None

    def report(self, activity: int) -> None:
        self.round += 1
        self._was_active, self._activity = activity != self._activity, activity
        self._step = 0
        self._pass_on()

    def receive(self, tally: Tally) -> None:
        self._tallies[tally[:3]] = tally.was_active

    def awaited(self) -> list[int]:
        """Take every step that can be taken, and return whose tally is needed next."""
        while (distance := 1 << self._step) < len(self._live):
            was_active = self._tallies.pop((self._view, self.round, self._step), None)
            if was_active is None:
                return [self._live[self._position - distance]]
            self._was_active |= was_active
            self._step += 1
            self._pass_on()
        return []

    def is_over(self) -> bool:
        return not self._was_active

    def _pass_on(self) -> None:
        if (distance := 1 << self._step) < len(self._live):
            tally = Tally(self._view, self.round, self._step, self._was_active)
            self._send(self._live[(self._position + distance) % len(self._live)], tally)
