"""Accepts the `tcp` backend's sockets, and pairs them by their greetings."""

import contextlib
import selectors
import socket
import time
from collections.abc import Callable

from rpcbackends._scheduling.threads import start_thread
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports.tcp.paired_sockets import (
    CLEAR,
    GREETING_BYTES,
    MAGIC,
    PULSE,
    TLS,
)

logger = RuntimeLogger(__name__)

_MOST_WAITING = 2048
_GREETING_SECONDS = 60.0  # seconds, for a greeting and for its other half
_LONGEST_WAIT = 3600.0
_WRONG_ROLE = {
    CLEAR: "it does not use TLS, and this worker does",
    TLS: "it uses TLS, and this worker does not",
}


class Listener:
    """One thread that polls all unpaired sockets, so that a stranger costs no thread.

    It calls `on_pair(frames, pulse)` for each pair, and `on_tick` every `tick_seconds`.
    """

    def __init__(
        self,
        listening: socket.socket,
        role: bytes,
        on_pair: Callable[[socket.socket, socket.socket], None],
        tick_seconds: float,
        on_tick: Callable[[], None],
    ) -> None:
        listening.setblocking(False)
        self._listening = listening
        self._role = role
        self._on_pair = on_pair
        self._tick_seconds = min(tick_seconds, _LONGEST_WAIT)
        self._on_tick = on_tick
        self._waiting: dict[socket.socket, tuple[float, bytearray]] = {}  # oldest first
        self._greeted: dict[bytes, socket.socket] = {}  # by role and token
        self._stop, self._stopped = socket.socketpair()
        self._selector = selectors.PollSelector()
        for source in listening, self._stopped:
            self._selector.register(source, selectors.EVENT_READ)
        self._is_closed = False
        self._thread = start_thread("accept", self._run)

    def close(self) -> None:
        self._is_closed = True
        self._stop.send(b"!")
        self._thread.join(timeout=1)
        for each in self._listening, self._stop, self._stopped, *self._waiting:
            each.close()

    def _run(self) -> None:
        next_tick = time.monotonic() + self._tick_seconds
        while not self._is_closed:
            try:
                if (now := time.monotonic()) >= next_tick:
                    next_tick = now + self._tick_seconds
                    self._on_tick()
                self._drop_stale(now)
                for key, _ in self._selector.select(next_tick - now):
                    if key.fileobj is self._listening:
                        self._accept()
                    elif isinstance(key.fileobj, socket.socket) and key.data:
                        self._read_greeting(key.fileobj)
            except Exception as error:
                if not self._is_closed:
                    logger.warning("cannot accept a connection: %s", error)
                    time.sleep(0.1)  # such as for want of descriptors: do not spin

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            accepted = self._listening.accept()[0]
            accepted.setblocking(False)
            self._waiting[accepted] = time.monotonic() + _GREETING_SECONDS, bytearray()
            self._selector.register(accepted, selectors.EVENT_READ, True)

    def _drop_stale(self, now: float) -> None:
        while self._waiting:
            oldest, (deadline, _) = next(iter(self._waiting.items()))
            if deadline > now and len(self._waiting) <= _MOST_WAITING:
                return
            self._refuse(oldest, "it did not say what it is")

    def _read_greeting(self, accepted: socket.socket) -> None:
        greeting = self._waiting[accepted][1]
        try:
            data = accepted.recv(GREETING_BYTES - len(greeting))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        greeting += data
        if not data:  # such as a check that the port is open
            self._forget(accepted).close()
        elif not MAGIC.startswith(greeting[: len(MAGIC)]):
            self._refuse(accepted, "what it sent is not a handshake of the tcp backend")
        elif len(greeting) == GREETING_BYTES:
            self._pair(accepted, bytes(greeting[len(MAGIC) :]))

    def _pair(self, accepted: socket.socket, name: bytes) -> None:
        role, token = name[:1], name[1:]
        if role not in (PULSE, self._role) or name in self._greeted:
            self._refuse(accepted, _WRONG_ROLE.get(role, "its greeting is malformed"))
            return
        self._selector.unregister(accepted)
        self._greeted[name] = accepted
        halves = [self._greeted.get(role + token) for role in (self._role, PULSE)]
        if halves[0] is not None and halves[1] is not None:
            self._on_pair(self._forget(halves[0]), self._forget(halves[1]))

    def _refuse(self, accepted: socket.socket, why: str) -> None:
        logger.warning("refused a connection: %s", why)
        self._forget(accepted).close()

    def _forget(self, accepted: socket.socket) -> socket.socket:
        name = bytes(self._waiting.pop(accepted)[1][len(MAGIC) :])
        if self._greeted.get(name) is accepted:
            del self._greeted[name]
        else:
            self._selector.unregister(accepted)
        return accepted
