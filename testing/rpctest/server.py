"""The parent of all ranks: it starts them, reaps them, and lets none outlive pytest.

To fork, `serve` runs inside a pytest process that has collected the tests (see
`rpctest.rank.plugin`). For ranks that import the tests themselves, it runs in
`rpctest.rank.unimported`.
"""

import contextlib
import os
import pickle
import shutil
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NoReturn

from rpctest import messages
from rpctest.descriptors import receive_descriptors
from rpctest.stacks import without_launchers

BecomeRank = Callable[[messages.StartRank, int], None]
BeforeFork = Callable[[messages.StartRank], None]

# These end the test's body, and get stacks without the GIL.
ABORT_SIGNAL = signal.SIGUSR2
DUMP_SIGNAL = signal.SIGUSR1
_DUMP_SECONDS = 2.5


def load_plan() -> messages.ServerPlan:
    return pickle.loads(Path(os.environ[messages.PLAN_VARIABLE]).read_bytes())


def serve(
    become_rank: BecomeRank,
    earlier_threads: Collection[threading.Thread] = (),
    before_fork: BeforeFork = lambda request: None,
    variables_read: Sequence[str] = (),
) -> NoReturn:
    """Start ranks on request, until the driver closes the channel or dies."""
    server = _Server(become_rank, before_fork)
    try:
        server.run([threading.current_thread(), *earlier_threads], variables_read)
    except (EOFError, ConnectionError):
        server.show_stacks()
        server.end_ranks()
        # The driver cannot, if it was killed.
        folder = Path(os.environ[messages.PLAN_VARIABLE]).parent
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        server.end_ranks()
    os._exit(0)


def kill_group(pid: int) -> None:
    """Kill a rank and whatever it started."""
    # macOS refuses to signal a group of zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


class _Server:
    def __init__(self, become_rank: BecomeRank, before_fork: BeforeFork) -> None:
        self._become_rank = become_rank
        self._before_fork = before_fork
        self._channel = Connection(int(os.environ[messages.CHANNEL_VARIABLE]))
        self._wakeup, self._signals = socket.socketpair()
        self._terminal = load_plan().terminal
        self._ranks: dict[int, messages.StartRank] = {}

    def run(
        self, harmless: Collection[threading.Thread], variables_read: Sequence[str]
    ) -> None:
        self._signals.setblocking(False)
        signal.set_wakeup_fd(self._signals.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        started = [t.name for t in threading.enumerate() if t not in harmless]
        self._channel.send(messages.Ready(started, list(variables_read)))
        while True:
            ready = wait([self._channel, self._wakeup])
            if self._wakeup in ready:
                self._wakeup.recv(4096)
                self._reap()
            if self._channel in ready:
                request = self._channel.recv()
                if isinstance(request, messages.Dismiss):
                    return
                self._start(request)

    def show_stacks(self) -> None:
        """Say where the ranks are. A timeout or a signal has killed pytest."""
        dumps = {}
        with contextlib.suppress(OSError):  # another server may remove the folder
            for directory, rank, _ in self._ranks.values():
                path = messages.RunFiles(Path(directory)).of_rank(rank, "stacks")
                dumps[rank] = os.open(path, os.O_RDONLY)
        for pid in self._ranks:
            os.kill(pid, DUMP_SIGNAL)
            os.kill(pid, signal.SIGCONT)
        deadline, sizes = time.monotonic() + _DUMP_SECONDS, None
        while time.monotonic() < deadline:
            time.sleep(0.1)
            before, sizes = sizes, [os.fstat(dump).st_size for dump in dumps.values()]
            if all(sizes) and sizes == before:
                break
        for rank, dump in dumps.items():
            heading = f"\nStacks of rank {rank}, when pytest was ended:\n"
            with contextlib.suppress(OSError):  # nobody may be reading any more
                with open(dump, errors="replace") as file:
                    stacks = without_launchers(file.read())
                os.write(self._terminal, f"{heading}{stacks}\n".encode())

    def end_ranks(self) -> None:
        for pid in self._ranks:
            os.kill(pid, signal.SIGKILL)
            kill_group(pid)
        for pid in self._ranks:
            os.waitpid(pid, 0)
        self._ranks.clear()

    def _start(self, request: messages.StartRank) -> None:
        descriptors = receive_descriptors(self._channel, 3)
        self._before_fork(request)
        pid = os.fork()
        if pid == 0:
            self._run_child(request, *descriptors)
        self._ranks[pid] = request
        for descriptor in descriptors:
            os.close(descriptor)
        self._channel.send(messages.Started(request.rank, pid))

    def _run_child(
        self, request: messages.StartRank, channel: int, stdout: int, stderr: int
    ) -> NoReturn:
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for own in (self._channel, self._wakeup, self._signals):
                own.close()
            os.close(self._terminal)
            for source, target in ((stdout, 1), (stderr, 2)):
                os.dup2(source, target)
                os.close(source)
            self._become_rank(request, channel)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        for rank_pid in list(self._ranks):
            pid, status = os.waitpid(rank_pid, os.WNOHANG | os.WUNTRACED)
            if pid == 0:
                continue
            if os.WIFSTOPPED(status):
                self._channel.send(messages.Stopped(pid))
                continue
            del self._ranks[pid]
            kill_group(pid)
            self._channel.send(messages.Exited(pid, os.waitstatus_to_exitcode(status)))
