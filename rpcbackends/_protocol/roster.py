"""Who is in the group, as a state machine with no I/O, clock or lock.

A member is known, then connected, then lost for good. A worker tells all that it knows
of each connection that it makes and loses, so every view ends the same.

A broken link does not show which end is at fault. So whoever hears of one asks the
accused. If that stays silent, it is out. If it answers, two live workers cannot reach
each other, and the junior is out: the later to join, or in a fixed group the higher
rank. A worker spreads such a verdict before it hangs up, so that the break which this
causes never counts against itself.
"""

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from rpcbackends._protocol.frames import Kind
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import carried_as

ANSWER_SECONDS = 5.0


@carried_as(Kind.MEMBERSHIP)
class View(NamedTuple):
    """All that its sender could have told a new member so far."""

    connected: tuple[Member, ...]
    broken: tuple[int, ...]
    out: tuple[int, ...]


@carried_as(Kind.MEMBERSHIP)
class Connected(NamedTuple):
    member: Member


@carried_as(Kind.MEMBERSHIP)
class Broken(NamedTuple):
    worker: int
    why: str


@carried_as(Kind.MEMBERSHIP)
class Out(NamedTuple):
    worker: int
    why: str


@carried_as(Kind.MEMBERSHIP)
class Ask(NamedTuple):
    accuser: int


@carried_as(Kind.MEMBERSHIP)
class Answer(NamedTuple):
    accuser: int


MESSAGES = View, Connected, Broken, Out, Ask, Answer
_LONG_AGO = "it was lost before this worker met it"


class Effects(Protocol):
    def send(self, worker: int, message: Any) -> None:
        """Deliver exactly once and in order, when the worker has connected."""

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None: ...

    def on_known(self, member: Member) -> None: ...

    def let_hear(self, worker: int) -> None:
        """It is about to be lost. Deliver what was sent to it before hanging up."""

    def on_lost(self, worker: int, why: str) -> None:
        """Comes once for each worker that was known, or that may have held RRefs."""


class Roster:
    def __init__(self, me: Member, effects: Effects) -> None:
        self.seniority = me.rank  # the lower, the earlier
        self.why_expelled: str | None = None
        self._me = me
        self._effects = effects
        self._is_fixed = False
        self._known: dict[int, Member] = {}  # not lost
        self._connected: dict[int, int] = {}  # with their seniority
        self._is_out: dict[int, bool] = {}  # the lost, and whether a verdict says so
        self._never_met: set[int] = set()  # lost, and nobody here has had to know
        # For each worker, our peers that say they are connected to it.
        self._witnesses: dict[int, set[int]] = collections.defaultdict(set)
        self._disputes: set[tuple[int, int]] = set()  # (accuser, accused)
        self._views_awaited: set[int] = set()
        self._postponed: list[tuple[int, Broken, bool]] | None = []  # while we dial

    def is_known(self, worker: int) -> bool:
        return worker in self._known

    def is_lost(self, worker: int) -> bool:
        return worker in self._is_out

    def is_settled(self) -> bool:
        """Say whether this worker and all its peers agree on who is lost."""
        return not (
            self._views_awaited
            or self._disputes
            or any(map(self.is_lost, self._witnesses))
        )

    def expect(self, members: Iterable[Member]) -> None:
        """Make this a fixed group, whose members all know of each other."""
        self._is_fixed, self._postponed = True, None
        for member in members:
            if member != self._me:
                self._known[member.incarnation] = member
                self._effects.on_known(member)

    def finish_dialling(self) -> None:
        postponed, self._postponed = self._postponed or [], None
        for sender, news, is_history in postponed:
            self._on_broken(sender, news, is_history)

    def learn(self, member: Member) -> None:
        """Note a worker that a peer has mentioned, and that may yet connect."""
        worker = member.incarnation
        if self._is_newcomer(member):
            self._known[worker] = member
            self._effects.on_known(member)
            self._effects.send(worker, self._view())
            self._expect_witness(worker)

    def would_connect(self, member: Member) -> bool:
        worker = member.incarnation
        is_awaited = self._known.get(worker) == member and worker not in self._connected
        return is_awaited or self._is_newcomer(member)

    def connect(self, member: Member, seniority: int) -> bool:
        """Accept a worker's first connection, unless it is too late for that."""
        worker = member.incarnation
        if not self.would_connect(member):
            return False
        self.learn(member)
        self._connected[worker] = seniority
        if not self._is_fixed:
            self._views_awaited.add(worker)
            self._tell_all(Connected(member), but=worker)
        return True

    def lose(self, worker: int, why: str) -> None:
        """Our own link to a worker has ended, or could not be made."""
        if worker in self._known:
            self._drop(Broken(worker, why))
        elif not self.is_lost(worker):
            self._is_out[worker] = False
            self._never_met.add(worker)

    def receive(self, sender: int, message: Any) -> None:
        if sender not in self._connected:
            return
        match message:
            case View():
                self._on_view(sender, message)
            case Connected(member):
                self._on_connected(sender, member)
            case Broken():
                self._on_broken(sender, message, is_history=False)
            case Out(worker, why) if worker == self._me.incarnation:
                self._leave(why, sender)
            case Out():
                self._unwitness(sender, message.worker)
                self._drop(message)
            case Ask(accuser) if accuser != sender:
                self._drop(Broken(accuser, "it has lost its link to this worker"))
                self._effects.send(sender, Answer(accuser))
            case Answer(accuser) if (accuser, sender) in self._disputes:
                self._expel_the_junior(accuser, sender)

    def _is_newcomer(self, member: Member) -> bool:
        worker = member.incarnation
        is_old = self.is_known(worker) or self.is_lost(worker)
        is_closed = self._is_fixed or self.why_expelled is not None
        return not (is_old or is_closed or worker == self._me.incarnation)

    def _view(self) -> View:
        return View(
            tuple(self._known[worker] for worker in self._connected),
            tuple(worker for worker, is_out in self._is_out.items() if not is_out),
            tuple(worker for worker, is_out in self._is_out.items() if is_out),
        )

    def _on_view(self, sender: int, view: View) -> None:
        self._views_awaited.discard(sender)
        for worker in view.out:
            if worker in self._known:
                self._drop(Out(worker, _LONG_AGO))
            elif worker != self._me.incarnation:
                self.lose(worker, _LONG_AGO)
        for worker in view.broken:
            self._on_broken(sender, Broken(worker, _LONG_AGO), is_history=True)
        for member in view.connected:
            self._on_connected(sender, member)

    def _on_connected(self, sender: int, member: Member) -> None:
        worker = member.incarnation
        if member == self._me or sender not in self._connected:
            return
        self._witnesses[worker].add(sender)
        if worker in self._never_met:
            self._drop(Broken(worker, _LONG_AGO))
        self.learn(member)

    def _on_broken(self, sender: int, news: Broken, is_history: bool) -> None:
        accused = news.worker
        if accused in (sender, self._me.incarnation) or sender not in self._connected:
            return
        self._unwitness(sender, accused)
        if accused in self._connected:
            self._open_dispute(sender, news)
        elif self._postponed is not None:  # we may yet reach it ourselves
            self._postponed.append((sender, news, is_history))
        else:
            is_lost_twice = self.is_lost(accused)
            if is_history:
                self.lose(accused, news.why)
            else:
                self._drop(news)
            self._is_out[accused] |= is_lost_twice

    def _open_dispute(self, accuser: int, news: Broken) -> None:
        accused = news.worker
        why = f"{self._known[accuser].name} lost it: {news.why}"

        def give_up() -> None:
            if (accuser, accused) in self._disputes:
                self._drop(Out(accused, why))

        self._disputes.add((accuser, accused))
        self._effects.send(accused, Ask(accuser))
        self._effects.call_later(ANSWER_SECONDS, give_up)

    def _expel_the_junior(self, *pair: int) -> None:
        senior, junior = sorted(pair, key=lambda w: (self._connected[w], w))
        names = self._known[senior].name, self._known[junior].name
        self._effects.let_hear(junior)
        self._drop(Out(junior, "{} and {} cannot reach each other".format(*names)))

    def _drop(self, news: Broken | Out) -> None:
        worker, is_out = news.worker, isinstance(news, Out)
        if worker == self._me.incarnation:
            return
        is_news = not self.is_lost(worker) or worker in self._never_met
        self._is_out[worker] = is_out or self._is_out.get(worker, False)
        if is_news:
            self._tell_all(news, but=None if is_out else worker)
            self._forget(worker, news.why)

    def _leave(self, why: str, judge: int) -> None:
        # Or our hanging up would pass for the cause.
        self._tell_all(Out(self._me.incarnation, why), but=judge)
        self.why_expelled = why = f"the group has dropped this worker, because {why}"
        for worker in list(self._known):
            self._is_out[worker] = False
            if worker != judge:
                self._effects.let_hear(worker)
            self._forget(worker, why)

    def _forget(self, worker: int, why: str) -> None:
        self._known.pop(worker, None)
        self._connected.pop(worker, None)
        self._never_met.discard(worker)
        self._views_awaited.discard(worker)
        self._disputes = {pair for pair in self._disputes if worker not in pair}
        for seen in list(self._witnesses):
            self._unwitness(worker, seen)
        self._effects.on_lost(worker, why)

    def _unwitness(self, witness: int, worker: int) -> None:
        witnesses = self._witnesses.get(worker, set())
        if witness in witnesses:
            witnesses.remove(witness)
            if not witnesses:
                del self._witnesses[worker]
                self._expect_witness(worker)

    def _expect_witness(self, worker: int) -> None:
        """Nobody would report the death of a worker to which nobody is connected."""

        def is_unseen() -> bool:
            is_seen = worker in self._connected or worker in self._witnesses
            return worker in self._known and not is_seen

        def give_up() -> None:
            if is_unseen():
                self.lose(worker, "it never connected to this worker")

        if is_unseen():
            self._effects.call_later(ANSWER_SECONDS, give_up)

    def _tell_all(self, message: Any, but: int | None) -> None:
        for worker in self._known:
            if worker != but:
                self._effects.send(worker, message)
