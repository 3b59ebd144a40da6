"""Who is in the group, as a state machine with no I/O, clock or lock.

Workers join, die and lose sight of each other, and there is no leader to ask. They must
still end up with one view, or some would wait for a worker that others have given up.

A member is known (somebody has mentioned it), then connected, then lost for good. A
worker tells every member that it knows of each connection that it makes or loses, and
starts a new member off with a `View` of the past.

A broken link does not show which end is at fault. So a worker that hears `Broken` from
an accuser opens a dispute, and sends `Ask` to the accused:

- If no `Answer` comes in time, the accused is out.
- If one comes, two live workers cannot reach each other, and the junior is out: the
  later to join, or in a fixed group the higher rank.

A joiner whose dial timed out has not seen the accused fail: it may only be busy. Then
the junior is out even if no answer comes.

The judge sends its verdict, `Out`, to everyone before it hangs up on that worker.
Otherwise the break that it causes could be counted against the judge itself.
"""

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, get_args

from rpcbackends._protocol.frames import Kind
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import carried_as

ANSWER_SECONDS = 5.0  # for an accused worker to answer, or a known one to connect


@carried_as(Kind.MEMBERSHIP)
class View(NamedTuple):
    """All that the sender would have told a new member, had it been there before."""

    connected: tuple[Member, ...]
    broken: tuple[int, ...]
    out: tuple[int, ...]
    maybe_busy: tuple[int, ...] = ()  # of the broken


@carried_as(Kind.MEMBERSHIP)
class Connected(NamedTuple):
    """The sender has connected to this member."""

    member: Member


@carried_as(Kind.MEMBERSHIP)
class Broken(NamedTuple):
    """The sender has lost its link to this worker, and cannot tell who is at fault."""

    worker: int
    why: str
    may_be_busy: bool = False  # there never was a link, as the dial timed out


@carried_as(Kind.MEMBERSHIP)
class Out(NamedTuple):
    """A verdict: this worker is no longer a member, even if it is alive."""

    worker: int
    why: str


@carried_as(Kind.MEMBERSHIP)
class Ask(NamedTuple):
    """The accuser has lost its link to the receiver. Is the receiver alive?"""

    accuser: int


@carried_as(Kind.MEMBERSHIP)
class Answer(NamedTuple):
    accuser: int


News = View | Connected | Broken | Out | Ask | Answer
MESSAGES = get_args(News)
_LONG_AGO = "it was lost before this worker met it"


class Effects(Protocol):
    """What a roster asks of its driver. None of these may call back into the roster."""

    def send(self, worker: int, message: tuple[Any, ...]) -> None:
        """Deliver exactly once and in order, when the worker has connected."""

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None: ...

    def on_known(self, member: Member) -> None:
        """From now on, `send` may name this member."""

    def on_dropping(self, worker: int, why: str) -> None:
        """Note the reason now: the news that follows may make the worker hang up."""

    def on_lost(self, worker: int, why: str, flush: bool) -> None:
        """Hang up; with `flush`, after delivering what was sent to the worker.

        Comes once for each worker that was known, or that may have held RRefs.
        """


class Roster:
    """One worker's view of the group, and the rules that keep all views the same.

    `Group` calls it under the group's lock, from whichever thread has news, and carries
    out its `Effects`. A lost worker never comes back, and is reported once.
    """

    def __init__(self, me: Member, effects: Effects) -> None:
        self.seniority = me.rank  # lower for a worker that joined earlier
        self.why_expelled: str | None = None
        self._me = me
        self._effects = effects
        self._is_fixed = False
        self._known: dict[int, Member] = {}  # not lost
        self._connected: dict[int, int] = {}  # with their seniority
        self._lost: dict[int, bool] = {}  # whether each is out by a verdict
        self._never_met: set[int] = set()  # lost, but not yet passed to `on_lost`
        self._maybe_busy: set[int] = set()  # lost by a dial that timed out
        # A worker's witnesses are our peers that say they are connected to it.
        self._witnesses: dict[int, set[int]] = collections.defaultdict(set)
        self._disputes: set[tuple[int, int]] = set()  # (accuser, accused)
        self._views_awaited: set[int] = set()
        # Broken links heard of while this worker is still dialling; None after that.
        self._postponed: list[tuple[int, Broken, bool]] | None = []

    def is_known(self, worker: int) -> bool:
        return worker in self._known

    def is_lost(self, worker: int) -> bool:
        return worker in self._lost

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

    def set_seniority(self, seniority: int) -> None:
        self.seniority = seniority

    def finish_dialling(self) -> None:
        """Act on the broken links that were heard of while this worker joined."""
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
            self._lose_if_unwitnessed(worker)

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

    def lose(self, worker: int, why: str, may_be_busy: bool = False) -> None:
        """Note that our own link to a worker has ended, or could not be made."""
        if may_be_busy:
            self._maybe_busy.add(worker)
        if worker in self._known:
            self._drop(Broken(worker, why, may_be_busy))
        elif not self.is_lost(worker):
            self._lost[worker] = False
            self._never_met.add(worker)

    def expel(self, worker: int, why: str) -> None:
        """Give the verdict that a worker is out, with no dispute."""
        self._drop(Out(worker, why), flush=True)

    def receive(self, sender: int, message: News) -> None:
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
                self._on_expelled(why, sender)
            case Out():
                self._remove_witness(sender, message.worker)
                self._drop(message)
            case Ask(accuser) if accuser != sender:
                self._drop(Broken(accuser, "it has lost its link to this worker"))
                self._effects.send(sender, Answer(accuser))
            case Answer(accuser) if (accuser, sender) in self._disputes:
                self._expel_junior(accuser, sender)

    def _is_newcomer(self, member: Member) -> bool:
        worker = member.incarnation
        is_old = self.is_known(worker) or self.is_lost(worker)
        is_closed = self._is_fixed or self.why_expelled is not None
        return not (is_old or is_closed or worker == self._me.incarnation)

    def _view(self) -> View:
        return View(
            tuple(self._known[worker] for worker in self._connected),
            tuple(worker for worker, is_out in self._lost.items() if not is_out),
            tuple(worker for worker, is_out in self._lost.items() if is_out),
            tuple(self._maybe_busy),
        )

    def _on_view(self, sender: int, view: View) -> None:
        self._views_awaited.discard(sender)
        for worker in view.out:
            if worker in self._known:
                self._drop(Out(worker, _LONG_AGO))
            elif worker != self._me.incarnation:
                self.lose(worker, _LONG_AGO)
        for worker in view.broken:
            news = Broken(worker, _LONG_AGO, worker in view.maybe_busy)
            self._on_broken(sender, news, is_history=True)
        for member in view.connected:
            self._on_connected(sender, member)

    def _on_connected(self, sender: int, member: Member) -> None:
        worker = member.incarnation
        if member == self._me or sender not in self._connected:
            return
        self._witnesses[worker].add(sender)
        if worker in self._never_met:
            self._drop(Broken(worker, _LONG_AGO, worker in self._maybe_busy))
        self.learn(member)

    def _on_broken(self, sender: int, news: Broken, is_history: bool) -> None:
        """Act on a peer's broken link. `is_history`: it came in that peer's view."""
        accused = news.worker
        if accused in (sender, self._me.incarnation) or sender not in self._connected:
            return
        self._remove_witness(sender, accused)
        if accused in self._connected:
            self._open_dispute(sender, news)
        elif self._postponed is not None:  # our own dial may yet succeed
            self._postponed.append((sender, news, is_history))
        else:
            is_lost_twice = self.is_lost(accused)
            if is_history:
                self.lose(accused, news.why, news.may_be_busy)
            else:
                self._drop(news)
            # Two workers have lost it, which is as good as a verdict.
            self._lost[accused] |= is_lost_twice

    def _open_dispute(self, accuser: int, news: Broken) -> None:
        accused = news.worker
        why = f"{self._known[accuser].name} lost it: {news.why}"

        def give_up() -> None:
            if (accuser, accused) not in self._disputes:
                return
            if news.may_be_busy:
                self._expel_junior(accuser, accused)
            else:
                self._drop(Out(accused, why))

        self._disputes.add((accuser, accused))
        self._effects.send(accused, Ask(accuser))
        self._effects.call_later(ANSWER_SECONDS, give_up)

    def _expel_junior(self, *pair: int) -> None:
        senior, junior = sorted(pair, key=lambda w: (self._connected[w], w))
        names = self._known[senior].name, self._known[junior].name
        why = "{} and {} cannot reach each other".format(*names)
        self._drop(Out(junior, why), flush=True)

    def _drop(self, news: Broken | Out, flush: bool = False) -> None:
        """Lose a worker and spread the news, unless that has been done before."""
        worker, is_out = news.worker, isinstance(news, Out)
        if worker == self._me.incarnation:
            return
        is_news = not self.is_lost(worker) or worker in self._never_met
        self._lost[worker] = is_out or self._lost.get(worker, False)
        if is_news:
            self._effects.on_dropping(worker, news.why)
            self._tell_all(news, but=None if is_out else worker)
            self._forget(worker, news.why, flush)

    def _on_expelled(self, why: str, judge: int) -> None:
        """Lose everyone, since the verdict of `judge` is that this worker is out."""
        news = Out(self._me.incarnation, why)
        self.why_expelled = why = f"the group has dropped this worker, because {why}"
        for worker in self._known:
            self._effects.on_dropping(worker, why)
        # Pass the verdict on, or peers would report our hanging up as a broken link.
        self._tell_all(news, but=judge)
        for worker in list(self._known):
            self._lost[worker] = False
            self._forget(worker, why, flush=worker != judge)

    def _forget(self, worker: int, why: str, flush: bool) -> None:
        self._known.pop(worker, None)
        self._connected.pop(worker, None)
        self._never_met.discard(worker)
        self._views_awaited.discard(worker)
        self._disputes = {pair for pair in self._disputes if worker not in pair}
        for seen in list(self._witnesses):
            self._remove_witness(worker, seen)
        self._effects.on_lost(worker, why, flush)

    def _remove_witness(self, witness: int, worker: int) -> None:
        witnesses = self._witnesses.get(worker, set())
        if witness in witnesses:
            witnesses.remove(witness)
            if not witnesses:
                del self._witnesses[worker]
                self._lose_if_unwitnessed(worker)

    def _lose_if_unwitnessed(self, worker: int) -> None:
        """Time out a worker to which nobody is connected: none would see it die."""

        def is_unseen() -> bool:
            is_seen = worker in self._connected or worker in self._witnesses
            return worker in self._known and not is_seen

        def give_up() -> None:
            if is_unseen():
                self.lose(worker, "it never connected to this worker")

        if is_unseen():
            self._effects.call_later(ANSWER_SECONDS, give_up)

    def _tell_all(self, message: Connected | Broken | Out, but: int | None) -> None:
        for worker in self._known:
            if worker != but:
                self._effects.send(worker, message)
