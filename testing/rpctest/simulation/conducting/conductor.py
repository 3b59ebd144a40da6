"""Lets the ranks take turns, in the order of virtual time.

To a `Run` it is just `Ranks`: replies, signals and kills become events on the timeline.
"""

import math
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rpctest import messages
from rpctest.driver.launcher import Launcher
from rpctest.driver.ranks import Rank, Ranks
from rpctest.server import DUMP_SIGNAL
from rpctest.simulation import cores, group_messages, turns
from rpctest.simulation.choices import HARNESS, Plan, Point, Process, Site
from rpctest.simulation.conducting.collectives import Collectives
from rpctest.simulation.conducting.network import Network
from rpctest.simulation.conducting.processes import STUCK_SECONDS, Processes, Stuck
from rpctest.simulation.conducting.stores import Stores
from rpctest.simulation.conducting.timeline import Timeline
from rpctest.simulation.conducting.trace import Event, Topic

_NETWORK = turns.Listen, turns.Dial, turns.Packet, turns.Hangup
_COLLECTIVES = group_messages.Join, group_messages.Launch, group_messages.Input
_BATCH_SECONDS = 0.2  # real ones, after which the caller can check its own clock


@dataclass(eq=False, kw_only=True)
class SimulatedRank(Rank):
    conductor: "Conductor" = field(repr=False)
    real: Rank
    alarm: float  # when its next turn is due
    inbox: list[object] = field(default_factory=list)

    __hash__, __eq__ = object.__hash__, object.__eq__

    def deliver(self, message: object) -> None:
        self.inbox.append(message)
        self.alarm = min(self.alarm, self.conductor.timeline.now)

    def send(self, message: object) -> None:
        self.conductor.reply(self, message)

    def signal(self, number: int) -> None:
        self.conductor.signal(self, number)

    def kill(self) -> None:
        self.killed |= self.is_alive
        self.signal(signal.SIGKILL)


class Conductor(Ranks):
    def __init__(
        self,
        launcher: Launcher,
        plan: Plan,
        stage: int,
        is_last_stage: bool,
        turn_seconds: float,
        converse: Callable[[messages.Prompt], str],
    ) -> None:
        self._real = Ranks(launcher)
        self.files = self._real.files
        self.simulated: list[SimulatedRank] = []
        self.all = self.simulated  # type: ignore[assignment]
        self.plan = plan
        self.stage = stage
        self.is_last_stage = is_last_stage
        self.timeline = Timeline(plan, stage)
        # Called at each step of the run, with the rank that is writing a file, if any.
        self.on_step: Callable[[int | None], None] = lambda writer: None
        # Called in its place when a rank's thread is held in a loop over a dict.
        self.on_loop: Callable[[int, Site], None] = lambda rank, site: None
        self.network = network = Network(self.timeline, self._count_step)
        self.collectives = Collectives(self.timeline, network, self._count_step)
        self.stores = Stores(self.timeline, network, self._count_step)
        self.processes = Processes(self._real, converse)
        self.is_between_messages = False  # an interruption lands in some rank's turn
        self.file_changes: list[turns.FileChange] = []
        self.footprints: list[turns.Footprint] = []
        self.askers: dict[tuple[int, int], turns.Thread | None] = {}  # of requests
        self._turn_seconds = turn_seconds
        self._core: int | None = None
        self._stay = cores.Stay(None)
        self._news: list[tuple[Rank, object]] = []

    def _count_step(self) -> None:
        self.on_step(None)

    def clock(self) -> float:
        return self.timeline.now

    def reserve_port(self) -> int:
        return self._real.reserve_port()

    def start(self, job: messages.Job, capture: bool) -> None:
        self._real.start(job, capture)
        self.processes.await_pids()
        self._core = cores.current_core()
        self._stay = cores.Stay(self._core)
        self.simulated += map(self._begin, self._real.all)

    def restart(self, number: int) -> None:
        self.processes.kill(self._real.all[number])
        self._real.restart(number)
        self.simulated[number] = self._begin(self._real.all[number])
        self.record(number, Topic.FAULT, "restarts, without RPC")

    def _begin(self, real: Rank) -> SimulatedRank:
        self.processes.await_pids()
        process = Process(self.stage, real.number, real.restarts)
        real.send(turns.Begin(process, self.plan, self._core))
        return SimulatedRank(
            real.number,
            real.channel,
            real.pid,
            restarts=real.restarts,
            conductor=self,
            real=real,
            alarm=self.timeline.now,
        )

    def close(self) -> None:
        self._stay.end()
        self._real.close()

    def record(
        self, rank: int, topic: Topic, text: str, thread: turns.Thread | None = None
    ) -> None:
        event = Event(self.timeline.now, rank, topic, text, thread=thread)
        self.timeline.events.append(event)

    def reply(self, rank: SimulatedRank, message: object) -> None:
        timeline = self.timeline
        seconds, delay = timeline.latency(HARNESS, rank.number, "reply")
        if delay:
            text = "hears late from the harness"
            timeline.events.append(
                Event(timeline.now, rank.number, Topic.HARNESS, text, delay)
            )
        timeline.at(timeline.now + seconds, lambda: rank.deliver(message))

    def signal(self, rank: SimulatedRank, number: int) -> None:
        if not rank.is_alive:
            return
        if number == signal.SIGKILL:
            self.processes.kill(rank.real)
            self._end(rank, -signal.SIGKILL)
        elif number in (signal.SIGSTOP, signal.SIGCONT):
            rank.frozen = number == signal.SIGSTOP
        elif number == DUMP_SIGNAL:
            rank.real.signal(number)
        else:
            rank.deliver(turns.Signal(rank.pid or 0, number))

    @property
    def next_event(self) -> float:
        """When anything will happen next."""
        if self._news:
            return self.timeline.now
        rank = self._earliest()
        return min(self.timeline.next_due, rank.alarm if rank else math.inf)

    def _earliest(self) -> SimulatedRank | None:
        earliest, alarm = None, math.inf
        for rank in self.simulated:
            if rank.alarm < alarm and rank.exit_code is None and not rank.frozen:
                earliest, alarm = rank, rank.alarm
        return earliest

    def events(self, timeout: float | None) -> Iterator[tuple[Rank, object]]:
        """Play turns until there is news, for up to `timeout` virtual seconds."""
        timeline = self.timeline
        limit = math.inf if timeout is None else timeline.now + timeout
        real_limit = time.monotonic() + _BATCH_SECONDS
        due = self.next_event
        while True:
            timeline.now = max(timeline.now, min(due, limit))
            timeline.run_due()
            rank = self._earliest()
            if rank and rank.alarm <= timeline.now and not self._news:
                rank.alarm = math.inf
                self._play(rank, min(self.next_event, limit))
            due = self.next_event
            if self._news or due >= limit or time.monotonic() > real_limit:
                break
        news, self._news = self._news, []
        return iter(news)

    def _play(self, rank: SimulatedRank, horizon: float) -> None:
        inbox, rank.inbox = rank.inbox, []
        turn = turns.Turn(self.timeline.now, inbox, horizon)
        match self.processes.play(rank.real, turn, self._turn_seconds):
            case turns.Rest(now, outbox, alarm, exit_code):
                self.timeline.now, rank.alarm = now, alarm
                for when, thread, message in outbox:
                    self._handle(rank, thread, message, when)
                if exit_code is not None:
                    self._end(rank, exit_code)
            case messages.Exited(_, code):
                self._end(rank, code)
            case Stuck(True, stack):
                what = f"a wait in native code (it slept for {STUCK_SECONDS} s)"
                self._news.append((rank, turns.Uncontrolled(what, stack)))
                rank.kill()
            case Stuck() as stuck:
                self._news.append((rank, stuck))
                rank.kill()

    def _handle(
        self,
        rank: SimulatedRank,
        thread: turns.Thread | None,
        message: object,
        when: float,
    ) -> None:
        events = self.timeline.events
        first = len(events)
        if isinstance(message, _COLLECTIVES):
            self.collectives.handle(rank, thread, message)
            return
        if isinstance(message, _NETWORK):
            self.network.handle(rank, message, when)
        elif isinstance(message, group_messages.StoreRequest):
            self.stores.handle(rank, message)
        elif isinstance(message, turns.FileStep):
            events.append(Event(when, rank.number, Topic.CODE, message))
            self.on_step(rank.number)
        elif isinstance(message, turns.Made):
            choice = message.choice
            events.append(Event(when, rank.number, Topic.SWITCH, message, choice))
            if choice.site.point == Point.LOOP:
                self.on_loop(rank.number, choice.site)
        elif isinstance(message, turns.Note):
            events.append(Event(when, rank.number, Topic.CODE, message))
        elif isinstance(message, turns.FileChange):
            self.file_changes.append(message)
        elif isinstance(message, turns.Footprint):
            self.footprints.append(message)
        else:
            if isinstance(message, messages.Request):
                self.askers[rank.number, message.id] = thread
            self._news.append((rank, message))
        for event in events[first:]:
            event.thread = thread

    def _end(self, rank: SimulatedRank, code: int) -> None:
        rank.exit_code = code
        for part in (self.network, self.collectives, self.stores):
            part.lose(rank)
        self._news.append((rank, messages.Exited(rank.pid or 0, code)))
