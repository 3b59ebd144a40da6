"""The driver's record of its workers, whoever starts their processes."""

import abc
import collections
import itertools
import math
import time
from collections.abc import Iterable

from rpcbackends._group.peer import Peer
from rpcbackends._protocol.members import Member
from rpcbackends._runtime.agent import Agent
from rpcbackends.errors import RpcTimeoutError, WorkerLostError
from rpcbackends.rpc.pools.messages import (
    CLEANUP_SECONDS,
    TAKEN_OUT,
    Poll,
    Report,
    Serving,
)

_MOMENT_SECONDS = 1.0


class Slot:
    """A worker's name, which one process after another may fill."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.pid = self.incarnation = 0  # of the latest process to have served
        self.lost_at = math.inf  # when the latest process to have served was lost
        self.report = Report(0, ())
        self.is_leaving = False  # no process is to follow this one
        self.why_ended: str | None = None  # set once none is running or expected


class Supervisor(abc.ABC):
    """Follows the group's news of the workers. Any thread may use it.

    Whether a worker is alive is the roster's to say. `changed` is the group's notifier,
    which is told of the changes to slots too.
    """

    def __init__(self, start_timeout: float) -> None:
        self.slots: list[Slot] = []
        self.start_timeout = start_timeout
        self._poll_numbers = itertools.count(1)

    def attach(self, agent: Agent) -> None:
        """Begin, before the driver has joined."""
        self.agent, self.changed = agent, agent.group.changed
        agent.jobs.cleanup_seconds = CLEANUP_SECONDS
        agent.router.route(Serving, self._on_serving)
        agent.router.route(Report, self._on_report)
        agent.before_loss += [self._note_loss, self._on_lost]

    # What differs between `spawn` and `connect`

    @abc.abstractmethod
    def add(self, count: int) -> list[Slot]:
        """Add slots, whose workers may have yet to serve."""

    @abc.abstractmethod
    def kill(self, slot: Slot, why: str) -> None:
        """End the slot's process by force, without waiting."""

    @abc.abstractmethod
    def replaces_workers(self) -> bool: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Free what is left, after the driver has left the group."""

    @abc.abstractmethod
    def _on_serving(self, sender: Member, news: Serving, _: object) -> None: ...

    @abc.abstractmethod
    def _on_lost(self, peer: Peer) -> None:
        """Runs before calls to the peer fail, and may add to its `why_lost`."""

    def is_being_killed(self, slot: Slot) -> bool:
        """Say whether a kill is on its way. Until it lands, the worker may answer."""
        return False

    def everyone(self) -> list[Slot]:
        """Return the slots of all the workers that end with the pool."""
        return list(self.slots)

    # What is the same

    def is_serving(self, slot: Slot) -> bool:
        directory = self.agent.directory
        return slot.incarnation in directory.live and directory.is_alive(
            slot.incarnation
        )

    def is_cleared(self, slot: Slot, worker: int) -> bool:
        """Say whether nothing is left of a worker that was killed."""
        return not (self.agent.directory.is_alive(worker) or self.is_being_killed(slot))

    def is_back(self, slot: Slot) -> bool:
        """Wait a moment for a lost worker. Raise if none is to be expected."""
        try:
            self.wait_until_serving([slot], _MOMENT_SECONDS)
        except RpcTimeoutError:
            if time.monotonic() < slot.lost_at + self.start_timeout + _MOMENT_SECONDS:
                return False
            raise
        return True

    def wait_until_serving(
        self, slots: list[Slot], seconds: float | None = None
    ) -> None:
        def absent() -> list[str]:
            if self.agent.stopped:
                raise self.agent.shutdown_error()
            for slot in slots:
                if (why := slot.why_ended) is not None:
                    fate = "is gone" if slot.incarnation else "did not start"
                    raise WorkerLostError(
                        f"worker {slot.name!r} {fate}: {why}", slot.name
                    )
            return [
                slot.name
                for slot in slots
                if self.is_being_killed(slot) or not self.is_serving(slot)
            ]

        limit = self.start_timeout
        if not self.changed.wait_for(lambda: not absent(), seconds or limit):
            late = ", ".join(absent())
            raise RpcTimeoutError(f"{late} did not start within {limit:g} s")

    def poll(self, slots: Iterable[Slot]) -> int:
        """Ask for reports, and return the number that they will have."""
        poll = Poll(next(self._poll_numbers))
        for slot in slots:
            self.agent.router.tell(slot.incarnation, poll)
        return poll.number

    def remove(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.is_leaving = True
            self.kill(slot, TAKEN_OUT)
            if slot in self.slots:
                self.slots.remove(slot)

    def _note_loss(self, peer: Peer) -> None:
        for slot in self.everyone():
            if slot.incarnation == peer.member.incarnation:
                slot.lost_at = time.monotonic()

    def _on_report(self, sender: Member, report: Report, _: object) -> None:
        for slot in self.everyone():
            if slot.incarnation == sender.incarnation:
                slot.report = max(slot.report, report)
        self.changed.notify()

    def _with_its_calls(self, why: str, peer: Peer) -> str:
        calls = list(self.agent.pending.table.values())
        counts = collections.Counter(c.function for c in calls if c.peer is peer)
        listed = [
            name if count == 1 else f"{name} ({count} calls)"
            for name, count in itertools.islice(counts.items(), 5)
        ]
        return f"{why}. It had yet to answer {', '.join(listed)}" if listed else why
