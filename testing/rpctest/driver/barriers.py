"""Keeps ranks waiting, at barriers and for flags, until they may go on."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rpctest.driver.ranks import Rank, Ranks
from rpctest.messages import (
    AwaitDeath,
    Barrier,
    Freeze,
    Gather,
    JoinExamples,
    Kill,
    Reply,
    Request,
    Restart,
    ShareExample,
    Stage,
    Wait,
)

# How long ranks wait at a Hypothesis test for one that is busy with something else.
_EXAMPLES_SECONDS = 5


class Waiter(NamedTuple):
    rank: Rank
    request: Request
    since: float


class Barriers:
    """The ranks' requests that wait for other ranks, and so have no reply yet.

    Each gets exactly one reply: a release, or a refusal once the test is being ended.
    A dead rank is not waited for.
    """

    def __init__(self, ranks: Ranks, on_reply: Callable[[Rank], None]) -> None:
        self._on_reply = on_reply
        self._ranks = ranks
        self._waiters: list[Waiter] = []
        self.flags: dict[str, bytes] = {}

    def add(self, rank: Rank, request: Request) -> None:
        self._waiters.append(Waiter(rank, request, self._ranks.clock()))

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
        for waiter in self._waiting_for(Restart):
            target = self._ranks.all[waiter.request.action.rank]
            is_starting = any(w.rank is target for w in self.at(Stage.BODY_STARTS))
            if is_starting or target.left_body or not target.is_alive:
                self.release([waiter], True)
        self.release([w for w in self.at(Stage.BODY_STARTS) if w.rank.restarts])
        self._share_examples()
        if self.all_at(Stage.TEARDOWN):
            gathered = self.at(Stage.TEARDOWN)
            values = {w.rank.number: w.request.action.value for w in gathered}
            self.release(gathered, values)

    def release_barrier(self, lenient: bool) -> None:
        """If `lenient`, a rank that waits at a later stage counts as arrived."""
        arrived = self._waiting_for(Barrier)
        failed = [
            w for w in self._waiting_for(ShareExample) if w.request.action.failure
        ]
        ahead = self._waiting_for(Gather) + failed if lenient else []
        if self._is_everyone(arrived + ahead):
            self.release(arrived)

    def release_example_parties(self) -> None:
        """Let the ranks at a Hypothesis test start, once no other can still come."""
        while joining := self._waiting_for(JoinExamples):
            first = joining[0]
            is_overdue = self._ranks.clock() > first.since + _EXAMPLES_SECONDS
            is_overdue &= not first.request.action.is_whole_test
            if not is_overdue and not self._is_everyone(joining + self._parked()):
                return
            party = [w for w in joining if w.request.action == first.request.action]
            self.release(party, frozenset(waiter.rank.number for waiter in party))

    def _share_examples(self) -> None:
        sharing = self._waiting_for(ShareExample)
        running = {rank.number for rank in self._ranks.alive if not rank.left_body}
        for ranks in {waiter.request.action.ranks for waiter in sharing}:
            party = [w for w in sharing if w.request.action.ranks == ranks]
            results = {w.rank.number: w.request.action.result for w in party}
            if ranks & running <= results.keys():
                self.release(party, results)

    def _parked(self) -> list[Waiter]:
        waiters = self._waiting_for(Barrier, Wait, AwaitDeath, Gather, ShareExample)
        return [waiter for waiter in waiters if waiter.request.from_main_thread]

    def is_everyone_parked(self) -> bool:
        return self._is_everyone(self._parked())

    def refuse(self, reason: str) -> None:
        """End every wait that depends on a rank that may never come."""
        ending = self.at(Stage.BODY_ENDED)
        kinds = Barrier, Wait, AwaitDeath, Gather, JoinExamples, ShareExample
        for waiter in self._waiting_for(*kinds):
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
        self._on_reply(waiter.rank)
        waiter.rank.send(reply)


def _describe(action: object) -> str:
    match action:
        case Gather(Stage.BODY_ENDED):
            return "has finished the test's body"
        case ShareExample(failure=str(failure)):
            return f"failed in a Hypothesis example: {failure}"
        case Barrier():
            return "waits at cluster.barrier()"
        case Wait(flag):
            return f"waits for the flag {flag!r}"
        case Kill(rank) | AwaitDeath(rank):
            return f"waits for the death of rank {rank}"
    return "waits for the other ranks"
