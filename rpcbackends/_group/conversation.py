"""Carries a handshake over a connection that has no link yet."""

import contextlib
from typing import Any

import msgpack

from rpcbackends._protocol import handshake
from rpcbackends.transports import Connection, Frame, Kind


class Conversation:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.unread: list[Frame] = []
        self._has_spoken = False

    def say(self, **fields: Any) -> bytes:
        header = msgpack.packb(fields)
        self._has_spoken = True
        self.connection.send([Frame(header, (), Kind.HELLO)])
        return header

    def hear(self, *, proven: bool = False) -> tuple[dict[str, Any], bytes]:
        while not self.unread:
            self.unread = list(self.connection.receive())
        header = self.unread.pop(0).header
        return handshake.parse(header, proven=proven), header

    def wait_for_hang_up(self) -> None:
        """Closing first could lose our last words, so let the other side do it."""
        with contextlib.suppress(OSError):
            if self._has_spoken:
                self.connection.receive()
