"""The two sockets of a connection: one for frames, and one for a pulse (`silence.py`).

Each begins with a greeting from the dialler: the magic, its role, and a random token
that is the same on both.
"""

import secrets
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from rpcbackends._scheduling.signals import finalizer
from rpcbackends.transports.sockets import hang_up

MAGIC = b"rpcbackends-tcp"
CLEAR, TLS, PULSE = b"c", b"s", b"p"
_TOKEN_BYTES = 16
GREETING_BYTES = len(MAGIC) + 1 + _TOKEN_BYTES
# Small segments keep a pulse's small window moving. The dialler sets them for both.
_PULSE_SEGMENT_BYTES = 536


class PairedSockets:
    """A connection's sockets. Any thread may `close` them, even during `dial`."""

    frames: socket.socket
    pulse: socket.socket

    def __init__(self, on_close: Callable[["PairedSockets"], None]) -> None:
        self.is_closed = False
        self.has_heard = False  # a frame, since the last check for silence
        self.why_broken: str | None = None
        self._on_close = on_close
        self._lock = threading.Lock()
        self._sockets: list[socket.socket] = []

    def take(self, frames: socket.socket, pulse: socket.socket) -> None:
        self.frames, self.pulse = self._sockets = [frames, pulse]
        for connected in self._sockets:
            connected.setblocking(True)
        frames.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def dial(self, addresses: list[Any], role: bytes, timeout: float) -> None:
        """Try each result of `getaddrinfo`. A refusal counts only if all refuse."""
        errors = []
        for family, *_, target in addresses:
            try:
                frames = self._connect(family, target, timeout / len(addresses))
                pulse = self._connect(family, target, timeout, _PULSE_SEGMENT_BYTES)
            except OSError as error:
                errors.append(error)
                continue
            token = secrets.token_bytes(_TOKEN_BYTES)
            frames.sendall(MAGIC + role + token)
            pulse.sendall(MAGIC + PULSE + token)
            with self._lock:
                for failed in set(self._sockets) - {frames, pulse}:
                    failed.close()
                self.take(frames, pulse)
            return
        raise max(errors, key=lambda error: isinstance(error, TimeoutError))

    def _connect(
        self, family: int, target: Any, timeout: float, segment: int = 0
    ) -> socket.socket:
        with self._lock:
            if self.is_closed:
                raise ConnectionError("the connection is closed")
            self._sockets.append(dialling := socket.socket(family))
        if segment and sys.platform == "linux":  # macOS refuses it before `connect`
            dialling.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, segment)
        dialling.settimeout(timeout)
        dialling.connect(target)
        # A free port can be given to the very socket that dials it.
        if dialling.getsockname() == dialling.getpeername():
            raise ConnectionRefusedError(f"nobody listens at {target[0]}:{target[1]}")
        return dialling

    def close(self, why: str | None = None) -> None:
        # The descriptors close with this object, when no thread is about to use them.
        with self._lock:
            if not self.is_closed:
                self.is_closed, self.why_broken = True, why
            for connected in self._sockets:
                hang_up(connected)
        self._on_close(self)

    @finalizer
    def __del__(self) -> None:
        for connected in self._sockets:
            connected.close()
