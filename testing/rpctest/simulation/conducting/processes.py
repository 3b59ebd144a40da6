"""Gives a real process its turn, and notices one that does not give it back."""

import contextlib
import re
import select
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import psutil

from rpctest import messages
from rpctest.driver.ranks import Rank, Ranks
from rpctest.server import DUMP_SIGNAL
from rpctest.simulation import turns
from rpctest.stacks import without_launchers

# A rank that has its turn and sleeps for this long is waiting in native code.
STUCK_SECONDS = 5
_IDLE_CPU_SECONDS = 0.1
_DUMP_SECONDS = 5
_LOOK_SECONDS = 1
_AT_REST = re.compile(r"scheduler\.py\", line \d+ in (_pass_baton|enter)")


class Stuck(NamedTuple):
    is_asleep: bool  # or else it has computed for longer than the test may take
    stack: str


class Processes:
    def __init__(
        self, ranks: Ranks, converse: Callable[[messages.Prompt], str]
    ) -> None:
        self.ranks = ranks
        self.was_debugged = False
        self._converse = converse

    def play(
        self, rank: Rank, turn: turns.Turn, limit: float
    ) -> turns.Rest | messages.Exited | Stuck:
        with contextlib.suppress(OSError):  # the server will report its death
            turns.send(rank.channel, turn)
        started = time.monotonic()
        sleep = _Sleep(rank)
        while rank.exit_code is None:
            for source, event in self._events(rank):
                if source is rank and isinstance(event, turns.Rest):
                    return event
                if isinstance(event, messages.Prompt):
                    self.was_debugged = True
                    rank.send(self._converse(event))
                    sleep = _Sleep(rank)
            if (elapsed := time.monotonic() - started) < 1 or not rank.is_alive:
                continue
            if sleep.is_long():
                return Stuck(True, self._running_stack(rank))
            if elapsed > limit and not (self.was_debugged or sleep.has_begun):
                return Stuck(False, self._running_stack(rank))
        return messages.Exited(rank.pid or 0, rank.exit_code)

    def _events(self, rank: Rank) -> Iterable[tuple[Rank, object]]:
        """As `Ranks.events`, but quicker while the rank answers, as it mostly does."""
        if not rank.channel.closed:
            answers = select.poll()
            answers.register(rank.channel, select.POLLIN)
            if not answers.poll(_LOOK_SECONDS * 1000):
                return self.ranks.events(timeout=0)
            with contextlib.suppress(EOFError, OSError):
                return [(rank, turns.receive(rank.channel))]
        return self.ranks.events(_LOOK_SECONDS)

    def await_pids(self) -> None:
        while any(rank.pid is None for rank in self.ranks.all):
            self._hear_the_server()

    def kill(self, rank: Rank) -> None:
        """Return once it is gone, so that nothing of it runs beside the others."""
        rank.kill()
        while rank.is_alive:
            self._hear_the_server()

    def _hear_the_server(self) -> None:
        for _ in self.ranks.events(timeout=1):
            pass

    def _running_stack(self, rank: Rank) -> str:
        rank.signal(DUMP_SIGNAL)
        deadline, dump = time.monotonic() + _DUMP_SECONDS, ""
        while time.monotonic() < deadline:
            time.sleep(0.2)
            earlier, dump = dump, self.ranks.read(rank.number, "stacks")
            if dump and dump == earlier:
                break
        running = [stack for stack in dump.split("\n\n") if not _AT_REST.search(stack)]
        return without_launchers("\n\n".join(running))


class _Sleep:
    """Tells a process that waits from one that computes, or is short of a core."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._since: tuple[float, float] | None = None
        self.has_begun = False

    def is_long(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):  # the server will report it
            process = psutil.Process(self._rank.pid)
            now, used = time.monotonic(), sum(process.cpu_times()[:2])
            self.has_begun = bool(
                self._since
                and used - self._since[1] < _IDLE_CPU_SECONDS
                and not any(map(_wants_a_core, process.threads()))
            )
            if self._since and self.has_begun:
                return now - self._since[0] > STUCK_SECONDS
            self._since = now, used
        return False


def _wants_a_core(thread: tuple[int, float, float]) -> bool:
    busy = psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP
    return psutil.LINUX and psutil.Process(thread[0]).status() in busy
