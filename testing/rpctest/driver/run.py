"""Takes the ranks of one job through setup, the test's body and teardown."""

import signal
import time
from collections.abc import Callable

from rpctest import messages
from rpctest.checks.events import Acquired, Released, Timed
from rpctest.checks.judge import Judge
from rpctest.collectives import tables
from rpctest.driver.barriers import Barriers
from rpctest.driver.deadlocks import PROBE_SECONDS, DeadlockDetector
from rpctest.driver.ranks import Rank, Ranks
from rpctest.driver.report import (
    SOFT_VERDICTS,
    Collectives,
    Hang,
    RankProblem,
    crash_problem,
)
from rpctest.messages import Reply, Stage
from rpctest.server import ABORT_SIGNAL, DUMP_SIGNAL
from rpctest.stacks import without_launchers

# Setup and teardown get this long, or as long as the body if that is more.
_PHASE_SECONDS = 120
# After one rank's problem, the others get this long to end by themselves, then as
# long again to obey the signal, and then this long to tear their fixtures down.
_GRACE_SECONDS = 2
_CLEANUP_SECONDS = 10
_SNAPSHOT_SECONDS = 3
# The channel of all that ranks tell each other through the driver.
_CLUSTER = "cluster"


class TestRun:
    """One run of one test: its ranks, and all that went wrong in them.

    Only pytest's main thread uses it. Every wait goes through `_wait`, which handles
    the ranks' messages meanwhile and has a limit, so a run ends whatever its ranks do.
    """

    __test__ = False  # for pytest, which collects classes by such names
    is_seeded = True

    def __init__(
        self,
        ranks: Ranks,
        judge: Judge,
        timeout: float,
        converse: Callable[[messages.Prompt], str],
    ) -> None:
        self.ranks = ranks
        self.problems: list[RankProblem] = []
        self.hang: Hang | None = None
        self.finished: dict[int, messages.Finished] = {}
        self._timeout = timeout
        self._converse = converse
        self._barriers = Barriers(
            ranks, lambda rank: judge.note(rank.number, Acquired(_CLUSTER))
        )
        self._snapshots: dict[int, messages.Snapshot] = {}
        self._judge = judge
        self._ledger = judge.ledger
        self._deadlocks = DeadlockDetector(ranks)
        self._is_concluded = False
        self._unmatched_at_hang = ""
        self._phase = "setup"
        self._debugged = False
        self._ending = False
        self._is_deadlocked = False
        self._expects_departures = False

    @property
    def is_over(self) -> bool:
        """Whether the test has an outcome other than a pass."""
        return bool(self.problems) or self._must_stop

    @property
    def collectives(self) -> Collectives:
        return Collectives(
            "\n\n".join(self._judge.findings),
            self._unmatched_at_hang
            or tables.describe_unmatched(self._ledger.open_groups()),
        )

    @property
    def _must_stop(self) -> bool:
        """Whether there is no point in letting the ranks go on."""
        problems = (found.problem for found in self.problems)
        return bool(
            self.hang
            or self._is_deadlocked
            or self._judge.has_findings
            or any(p.is_final or p.verdict not in SOFT_VERDICTS for p in problems)
        )

    def set_up(self) -> None:
        """Return when every rank is about to run the body, or the run is over."""
        self._advance(
            lambda: len(self._barriers.at(Stage.BODY_STARTS))
            == len(self._still_in_body())
        )

    def complete(self) -> None:
        """Run the body and the teardown."""
        self._phase = "call"
        self._barriers.release(self._barriers.at(Stage.BODY_STARTS))
        if self._advance(lambda: not self._still_in_body()):
            self._phase = "teardown"
            self._barriers.release(self._barriers.at(Stage.BODY_ENDED), True)
            if self._advance(lambda: not self.ranks.alive):
                self._fail_if_all_exited()

    def _fail_if_all_exited(self) -> None:
        """One rank may leave on purpose, but if all do, none has finished the test."""
        exits = {rank: finished.exit for rank, finished in self.finished.items()}
        if all(exits.values()):
            self.problems += (RankProblem(r, p, False) for r, p in exits.items() if p)

    def _advance(self, arrived: Callable[[], bool]) -> bool:
        limit = self._timeout
        if self._phase != "call":
            limit = max(limit, _PHASE_SECONDS)
        while not self._wait(lambda: self._must_stop or arrived(), limit, watch=True):
            if not self._debugged:
                self.record_hang(f"it timed out after {limit:g} s")
        if self._is_deadlocked and not self.problems:
            self.record_hang("every rank waits for another", is_deadlock=True)
        if self.is_over:
            is_stuck = self.hang or self._is_deadlocked or not self._must_stop
            self.wind_down(grace=0 if is_stuck else _GRACE_SECONDS)
        return not self.is_over

    def wind_down(self, grace: float) -> None:
        """End the run early, letting ranks tear their fixtures down if they can."""
        if self._phase != "teardown":
            self._end_bodies(grace)
        elif self.hang:
            return
        self._answer_waiters()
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
            self.problems.append(RankProblem(rank.number, problem, after_the_end=True))

    def _still_in_body(self) -> list[Rank]:
        return [rank for rank in self.ranks.alive if not rank.left_body]

    def _answer_waiters(self) -> None:
        barriers = self._barriers
        barriers.release_those_ready()
        barriers.release_barrier(lenient=not self._must_stop)
        barriers.release_example_parties()
        if ended := barriers.all_at(Stage.ALL_ENDED) and barriers.at(Stage.ALL_ENDED):
            self._conclude_checks()
            if not self._must_stop:
                barriers.release(ended)
        if self._must_stop or self._ending:
            barriers.refuse("it was waiting for the other ranks")
        if self._ending or self._expects_departures:
            barriers.release(barriers.at(Stage.BODY_ENDED), False)

    def _conclude_checks(self) -> None:
        if not self.is_over and not self._is_concluded:
            self._is_concluded = True
            self._judge.conclude()

    def _wait(
        self, done: Callable[[], bool], seconds: float, watch: bool = False
    ) -> bool:
        deadline = time.monotonic() + seconds
        while not done():
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return False
            for rank, event in self.ranks.events(min(remaining, PROBE_SECONDS)):
                self._handle(rank, event)
            self._answer_waiters()
            if watch and self._deadlocks.is_due and not done():
                self._look_for_a_deadlock()
        return True

    def _look_for_a_deadlock(self) -> None:
        for rank in self.ranks.alive:
            self._ledger.settle(rank.number)
        unmatched, deserted = self._ledger.waiting_ranks(), bool(self.problems)
        if unmatched or deserted or self._barriers.is_everyone_parked():
            self._is_deadlocked = self._deadlocks.is_certain(unmatched, deserted)

    def _handle(self, rank: Rank, event: object) -> None:
        if isinstance(event, messages.Activity):
            self._deadlocks.note_answer(rank, event)
            return
        self._deadlocks.note_progress()
        match event:
            case messages.Request():
                self._handle_request(rank, event)
            case messages.Problem():
                self._add_problem(rank, event)
            case messages.Finished():
                self.finished[rank.number] = event
            case messages.Snapshot():
                self._snapshots[rank.number] = event
            case messages.Exited(_, code):
                self._handle_exit(rank, code)
            case Timed() if not self._ending:
                self._judge.add(rank.number, event)

    def _add_problem(self, rank: Rank, problem: messages.Problem) -> None:
        in_a_collective = rank.number in self._ledger.saw_errors
        self.problems.append(
            RankProblem(rank.number, problem, self._ending, in_a_collective)
        )

    def _handle_exit(self, rank: Rank, code: int) -> None:
        on_purpose = rank.killed and code == -signal.SIGKILL
        if not on_purpose and rank.number not in self.finished:
            self._ledger.settle(rank.number)
            self._add_problem(rank, self._crash_of(rank, code))
        elif not self.is_over:
            self._judge.lose(rank.number)

    def _crash_of(self, rank: Rank, code: int) -> messages.Problem:
        return crash_problem(code, self._phase, self.ranks.read(rank.number, "stacks"))

    def _handle_request(self, rank: Rank, request: messages.Request) -> None:
        self._judge.note(rank.number, Released(_CLUSTER))
        match request.action:
            case messages.Post(flag, value):
                self._barriers.flags[flag] = value
                rank.send(Reply(request.id))
                return
            case messages.ExpectDepartures():
                self._expects_departures = True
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
            case messages.Restart(target) if self.ranks.all[target].is_alive:
                rank.send(Reply(request.id, False))
                return
            case messages.Restart(target):
                self.finished.pop(target, None)
                self.ranks.restart(target)
            case messages.Gather(Stage.BODY_ENDED):
                rank.left_body = True
            case messages.Kill(target):
                self._judge.lose(target)
                self.ranks.all[target].kill()
            case messages.Freeze(target):
                self.ranks.all[target].signal(signal.SIGSTOP)
        self._barriers.add(rank, request)

    def record_hang(self, ending: str, is_deadlock: bool = False) -> None:
        """Find out where each rank is."""
        self._unmatched_at_hang = self.collectives.unmatched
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
            stacks = without_launchers(self.ranks.read(rank.number, "stacks"))
            self._snapshots.setdefault(rank.number, messages.Snapshot([], stacks))
        self.hang = Hang(self._phase, ending, states, self._snapshots, is_deadlock)

    def _describe(self, rank: Rank) -> list[str]:
        if not rank.is_alive:
            return ["was killed" if rank.killed else "has exited"]
        if rank.frozen:
            return ["is frozen"]
        verdicts = [f.problem for f in self.problems if f.rank == rank.number]
        if verdicts:
            return [f"has {p.verdict.name.lower()}: {p.summary}" for p in verdicts]
        is_unmatched = rank.number in self._ledger.waiting_ranks()
        unmatched = ["has a collective that is unmatched"] * is_unmatched
        return self._barriers.describe(rank) or unmatched
