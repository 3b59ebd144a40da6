"""What workers tell each other as they become ready and as they shut down."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rpcbackends.errors import RpcTimeoutError, WorkerLostError
from rpcbackends.mesh.peer import Peer
from rpcbackends.protocol.kinds import Kind
from rpcbackends.protocol.members import Member
from rpcbackends.protocol.vote import ShutdownVote
from rpcbackends.wire.values import Payload

if TYPE_CHECKING:
    from rpcbackends.core.agent import Agent

_READY, _GOODBYE = range(2)
_GOODBYE_SECONDS = 1.0
_SLOWEST_POLL = 0.05


class Leaving:
    def __init__(self, agent: Agent) -> None:
        self.ready: set[int] = set()  # the peers that have connected to everyone
        self.is_group_ending = False
        self._agent = agent
        self._group = agent.group
        self._vote = ShutdownVote()
        self._left: set[int] = set()
        agent.on_message(Kind.MEMBERSHIP, self._on_membership)
        agent.on_message(Kind.SHUTDOWN, self._on_report)

    def has_left(self, peer: Peer) -> bool:
        return peer.member.incarnation in self._left

    def say_ready(self) -> None:
        self._tell_all(Kind.MEMBERSHIP, (_READY,))

    def say_goodbye(self, why: str) -> None:
        """Tell the peers why we go, and give them a moment to hang up first."""
        group = self._group
        group.leaving = True
        self._tell_all(Kind.MEMBERSHIP, (_GOODBYE, why, self.is_group_ending))
        with group.changed:
            group.changed.wait_for(lambda: not group.live, _GOODBYE_SECONDS)

    def wait_until_finished(self, timeout: float | None) -> None:
        """Wait until no work is left anywhere, or in a dynamic group, here."""
        agent, group, vote = self._agent, self._group, self._vote
        deadline = None if timeout is None else time.monotonic() + timeout

        def wait_for(awaited: Callable[[], Any], poll: bool) -> None:
            pause = 0.0005 if poll else 3600.0
            with group.changed:
                while not agent.stopped and (what := awaited()):
                    remaining = (
                        pause if deadline is None else deadline - time.monotonic()
                    )
                    if remaining <= 0:
                        raise RpcTimeoutError(
                            f"shutdown timed out after {timeout:g} s waiting for {what}"
                        )
                    group.changed.wait(min(pause, remaining))
                    pause = min(pause * 2, _SLOWEST_POLL) if poll else pause

        def voters() -> str:
            return ", ".join(agent.member(id).name for id in vote.awaited(group.live))

        while not agent.stopped:
            wait_for(self._unfinished_work, poll=True)
            if agent.is_dynamic:
                return
            with group.changed:
                report = vote.report(agent.activity)
            self._tell_all(Kind.SHUTDOWN, report)
            wait_for(voters, poll=False)
            if vote.is_over():
                self.is_group_ending = True
                return

    def _unfinished_work(self) -> str:
        agent = self._agent
        # A large message could be overtaken by the vote. Small ones go before it.
        sent = all(
            peer.is_drained(bulk_only=not agent.is_dynamic)
            for peer in list(self._group.live.values())
        )
        return "" if sent and agent.is_idle() else "its own calls and functions to end"

    def _tell_all(self, kind: Kind, fields: Any) -> None:
        for id in list(self._group.live):
            with contextlib.suppress(WorkerLostError):
                self._agent.post_in_order(id, kind, fields)

    def _on_membership(self, sender: Member, fields: Any, payload: Payload) -> None:
        with self._group.changed:
            self._group.changed.notify_all()
            if fields[0] == _READY:
                self.ready.add(sender.incarnation)
                return
            _, why, is_group_ending = fields
            self._left.add(sender.incarnation)
            if is_group_ending:
                self.is_group_ending = True
                self._vote.ended_elsewhere()
        self._group.live[sender.incarnation].end(why)

    def _on_report(self, sender: Member, fields: Any, payload: Payload) -> None:
        with self._group.changed:
            self._vote.receive(sender.incarnation, *fields)
            self._group.changed.notify_all()
