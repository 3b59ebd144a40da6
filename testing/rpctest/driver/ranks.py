"""The processes of one run, as the driver sees them."""

import contextlib
import os
import pickle
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

from rpctest import messages
from rpctest.driver.launcher import Launcher, channel_pair
from rpctest.server import kill_group

LOOPBACK = "127.0.0.1"
_REAP_SECONDS = 30


@dataclass
class Rank:
    """One process of a run, and the driver's end of its channel."""

    number: int
    channel: Connection
    pid: int | None = None
    exit_code: int | None = None
    killed: bool = False  # on purpose: by the test, or by the driver
    frozen: bool = False
    left_body: bool = False
    restarts: int = 0

    @property
    def is_alive(self) -> bool:
        return self.exit_code is None

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the server will report its death
            self.channel.send(message)

    def signal(self, number: int) -> None:
        if self.is_alive and self.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.killed |= self.is_alive
        self.signal(signal.SIGKILL)
        if self.is_alive and self.pid is not None:
            kill_group(self.pid)


class Ranks:
    """Starts the ranks of a job, and turns what they do into one stream of events."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.files = messages.RunFiles(Path(tempfile.mkdtemp(dir=launcher.directory)))
        self.all: list[Rank] = []
        self._capture = True
        self._reservation: socket.socket | None = None
        # False while an exception from a signal handler could tear a message in two.
        self.is_between_messages = False

    @property
    def alive(self) -> list[Rank]:
        return [rank for rank in self.all if rank.is_alive]

    def clock(self) -> float:
        """Return the time, as the ranks see it."""
        return time.monotonic()

    def reserve_port(self) -> int:
        """Return a port that only a listener that asks for it by number can get."""
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((LOOPBACK, 0))
        return self._reservation.getsockname()[1]

    def start(self, job: messages.Job, capture: bool) -> None:
        self.files.job.write_bytes(pickle.dumps(job))
        self._job = job
        self._capture = capture
        for number in range(job.world_size):
            self.all.append(self._start_one(number, restarts=0))

    def restart(self, number: int) -> None:
        old = self.all[number]
        old.channel.close()
        self.all[number] = self._start_one(number, old.restarts + 1)

    def _start_one(self, number: int, restarts: int) -> Rank:
        ours, theirs = channel_pair()
        with theirs, contextlib.ExitStack() as opened:
            streams = [1, 2]
            if self._capture:
                streams = [
                    opened.enter_context(path.open("ab")).fileno()
                    for kind in ("stdout", "stderr")
                    for path in [self.files.of_rank(number, kind)]
                ]
            request = messages.StartRank(str(self.files.directory), number, restarts)
            self._launcher.start_rank(self._job, request, [theirs.fileno(), *streams])
        return Rank(number, ours, restarts=restarts)

    def events(self, timeout: float | None) -> Iterator[tuple[Rank, object]]:
        """Wait for something to happen, and yield it with the rank that it concerns."""
        servers = self._launcher.channels
        # A server names every process before any rank can ask to kill one.
        starting = any(rank.pid is None for rank in self.all)
        listening = [r for r in self.alive if not (starting or r.channel.closed)]
        self.is_between_messages = True
        ready = wait([*servers, *(rank.channel for rank in listening)], timeout)
        self.is_between_messages = False
        for rank in listening:
            if rank.channel in ready:
                yield from self._receive(rank)
        for server in servers:
            if server in ready:
                yield from self._receive_from_server(server)

    def _receive(self, rank: Rank) -> Iterator[tuple[Rank, object]]:
        try:
            message = rank.channel.recv()
        except (EOFError, OSError):
            rank.channel.close()
        else:
            yield rank, message

    def _receive_from_server(self, server: Connection) -> Iterator[tuple[Rank, object]]:
        try:
            message = server.recv()
        except (EOFError, OSError):
            for rank in self.alive:
                rank.kill()
            raise self._launcher.failure(server) from None
        if isinstance(message, messages.Started):
            self.all[message.rank].pid = message.pid
            return
        (rank,) = (rank for rank in self.alive if rank.pid == message.pid)
        if isinstance(message, messages.Exited):
            while not rank.channel.closed and rank.channel.poll():
                yield from self._receive(rank)
            rank.exit_code = message.code
        else:
            rank.frozen = True
        yield rank, message

    def read(self, rank: int, kind: str) -> str:
        path = self.files.of_rank(rank, kind)
        return path.read_text("utf-8", errors="replace") if path.exists() else ""

    def close(self) -> None:
        """Leave no process and no file."""
        deadline = time.monotonic() + _REAP_SECONDS
        while self.alive and self._launcher.is_alive:
            for rank in self.alive:
                rank.kill()
            for _ in self.events(timeout=1):
                pass
            if time.monotonic() > deadline:
                self._launcher.close()
        for rank in self.all:
            rank.channel.close()
        if self._reservation:
            self._reservation.close()
        shutil.rmtree(self.files.directory, ignore_errors=True)
