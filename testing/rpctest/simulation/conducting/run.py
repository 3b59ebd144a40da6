"""Takes simulated ranks through a test, on virtual time."""

import math
import time
from collections.abc import Callable

from rpctest import messages
from rpctest.checks.judge import Judge
from rpctest.driver.ranks import Rank
from rpctest.driver.run import TestRun
from rpctest.messages import Problem, Stage, Verdict
from rpctest.simulation import turns
from rpctest.simulation.conducting.conductor import Conductor
from rpctest.simulation.conducting.faults import Saboteur
from rpctest.simulation.conducting.processes import Stuck
from rpctest.simulation.conducting.trace import Topic

BODY_STARTS = "starts the test's body"
# Long enough for any timer of the harness's own to have fired.
_SETTLING_SECONDS = 10
_WINDING_DOWN_SECONDS = 10  # real ones
_ELSEWHERE = (
    "Run this test on a real backend. To leave it out here, call pytest.skip() in it "
    'if cluster.backend == "simulated".'
)


class SimulatedRun(TestRun):
    """The test's timeout counts real seconds, since virtual ones cost nothing."""

    def __init__(
        self,
        conductor: Conductor,
        judge: Judge,
        timeout: float,
        converse: Callable[[messages.Prompt], str],
    ) -> None:
        super().__init__(conductor, judge, timeout, converse)
        self.conductor = conductor
        self.uncontrolled: str | None = None
        self.ran_out_of_time = False
        self._saboteur = Saboteur(conductor)
        self._with_lock_cycle: Rank | None = None

    def play(self) -> None:
        self.set_up()
        if not self.is_over:
            self.start_faults()
            self.complete()

    def start_faults(self) -> None:
        self.conductor.record(0, Topic.HARNESS, BODY_STARTS)
        self._saboteur.arm()

    def _wait(
        self, done: Callable[[], bool], seconds: float, watch: bool = False
    ) -> bool:
        conductor = self.conductor
        if self._phase != "call" or not watch:
            self._saboteur.disarm()
        real_deadline = time.monotonic() + (seconds if watch else _WINDING_DOWN_SECONDS)
        deadline = math.inf if watch else conductor.clock() + seconds
        has_settled = False
        while not done():
            self._debugged = conductor.processes.was_debugged
            remaining = deadline - conductor.clock()
            if remaining <= 0:
                return False
            if time.monotonic() > real_deadline and not self._debugged:
                self.ran_out_of_time = True
                return False
            if watch and conductor.next_event == math.inf:
                self._is_deadlocked = has_settled
                has_settled, remaining = True, _SETTLING_SECONDS * (not has_settled)
            else:
                has_settled = False
            if watch and self._is_deadlocked:
                continue  # the report must show the ranks as they wait now
            news = list(conductor.events(remaining))
            for rank, event in news:
                self._handle(rank, event)
            if (news or has_settled) and not (watch and self._is_deadlocked):
                self._answer_waiters()
        return True

    def _answer_waiters(self) -> None:
        restarting = self._saboteur.restarting
        for waiter in self._barriers.at(Stage.BODY_STARTS) if restarting else ():
            if waiter.rank.number in restarting:
                restarting.remove(waiter.rank.number)
                self._barriers.release([waiter])
        super()._answer_waiters()

    def _handle(self, rank: Rank, event: object) -> None:
        match event:
            case turns.Uncontrolled(what, stack):
                self._refuse(rank, what, stack)
            case turns.Signal(pid, number):
                target = next((r for r in self.ranks.all if r.pid == pid), None)
                if target is None:
                    self._refuse(rank, "a signal to a process that is no rank", "")
                else:
                    target.signal(number)
            case turns.LockCycle():
                self._with_lock_cycle = rank
                self._is_deadlocked = True
            case Stuck(_, stack):
                self.ran_out_of_time = True
                summary = f"it computed for {self._timeout:g} s without a pause"
                self._add_problem(
                    rank, Problem(Verdict.FAILED, self._phase, summary, stack)
                )
            case _:
                if isinstance(event, messages.Request):
                    self._record_request(rank, event)
                super()._handle(rank, event)

    def _refuse(self, rank: Rank, what: str, stack: str) -> None:
        summary = f"the simulator cannot control {what}"
        if not self.is_over:
            self.uncontrolled = summary
        detail = f"{stack}\n\n{_ELSEWHERE}".lstrip()
        problem = Problem(Verdict.FAILED, self._phase, summary, detail, is_final=True)
        self._add_problem(rank, problem)

    def _record_request(self, rank: Rank, request: messages.Request) -> None:
        match action := request.action:
            case messages.Barrier():
                text = "reaches a barrier"
            case messages.Post(flag):
                text = f"posts {flag!r}"
            case messages.Wait(flag):
                text = f"waits for {flag!r}"
            case messages.Kill(n) | messages.Freeze(n) | messages.Resume(n):
                text = f"{type(action).__name__.lower()}s rank {n}"
            case _:
                return
        thread = self.conductor.askers[rank.number, request.id]
        self.conductor.record(rank.number, Topic.CODE, text, thread)

    def _add_problem(self, rank: Rank, problem: Problem) -> None:
        if problem.verdict in (Verdict.FAILED, Verdict.CRASHED):
            summary = problem.summary.strip().partition("\n")[0]
            self.conductor.record(rank.number, Topic.FAILURE, f"fails: {summary}")
        super()._add_problem(rank, problem)

    def record_hang(self, ending: str, is_deadlock: bool = False) -> None:
        stuck = (self._still_in_body() or self.ranks.alive or self.ranks.all)[0]
        if is_deadlock and self._with_lock_cycle:
            stuck = self._with_lock_cycle
            ending = f"threads of rank {stuck.number} wait for each other"
        self.conductor.record(stuck.number, Topic.FAILURE, f"is stuck: {ending}")
        super().record_hang(ending, is_deadlock)
