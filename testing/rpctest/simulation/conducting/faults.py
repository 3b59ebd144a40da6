"""Strikes the test's body with the faults that the seed chose."""

import signal

from rpctest.simulation.choices import FATAL_FAULTS, Fault, FaultKind, Site
from rpctest.simulation.conducting.conductor import Conductor
from rpctest.simulation.conducting.trace import Event, Topic
from rpctest.simulation.strategies import Aim, faults_of


class Saboteur:
    def __init__(self, conductor: Conductor) -> None:
        self.restarting: set[int] = set()  # ranks that have yet to reach the body
        self._conductor = conductor
        self._timeline = conductor.timeline
        self._pending: list[Fault] = []
        self._struck: list[Fault] = []
        self._steps = 0
        self._is_armed = False
        self._aim = Aim(conductor.plan, conductor.stage)
        conductor.on_step, conductor.on_loop = self._count, self._count_loop

    def arm(self) -> None:
        conductor = self._conductor
        size = len(conductor.simulated)
        self._pending = list(faults_of(conductor.plan, conductor.stage, size))
        self._steps, self._is_armed = 0, True

    def disarm(self) -> None:
        self._is_armed = False

    def _count_loop(self, held: int, site: Site) -> None:
        others = [rank.number for rank in self._conductor.alive if rank.number != held]
        if self._is_armed and (fault := self._aim.at(site, self._steps + 1, others)):
            self._pending.insert(0, fault)
        self._count(None)

    def _count(self, writer: int | None) -> None:
        self._steps += 1
        if self._pending and self._pending[0].after <= self._steps:
            fault = self._pending.pop(0)
            if writer is not None and len(fault.ranks) == 1:
                fault = fault._replace(ranks=(writer,))
            self._timeline.at(self._timeline.now, lambda: self._strike(fault))

    def _strike(self, fault: Fault) -> None:
        conductor, timeline = self._conductor, self._timeline
        rank = conductor.simulated[fault.ranks[0]]
        is_fatal = fault.kind in FATAL_FAULTS
        # With nobody left, and no later stage, the test would pass without having run.
        is_last = is_fatal and len(conductor.alive) == 1 and conductor.is_last_stage
        if not self._is_armed or not rank.is_alive or rank.frozen or is_last:
            return
        timeline.events.append(
            Event(timeline.now, rank.number, Topic.FAULT, fault, fault)
        )
        self._struck.append(fault)
        for witness in conductor.simulated:
            witness.inbox.append(fault)
        end = timeline.now + fault.seconds
        match fault.kind:
            case FaultKind.KILL:
                rank.kill()
            case FaultKind.RESTART:
                rank.kill()
                timeline.at(end, lambda: self._restart(rank.number))
            case FaultKind.FREEZE:
                rank.signal(signal.SIGSTOP)
                timeline.at(end, lambda: rank.signal(signal.SIGCONT))
            case FaultKind.PARTITION:
                conductor.network.partition(fault.ranks, fault.seconds)
            case FaultKind.CUT:
                conductor.network.cut(fault.ranks)
                conductor.collectives.cut(fault.ranks)

    def _restart(self, number: int) -> None:
        ranks = self._conductor.simulated
        if self._is_armed and not ranks[number].is_alive:
            self._conductor.restart(number)
            ranks[number].inbox += self._struck
            self.restarting.add(number)
