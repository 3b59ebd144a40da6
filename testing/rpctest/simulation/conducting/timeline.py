"""The virtual clock, what is due on it, and the trace of what has happened."""

import collections
import heapq
import itertools
import math
from collections.abc import Callable

from rpctest.simulation import turns
from rpctest.simulation.choices import LATENCY, Delay, Plan
from rpctest.simulation.conducting.trace import Event
from rpctest.simulation.strategies import Latencies


class Timeline:
    def __init__(self, plan: Plan, stage: int) -> None:
        self.now = turns.START
        self.events: list[Event] = []
        self._stage = stage
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._sent: collections.Counter[tuple[int, int, str]] = collections.Counter()
        self._latencies = Latencies(plan.seed, stage)
        self._script = None
        if plan.script is not None:
            delays = (choice for choice in plan.script if isinstance(choice, Delay))
            self._script = {delay[:-1]: delay.seconds for delay in delays}

    @property
    def next_due(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._due, (time, next(self._order), action))

    def run_due(self) -> None:
        while self.next_due <= self.now:
            heapq.heappop(self._due)[2]()

    def latency(
        self, source: int, target: int, kind: str
    ) -> tuple[float, Delay | None]:
        """Return how long the next such message takes, and the choice if it is slow."""
        self._sent[source, target, kind] += 1
        key = self._stage, source, target, kind, self._sent[source, target, kind]
        script = self._script
        extra = self._latencies.next() if script is None else script.get(key, 0)
        return LATENCY + extra, Delay(*key, extra) if extra else None
