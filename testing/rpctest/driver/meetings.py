"""Keeps ranks waiting, at barriers and for flags, until they may go on."""

from typing import Any, NamedTuple

from rpctest.driver.ranks import Rank, Ranks
from rpctest.messages import (
    AwaitDeath,
    Barrier,
    Freeze,
    Gather,
    Kill,
    Reply,
    Request,
    Stage,
    Wait,
)


class Waiter(NamedTuple):
    rank: Rank
    request: Request


class Meetings:
    """The requests that have no reply yet."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._waiters: list[Waiter] = []
        self.flags: dict[str, bytes] = {}

    def add(self, rank: Rank, request: Request) -> None:
        self._waiters.append(Waiter(rank, request))

    def at(self, stage: Stage) -> list[Waiter]:
        return [
            waiter
            for waiter in self._waiting_for(Gather)
            if waiter.request.action.stage is stage
        ]

    def all_at(self, stage: Stage) -> bool:
        return self._is_everyone(self.at(stage))

    def release(self, waiters: list[Waiter], value: Any = None) -> None:
        for waiter in waiters:
            self._reply(waiter, Reply(waiter.request.id, value))

    def release_those_ready(self) -> None:
        """Answer all that can be answered, but for the start and end of the body."""
        for waiter in self._waiting_for(Wait):
            if (flag := waiter.request.action.flag) in self.flags:
                self.release([waiter], self.flags[flag])
        for waiter in self._waiting_for(Kill, AwaitDeath, Freeze):
            target = self._ranks.all[waiter.request.action.rank]
            freezing = isinstance(waiter.request.action, Freeze)
            if not target.is_alive or (freezing and target.frozen):
                self.release([waiter])
        if self.all_at(Stage.TEARDOWN):
            gathered = self.at(Stage.TEARDOWN)
            values = {w.rank.number: w.request.action.value for w in gathered}
            self.release(gathered, values)

    def release_barrier(self, lenient: bool) -> None:
        """If `lenient`, a rank that waits at a later stage counts as arrived."""
        arrived = self._waiting_for(Barrier)
        ahead = self._waiting_for(Gather) if lenient else []
        if self._is_everyone(arrived + ahead):
            self.release(arrived)

    def refuse(self, reason: str) -> None:
        """End every wait that depends on a rank that may never come."""
        ending = self.at(Stage.BODY_ENDED)
        for waiter in self._waiting_for(Barrier, Wait, AwaitDeath, Gather):
            if waiter not in ending:
                self._reply(waiter, Reply(waiter.request.id, refusal=reason))

    def describe(self, rank: Rank) -> list[str]:
        """Say what `rank` waits for."""
        return [
            _describe(waiter.request.action)
            for waiter in self._waiters
            if waiter.rank is rank
        ]

    def _waiting_for(self, *kinds: type) -> list[Waiter]:
        return [
            waiter
            for waiter in self._waiters
            if waiter.rank.is_alive and isinstance(waiter.request.action, kinds)
        ]

    def _is_everyone(self, waiters: list[Waiter]) -> bool:
        present = {waiter.rank.number for waiter in waiters}
        return all(rank.number in present for rank in self._ranks.alive)

    def _reply(self, waiter: Waiter, reply: Reply) -> None:
        self._waiters.remove(waiter)
        waiter.rank.send(reply)


def _describe(action: object) -> str:
    match action:
        case Gather(Stage.BODY_ENDED):
            return "has finished the test's body"
        case Barrier():
            return "waits at cluster.barrier()"
        case Wait(flag):
            return f"waits for the flag {flag!r}"
        case Kill(rank) | AwaitDeath(rank):
            return f"waits for the death of rank {rank}"
    return "waits for the other ranks"
