"""Leaving a group: the wait for all work to end, and the goodbye."""

import math
import threading
import time
from collections.abc import Iterable
from typing import Any

from rpcbackends._group.directory import Directory
from rpcbackends._group.group import Group
from rpcbackends._group.router import Router
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import Ballot, Goodbye
from rpcbackends._protocol.ring import RingVote, Tally
from rpcbackends._protocol.vote import ShutdownVote
from rpcbackends._scheduling.waiting import OpenWork
from rpcbackends._wire.values import Payload
from rpcbackends.errors import RpcTimeoutError

_GOODBYE_SECONDS = 1.0
_OWN_WORK = "its own calls and functions to end"


class GracefulShutdown:
    """Decides when this worker may leave, by a vote among all that are idle.

    The thread that calls `shutdown` drives it, and readers deliver the ballots. It
    ends only when no worker has open work, and no message that is work is on its way.
    """

    def __init__(
        self,
        directory: Directory,
        group: Group,
        router: Router,
        work: OpenWork,
        is_dynamic: bool,
    ) -> None:
        self._directory = directory
        self._group = group
        self._router = router
        self._work = work
        self._is_dynamic = is_dynamic
        self._lock = threading.Lock()  # for the vote
        self._vote = ShutdownVote()
        self._voters: set[int] | None = None  # unless all are
        self._is_finished = False
        self._left: dict[int, bool] = {}  # with whether each had finished
        self.startup_failure: str | None = None  # ours, or the first that we heard of
        router.route(Goodbye, self._on_goodbye)
        router.route(Ballot, self._on_ballot)

    def has_left(self, worker: int) -> bool:
        return worker in self._left

    def has_finished(self, worker: int) -> bool:
        """Say whether a worker has left, and did so gracefully."""
        return self._left.get(worker, False)

    def call_vote(self, voters: Iterable[int]) -> None:
        """Have these workers of a dynamic group end together, as a fixed one does."""
        with self._lock:
            self._voters, self._is_dynamic = set(voters), False
            self._is_finished = False

    def say_goodbye(self, why: str) -> None:
        """Tell the peers why we go, and give them a moment to hang up first."""
        group = self._group
        group.is_leaving = True
        group.changed.notify()
        news = why, group.is_ending, self.startup_failure, self._is_finished
        self._tell_all(Goodbye(*news))
        group.changed.wait_for(lambda: not group.linked(), _GOODBYE_SECONDS)

    def wait_until_finished(self, timeout: float | None) -> None:
        """Wait until no work is left anywhere, or in a dynamic group, here.

        All its state is in `self`, so a signal handler that interrupts it can call it.
        """
        deadline = time.monotonic() + (timeout or math.inf)
        while awaited := self._advance():
            if (now := time.monotonic()) >= deadline:
                raise RpcTimeoutError(
                    f"shutdown timed out after {timeout:g} s waiting for {awaited}"
                )
            self._wait_for_progress(deadline - now)
        self._is_finished = True

    def _wait_for_progress(self, timeout: float) -> None:
        lapses_at = self._work.lapses_at()
        self._group.changed.wait_for(
            lambda: not self._advance() or self._work.lapses_at() < lapses_at,
            min(timeout, lapses_at - time.monotonic()),
        )

    def _advance(self) -> str:
        """Take each step that can be taken now, and return what the next awaits."""
        group = self._group
        with self._lock:
            while not (group.is_leaving or group.is_ending):
                if voters := self._awaited_voters():
                    return voters
                if self._is_vote_over():
                    group.is_ending = True
                    break
                self._work.watchers.add(self)
                if not self._is_idle():
                    return _OWN_WORK
                # Stop watching, or each call served during the vote would wake us.
                self._work.watchers.discard(self)
                if self._is_dynamic:
                    break
                self._report()
        return ""

    def _awaited_voters(self) -> str:
        vote, live = self._vote, list(self._group.live)
        voters = live if self._voters is None else self._voters.intersection(live)
        return self._names(vote.awaited(voters) if vote.round else [])

    def _names(self, workers: list[int]) -> str:
        return ", ".join(self._directory.peer(id).member.name for id in workers)

    def _is_vote_over(self) -> bool:
        return bool(self._vote.round) and self._vote.is_over()

    def _report(self) -> None:
        self._tell_all(Ballot(*self._vote.report(self._router.activity)))

    def _is_idle(self) -> bool:
        # A large message could be overtaken by the vote. Small ones go before it.
        return not self._work and all(
            peer.is_drained(bulk_only=not self._is_dynamic)
            for peer in list(self._group.live.values())
        )

    def _tell_all(self, message: Goodbye | Ballot) -> None:
        for peer in self._group.linked():
            self._router.tell(peer.member.incarnation, message)

    def _on_goodbye(self, sender: Member, goodbye: Goodbye, payload: Payload) -> None:
        self._left[sender.incarnation] = goodbye.has_finished
        self.startup_failure = self.startup_failure or goodbye.startup_failure
        if goodbye.is_group_ending:
            self._group.is_ending = True
        self._directory.peer(sender.incarnation).end(goodbye.why)
        self._group.changed.notify()

    def _on_ballot(self, sender: Member, ballot: Ballot, payload: Payload) -> None:
        with self._lock:
            self._vote.receive(sender.incarnation, *ballot)
        self._group.changed.notify()


class RingShutdown(GracefulShutdown):
    """The same for a large group, whose workers hear only from their neighbours."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ring = RingVote(self._group.me.incarnation, self._router.tell)
        self._peer_count = -1
        self._router.route(Tally, self._on_tally)

    def _awaited_voters(self) -> str:
        if len(peers := list(self._group.live.values())) != self._peer_count:
            self._peer_count = len(peers)
            members = [self._group.me, *(peer.member for peer in peers)]
            members.sort(key=lambda member: member.rank)
            self._ring.follow([member.incarnation for member in members])
        names = self._names(self._ring.awaited() if self._ring.round else [])
        return names and f"{names}, or the ranks just below it"

    def _is_vote_over(self) -> bool:
        return bool(self._ring.round) and self._ring.is_over()

    def _report(self) -> None:
        self._ring.report(self._activity)

    def _is_idle(self) -> bool:
        while True:
            self._activity = self._router.activity
            if self._work or not all(
                peer.is_drained() and not peer.is_delivering()
                for peer in self._group.linked()
            ):
                return False
            if self._activity == self._router.activity:  # nothing came while we looked
                return not self._work

    def _on_tally(self, sender: Member, tally: Tally, payload: Payload) -> None:
        with self._lock:
            self._ring.receive(tally)
        self._group.changed.notify()
