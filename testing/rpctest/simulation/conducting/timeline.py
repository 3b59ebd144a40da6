"""The virtual clock, what is due on it, and the trace of what has happened."""

import collections
import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from rpctest.simulation import turns
from rpctest.simulation.choices import LATENCY, Delay, Freedom, Liberty, Plan
from rpctest.simulation.conducting.trace import Event, Topic
from rpctest.simulation.strategies import Latencies, Liberties


@dataclass(slots=True)
class Timer:
    action: Callable[[], object] | None  # None once it is cancelled


class Timeline:
    def __init__(self, plan: Plan, stage: int) -> None:
        self.now = turns.START
        self.events: list[Event] = []
        self.seed = plan.seed
        self._stage = stage
        self._due: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._sent: collections.Counter[tuple[int, int, str]] = collections.Counter()
        self._latencies = Latencies(plan.seed, stage)
        self._liberties = Liberties(plan.seed, stage)
        self._decided: dict[Liberty, bool] = {}
        self._scripted = plan.script or ()
        self._script = None
        if plan.script is not None:
            delays = (choice for choice in plan.script if isinstance(choice, Delay))
            self._script = {delay[:-1]: delay.seconds for delay in delays}

    @property
    def next_due(self) -> float:
        due = self._due
        while due and due[0][2].action is None:
            heapq.heappop(due)
        return due[0][0] if due else math.inf

    def at(self, time: float, action: Callable[[], object]) -> Timer:
        heapq.heappush(self._due, (time, next(self._order), timer := Timer(action)))
        return timer

    def cancel(self, timer: Timer | None) -> None:
        if timer is not None:
            timer.action = None

    def run_due(self) -> None:
        while self.next_due <= self.now:
            if (action := heapq.heappop(self._due)[2].action) is not None:
                action()

    def takes(self, freedom: Freedom, key: str, rank: int, text: str) -> bool:
        """Say whether the backend uses this freedom. The first answer stands."""
        liberty = Liberty(self._stage, freedom, key)
        if liberty not in self._decided:
            is_drawn = self._script is None and self._liberties.next(freedom)
            self._decided[liberty] = is_drawn or liberty in self._scripted
            if self._decided[liberty]:
                self.events.append(Event(self.now, rank, Topic.SWITCH, text, liberty))
        return self._decided[liberty]

    def latency(
        self, source: int, target: int, kind: str
    ) -> tuple[float, Delay | None]:
        """Return how long the next such message takes, and the choice if it is slow."""
        self._sent[source, target, kind] += 1
        key = self._stage, source, target, kind, self._sent[source, target, kind]
        script = self._script
        extra = self._latencies.next(kind) if script is None else script.get(key, 0)
        return LATENCY + extra, Delay(*key, extra) if extra else None
