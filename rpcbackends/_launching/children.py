"""The driver's side: asks a forker for a worker's process, and follows that process."""

import contextlib
import multiprocessing.spawn
import os
import selectors
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping

from rpcbackends._process import on_fork

_READ_BYTES = 64 << 10
_FORKER = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from rpcbackends._launching import forker; "
    "sys.exit(forker.main(int(sys.argv[1]), sys.argv[2]))"
)
_NO_WORD = "the process that was to start or watch it has gone"

# Their closing tells of the driver's death, so no fork of the driver may keep them.
_lifelines: weakref.WeakSet[socket.socket] = weakref.WeakSet()

Sink = Callable[[bytes], None]


def _close_lifelines() -> None:
    for end in list(_lifelines):
        end.close()


on_fork(in_child=_close_lifelines)


def _new_lifeline() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # whatever the program's default timeout
        _lifelines.add(end)
    return ends


class Child:
    """A worker's process. One thread follows it, and any may kill it."""

    def __init__(self, lifeline: socket.socket, pipes: list[int]) -> None:
        self._lifeline = lifeline
        self._pipes = pipes
        self._closing = threading.Lock()

    def kill(self) -> None:
        with self._closing, contextlib.suppress(OSError):  # it has ended
            self._lifeline.shutdown(socket.SHUT_WR)

    def follow(self, out: Sink, err: Sink) -> str:
        """Pass its output on until it has ended, and return how it did."""
        sinks = dict(zip(self._pipes, (out, err), strict=True))
        with selectors.PollSelector() as selector:
            for descriptor in *sinks, self._lifeline.fileno():
                selector.register(descriptor, selectors.EVENT_READ)
            has_ended, reads_left = False, 32  # its children may go on writing
            while reads_left and (ready := selector.select(0 if has_ended else None)):
                reads_left -= has_ended
                for key, _ in ready:
                    if key.fd in sinks and (data := os.read(key.fd, _READ_BYTES)):
                        sinks[key.fd](data)
                    else:
                        has_ended |= key.fd not in sinks
                        selector.unregister(key.fd)
        return self._lifeline.recv(_READ_BYTES).decode().strip() or _NO_WORD

    def close(self) -> None:
        """Kill it, and wait until all that it started has gone too."""
        self.kill()
        with contextlib.suppress(OSError):
            while self._lifeline.recv(_READ_BYTES):
                pass
        with self._closing:
            self._lifeline.close()
        for pipe in self._pipes:
            os.close(pipe)


class Launcher:
    """Starts processes that call `main(orders)` of a module. Any thread may use it.

    Libraries read their variables when they are imported, so a forker serves only
    workers that are to have the very environment that it has.
    """

    def __init__(self, module: str) -> None:
        self._module = module
        self._lock = threading.Lock()
        self._forkers: list[subprocess.Popen[bytes]] = []
        self._requests: socket.socket | None = None  # to the latest forker
        self._environment: Mapping[str, str] = {}

    def start(self, environment: Mapping[str, str], orders: bytes) -> Child:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            file = theirs.enter_context(tempfile.TemporaryFile())
            file.write(orders)
            file.seek(0)
            lifeline, far_end = _new_lifeline()
            ours.enter_context(lifeline)
            sent, pipes = [theirs.enter_context(far_end).fileno()], []
            for _ in range(2):
                reading, writing = os.pipe()
                ours.callback(os.close, reading)
                theirs.callback(os.close, writing)
                pipes.append(reading)
                sent.append(writing)
            with self._lock:
                socket.send_fds(self._ask(environment), [b"!"], [*sent, file.fileno()])
            ours.pop_all()
        return Child(lifeline, pipes)

    def close(self, patience: float = 0.0) -> None:
        """A forker ends after its keepers. One that is still importing is killed."""
        for forker in list(self._forkers):
            if self._requests is not None:
                with contextlib.suppress(OSError):
                    self._requests.shutdown(socket.SHUT_WR)
            try:
                forker.wait(patience)
            except subprocess.TimeoutExpired:
                forker.kill()
                forker.wait()
        with self._lock:
            self._hang_up()

    def _hang_up(self) -> None:
        if self._requests is not None:
            self._requests.close()
            self._requests = None

    def _ask(self, environment: Mapping[str, str]) -> socket.socket:
        """Return the way to a forker with this environment."""
        is_running = bool(self._forkers) and self._forkers[-1].poll() is None
        if self._requests and is_running and environment == self._environment:
            return self._requests
        self._hang_up()
        self._forkers = [forker for forker in self._forkers if forker.poll() is None]
        requests, far_end = _new_lifeline()
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        command = multiprocessing.spawn.get_executable(), *flags, "-c", _FORKER
        with far_end:
            forker = subprocess.Popen(
                [*command, str(far_end.fileno()), self._module, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # out of the reach of a terminal's Ctrl-C
            )
        self._forkers.append(forker)
        self._requests, self._environment = requests, environment
        return requests
