"""Leaving a group: the wait for all work to end, and the goodbye."""

import math
import threading
import time

from rpcbackends.core.replies import Replies
from rpcbackends.errors import RpcTimeoutError
from rpcbackends.mesh.directory import Directory
from rpcbackends.mesh.group import Group
from rpcbackends.mesh.router import Router
from rpcbackends.protocol.members import Member
from rpcbackends.protocol.messages import Ballot, Goodbye
from rpcbackends.protocol.vote import ShutdownVote
from rpcbackends.scheduling.waiting import OpenWork
from rpcbackends.wire.values import Payload

_GOODBYE_SECONDS = 1.0
_OWN_WORK = "its own calls and functions to end"


class Departure:
    def __init__(
        self,
        directory: Directory,
        group: Group,
        router: Router,
        replies: Replies,
        work: OpenWork,
        is_dynamic: bool,
    ) -> None:
        self._directory = directory
        self._group = group
        self._router = router
        self._replies = replies
        self._work = work
        self._is_dynamic = is_dynamic
        self._lock = threading.Lock()  # for the vote
        self._vote = ShutdownVote()
        self._left: set[int] = set()
        router.route(Goodbye, self._on_goodbye)
        router.route(Ballot, self._on_ballot)

    def has_left(self, worker: int) -> bool:
        return worker in self._left

    def say_goodbye(self, why: str) -> None:
        """Tell the peers why we go, and give them a moment to hang up first."""
        group = self._group
        group.is_leaving = True
        group.changed.notify()
        self._tell_all(Goodbye(why, group.is_ending))
        group.changed.wait_for(lambda: not group.live, _GOODBYE_SECONDS)

    def wait_until_finished(self, timeout: float | None) -> None:
        """Wait until no work is left anywhere, or in a dynamic group, here.

        It keeps nothing in this frame, so a signal handler can take over from it.
        """
        deadline = time.monotonic() + (timeout or math.inf)
        while awaited := self._advance():
            if (now := time.monotonic()) >= deadline:
                raise RpcTimeoutError(
                    f"shutdown timed out after {timeout:g} s waiting for {awaited}"
                )
            self._wait_for_progress(deadline - now)

    def _wait_for_progress(self, timeout: float) -> None:
        excuse = self._replies.excuse_abandoned
        next_excuse = excuse()
        self._group.changed.wait_for(
            lambda: excuse() < next_excuse or not self._advance(),
            min(timeout, next_excuse - time.monotonic()),
        )

    def _advance(self) -> str:
        """Take each step that can be taken now, and return what the next awaits."""
        group, vote = self._group, self._vote
        with self._lock:
            while not (group.is_leaving or group.is_ending):
                if vote.round:
                    if voters := vote.awaited(list(group.live)):
                        peers = map(self._directory.peer, voters)
                        return ", ".join(peer.member.name for peer in peers)
                    if vote.is_over():
                        group.is_ending = True
                        break
                if not self._is_idle():
                    return _OWN_WORK
                if self._is_dynamic:
                    break
                self._tell_all(Ballot(*vote.report(self._router.activity)))
        return ""

    def _is_idle(self) -> bool:
        # A large message could be overtaken by the vote. Small ones go before it.
        return not self._work and all(
            peer.is_drained(bulk_only=not self._is_dynamic)
            for peer in list(self._group.live.values())
        )

    def _tell_all(self, message: Goodbye | Ballot) -> None:
        for worker in list(self._group.live):
            self._router.tell(worker, message)

    def _on_goodbye(self, sender: Member, goodbye: Goodbye, payload: Payload) -> None:
        self._left.add(sender.incarnation)
        if goodbye.is_group_ending:
            self._group.is_ending = True
        self._directory.peer(sender.incarnation).end(goodbye.why)
        self._group.changed.notify()

    def _on_ballot(self, sender: Member, ballot: Ballot, payload: Payload) -> None:
        with self._lock:
            self._vote.receive(sender.incarnation, *ballot)
        self._group.changed.notify()
