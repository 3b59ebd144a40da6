"""Takes the ranks of one job through setup, the test's body and teardown."""

import signal
import time
from collections.abc import Callable

from rpctest import messages
from rpctest.driver.meetings import Meetings
from rpctest.driver.ranks import Rank, Ranks
from rpctest.driver.report import Finding, Hang, crash_problem
from rpctest.messages import Reply, Stage
from rpctest.rank.process import ABORT_SIGNAL, DUMP_SIGNAL

# Setup and teardown get this long, or as long as the body if that is more.
_PHASE_SECONDS = 120
# After one rank's problem, the others get this long to end by themselves, then as
# long again to obey the signal, and then this long to tear their fixtures down.
_GRACE_SECONDS = 2
_CLEANUP_SECONDS = 10
_SNAPSHOT_SECONDS = 3


class Run:
    """One test on one backend."""

    def __init__(
        self, ranks: Ranks, timeout: float, converse: Callable[[messages.Prompt], str]
    ) -> None:
        self.ranks = ranks
        self.findings: list[Finding] = []
        self.hang: Hang | None = None
        self.finished: dict[int, messages.Finished] = {}
        self._timeout = timeout
        self._converse = converse
        self._meetings = Meetings(ranks)
        self._snapshots: dict[int, messages.Snapshot] = {}
        self._phase = "setup"
        self._debugged = False
        self._ending = False

    @property
    def is_troubled(self) -> bool:
        return bool(self.findings or self.hang)

    def set_up(self) -> None:
        """Return when every rank is about to run the body, or the run is over."""
        self._advance(lambda: self._meetings.all_at(Stage.BODY_STARTS))

    def complete(self) -> None:
        """Run the body and the teardown."""
        self._phase = "call"
        self._meetings.release(self._meetings.at(Stage.BODY_STARTS))
        if self._advance(lambda: not self._still_in_body()):
            self._phase = "teardown"
            self._meetings.release(self._meetings.at(Stage.BODY_ENDED), True)
            self._advance(lambda: not self.ranks.alive)

    def _advance(self, arrived: Callable[[], bool]) -> bool:
        limit = self._timeout
        if self._phase != "call":
            limit = max(limit, _PHASE_SECONDS)
        while not self._wait(lambda: self.is_troubled or arrived(), limit):
            if not self._debugged:
                self._record_hang(limit)
        if self.is_troubled:
            self.wind_down(grace=0 if self.hang else _GRACE_SECONDS)
        return not self.is_troubled

    def wind_down(self, grace: float) -> None:
        """End the run early, letting ranks tear their fixtures down if they can."""
        if self._phase != "teardown":
            self._end_bodies(grace)
        elif self.hang:
            return
        self._wait(lambda: not self.ranks.alive, _CLEANUP_SECONDS)

    def _end_bodies(self, grace: float) -> None:
        # A rank that failed keeps serving, or it would cause more errors.
        self._wait(lambda: not self._still_in_body(), grace)
        self._ending = True
        for rank in self._still_in_body():
            rank.signal(ABORT_SIGNAL)
        for rank in self.ranks.alive:
            rank.signal(signal.SIGCONT)
        # As ranks exit, they release those that wait for them in native code.
        self._answer_waiters()
        self._wait(lambda: not self._still_in_body(), _GRACE_SECONDS)
        for rank in self._still_in_body():
            rank.kill()
            reason = "it was stuck, and had to be killed"
            problem = messages.Problem(messages.Verdict.ABORTED, self._phase, reason)
            self.findings.append(Finding(rank.number, problem, after_the_end=True))

    def _still_in_body(self) -> list[Rank]:
        return [rank for rank in self.ranks.alive if not rank.left_body]

    def _answer_waiters(self) -> None:
        meetings = self._meetings
        meetings.release_those_ready()
        meetings.release_barrier(lenient=not self.is_troubled)
        if self.is_troubled or self._ending:
            meetings.refuse("it was waiting for the other ranks")
        if self._ending:
            meetings.release(meetings.at(Stage.BODY_ENDED), False)

    def _wait(self, done: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not done():
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return False
            for rank, event in self.ranks.events(min(remaining, 3600)):
                self._handle(rank, event)
            self._answer_waiters()
        return True

    def _handle(self, rank: Rank, event: object) -> None:
        match event:
            case messages.Request():
                self._handle_request(rank, event)
            case messages.Problem():
                self.findings.append(Finding(rank.number, event, self._ending))
            case messages.Finished():
                self.finished[rank.number] = event
            case messages.Snapshot():
                self._snapshots[rank.number] = event
            case messages.Exited(_, code):
                on_purpose = rank.killed and code == -signal.SIGKILL
                if not on_purpose and rank.number not in self.finished:
                    stack = self.ranks.read(rank.number, "stacks")
                    problem = crash_problem(code, self._phase, stack)
                    self.findings.append(Finding(rank.number, problem, self._ending))

    def _handle_request(self, rank: Rank, request: messages.Request) -> None:
        match request.action:
            case messages.Post(flag, value):
                self._meetings.flags[flag] = value
                rank.send(Reply(request.id))
                return
            case messages.Resume(target):
                self.ranks.all[target].frozen = False
                self.ranks.all[target].signal(signal.SIGCONT)
                rank.send(Reply(request.id))
                return
            case messages.Prompt():
                self._debugged = True
                rank.send(Reply(request.id, self._converse(request.action)))
                return
            case messages.Gather(Stage.BODY_ENDED):
                rank.left_body = True
            case messages.Kill(target):
                self.ranks.all[target].kill()
            case messages.Freeze(target):
                self.ranks.all[target].signal(signal.SIGSTOP)
        self._meetings.add(rank, request)

    def _record_hang(self, limit: float) -> None:
        states = {rank.number: self._describe(rank) for rank in self.ranks.all}
        running = [rank for rank in self.ranks.alive if not rank.frozen]
        for rank in running:
            rank.send(messages.TakeSnapshot())
        self._wait(lambda: len(self._snapshots) == len(running), _SNAPSHOT_SECONDS)
        # A rank that is frozen, or whose GIL is held, can still dump from C.
        silent = [r for r in self.ranks.alive if r.number not in self._snapshots]
        for rank in silent:
            rank.signal(DUMP_SIGNAL)
            rank.signal(signal.SIGCONT)
        if silent:
            self._wait(lambda: False, 1)
        for rank in silent:
            stacks = self.ranks.read(rank.number, "stacks")
            self._snapshots.setdefault(rank.number, messages.Snapshot([], stacks))
        self.hang = Hang(self._phase, limit, states, self._snapshots)

    def _describe(self, rank: Rank) -> list[str]:
        if not rank.is_alive:
            return ["was killed" if rank.killed else "has exited"]
        return ["is frozen"] if rank.frozen else self._meetings.describe(rank)
