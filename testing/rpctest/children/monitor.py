"""Listens to the ranks that another harness has started, and judges each world."""

import contextlib
import os
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from rpctest import messages
from rpctest.checks import Check
from rpctest.checks.events import Timed
from rpctest.checks.judge import Judge
from rpctest.children.agent import Flush, Goodbye, Hello
from rpctest.collectives import tables
from rpctest.collectives.ledger import Group
from rpctest.control import THREAD_NAME
from rpctest.driver.deadlocks import PROBE_SECONDS, DeadlockDetector
from rpctest.driver.ranks import Rank
from rpctest.driver.report import Hang, format_hang
from rpctest.messages import ADDRESS_VARIABLE, CHECKS_VARIABLE

# A collective with a timeout up to this may be meant to time out.
_DELIBERATE_SECONDS = 60
_ANSWER_SECONDS = 3


class _World:
    """The ranks of one default process group."""

    def __init__(self, hello: Hello, checks: Collection[Check]) -> None:
        self.key = hello.rendezvous, hello.world_size
        self.judge = Judge(
            hello.world_size, checks, _DELIBERATE_SECONDS, time.monotonic
        )
        self.ranks: dict[int, Rank] = {}
        self.ended_well: set[int] = set()
        self.answers: dict[int, object] = {}
        self.deadlocks = DeadlockDetector(self)
        self.is_dead = False  # it has deadlocked, and been killed

    @property
    def alive(self) -> list[Rank]:
        return [rank for rank in self.ranks.values() if not rank.channel.closed]

    @property
    def is_whole(self) -> bool:
        """Whether all of its ranks are on this host, and checked."""
        return len(self.ranks) == self.key[1]

    def takes(self, hello: Hello) -> bool:
        is_same = self.key == (hello.rendezvous, hello.world_size)
        return is_same and hello.rank not in self.ranks


class Monitor:
    """Runs on a thread of its own, from its creation until `close`.

    Other threads call `take_findings`. `on_finding` is told a finding's first line as
    soon as there is one. `on_deadlock` is called when a world's ranks have been killed
    for waiting on each other. Both run on the monitor's thread.
    """

    def __init__(
        self,
        checks: Collection[Check],
        on_deadlock: Callable[[], None],
        on_finding: Callable[[str], None] = lambda headline: None,
    ) -> None:
        self._checks = checks
        self._muted: Collection[Check] = ()
        self.ranks_seen = 0
        self.ranks_unseen = 0  # of those ranks' worlds
        self._on_deadlock = on_deadlock
        self._on_finding = on_finding
        self._folder = tempfile.mkdtemp(prefix="rpctest-")
        self._address = os.path.join(self._folder, "monitor")
        self._listener = socket.create_server(self._address, family=socket.AF_UNIX)
        self._worlds: list[_World] = []
        self._senders: dict[Connection, tuple[_World, Rank] | None] = {}
        self._findings: list[str] = []
        self._announced: set[str] = set()
        self._lock = threading.Lock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._thread.start()

    @property
    def environment(self) -> dict[str, str]:
        """The variables that put a process, and those it starts, under the checks."""
        path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        return {
            ADDRESS_VARIABLE: self._address,
            CHECKS_VARIABLE: " ".join(self._checks),
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
        }

    def mute(self, checks: Collection[Check]) -> None:
        """Drop the findings of these checks, until the next call."""
        with self._lock:
            self._muted = checks
            for world in self._worlds:
                world.judge.muted = checks

    def take_findings(self) -> list[str]:
        """Return the new findings, in all that the ranks have done until now."""
        with self._lock:
            self._receive_all()
            for world in list(self._worlds):
                self._ask(world, Flush())
            self._receive_all()
            for world in self._worlds:
                if world.is_whole and not world.is_dead:
                    world.judge.review()
                self._findings += world.judge.take_findings()
            findings, self._findings = self._findings, []
            return findings

    def describe_waits(self, ending: str) -> list[str]:
        """Show the worlds whose ranks wait in collectives, as when a user gives up."""
        with self._lock:
            return [
                self._describe_hang(world, ending, is_deadlock=False)
                for world in list(self._worlds)
                if self._waiting_ranks(world)
            ]

    def close(self) -> None:
        self._is_closed = True
        self._thread.join()
        self._listener.close()
        for channel in self._senders:
            channel.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _run(self) -> None:
        while not self._is_closed:
            with self._lock:
                channels: list[Any] = [self._listener, *self._senders]
            # `take_findings` may close one of them meanwhile.
            with contextlib.suppress(OSError, ValueError):
                wait(channels, PROBE_SECONDS)
            with self._lock:
                self._receive(0)
                for world in list(self._worlds):
                    self._watch(world)

    def _receive_all(self) -> None:
        deadline = time.monotonic() + _ANSWER_SECONDS
        while self._receive(0) and time.monotonic() < deadline:
            pass

    def _receive(self, seconds: float) -> bool:
        """Take a message from each rank that has one, and say whether any had."""
        ready = wait([self._listener, *self._senders], seconds)
        if self._listener in ready:
            connection = self._listener.accept()[0]
            connection.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            self._senders[Connection(connection.detach())] = None
        for channel in [channel for channel in self._senders if channel in ready]:
            try:
                message = channel.recv()
            except (EOFError, OSError):
                self._hang_up(channel)
            else:
                self._handle(channel, message)
        return bool(ready)

    def _handle(self, channel: Connection, message: object) -> None:
        if isinstance(message, Hello):
            world = next((w for w in self._worlds if w.takes(message)), None)
            if world is None:
                self._worlds.append(world := _World(message, self._checks))
                world.judge.muted = self._muted
            rank = world.ranks[message.rank] = Rank(message.rank, channel, message.pid)
            self._senders[channel] = world, rank
            self.ranks_seen += 1
            return
        sender = self._senders[channel]
        assert sender is not None
        world, rank = sender
        match message:
            case messages.Activity():
                world.deadlocks.note_answer(rank, message)
            case Timed():
                world.deadlocks.note_progress()
                world.judge.add(rank.number, message)
            case Goodbye():
                world.ended_well.add(rank.number)
            case _:
                world.answers[rank.number] = message

    def _hang_up(self, channel: Connection) -> None:
        channel.close()
        if (sender := self._senders.pop(channel)) is None:
            return
        world, rank = sender
        world.judge.ledger.settle(rank.number)
        world.deadlocks.note_progress()
        if not world.alive:
            self._worlds.remove(world)
            self.ranks_unseen += world.key[1] - len(world.ranks)
            if world.is_whole and not world.is_dead:
                self._conclude(world)
            self._announce(world)
            self._findings += world.judge.take_findings()

    def _conclude(self, world: _World) -> None:
        judge, failed = world.judge, world.ranks.keys() - world.ended_well
        fatal = [
            group
            for group in judge.ledger.open_groups()
            if _has_ended_its_callers(group, world.ended_well, judge.ledger.saw_errors)
        ]
        if fatal and not judge.has_findings and Check.COLLECTIVES not in self._muted:
            self._findings.append(tables.describe_left_unmatched(fatal))
        for rank in failed:
            judge.lose(rank)
        judge.conclude()

    def _announce(self, world: _World) -> None:
        for finding in world.judge.findings if world.judge.has_findings else ():
            if (headline := finding.partition("\n")[0]) not in self._announced:
                self._announced.add(headline)
                self._on_finding(headline)

    def _waiting_ranks(self, world: _World) -> set[int]:
        for rank in world.alive:
            world.judge.ledger.settle(rank.number)
        return world.judge.ledger.waiting_ranks() if world.is_whole else set()

    def _watch(self, world: _World) -> None:
        self._announce(world)
        if world.is_dead or not world.deadlocks.is_due:
            return
        # After a mismatch, calls that look paired may still wait for ever.
        is_mismatched = world.judge.ledger.mismatch is not None
        unmatched = self._waiting_ranks(world)
        if (unmatched or is_mismatched) and world.deadlocks.is_certain(
            unmatched, is_mismatched and world.is_whole
        ):
            world.is_dead = True
            hang = self._describe_hang(world, "every rank waits for another", True)
            self._findings += [*world.judge.take_findings(), hang]
            self._on_deadlock()
            for rank in world.alive:
                if rank.pid != os.getpid():
                    rank.signal(signal.SIGKILL)

    def _describe_hang(self, world: _World, ending: str, is_deadlock: bool) -> str:
        ledger = world.judge.ledger
        unmatched = tables.describe_unmatched(ledger.open_groups())
        waiting, alive = ledger.waiting_ranks(), [rank.number for rank in world.alive]
        states = {
            number: (
                ["has a collective that is unmatched"] * (number in waiting)
                if number in alive
                else ["has left"]
            )
            for number in sorted(world.ranks)
        }
        snapshots = {
            number: answer
            for number, answer in self._ask(world, messages.TakeSnapshot()).items()
            if isinstance(answer, messages.Snapshot)
        }
        hang = Hang("run", ending, states, snapshots, is_deadlock)
        return format_hang(hang, unmatched)

    def _ask(self, world: _World, question: object) -> dict[int, object]:
        """Return the answers that come in time: a rank may be holding its GIL."""
        world.answers.clear()
        for rank in world.alive:
            rank.send(question)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while any(rank.number not in world.answers for rank in world.alive):
            if (remaining := deadline - time.monotonic()) <= 0:
                break
            self._receive(remaining)
        return world.answers


def _has_ended_its_callers(
    group: Group, ended_well: set[int], saw_errors: set[int]
) -> bool:
    """Say whether ranks failed by waiting in vain, and not for another's crash."""
    callers = {entry.rank for entry in group.entries()}
    absent = set(group.ranks) - callers
    is_deserted = bool(absent and absent <= ended_well and callers & saw_errors)
    has_timed_out = any(
        entry.time + entry.call.timeout <= time.monotonic() for entry in group.entries()
    )
    return callers.isdisjoint(ended_well) and (is_deserted or has_timed_out)
