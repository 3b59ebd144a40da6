"""The bytes of a connected socket, in the clear or through TLS."""

import contextlib
import socket
import ssl
import threading
from typing import Any

from rpcbackends._tls import TlsContexts, peer_names

Pieces = list[Any]  # of bytes or views, none of them empty

_READ_BYTES = 64 << 10
_ENCRYPTED_READ_BYTES = 256 << 10
_MOST_VECTORS = 1024  # the kernel's limit for one call
_WAIT_FOR_ALL = int(socket.MSG_WAITALL)
_CLOSED = "the socket closed at the other end"


def without_first(pieces: Pieces, count: int) -> Pieces:
    """Return what is left after the first `count` bytes."""
    for index, piece in enumerate(pieces):
        if count < len(piece):
            return [memoryview(piece)[count:], *pieces[index + 1 :]]
        count -= len(piece)
    return []


class Stream:
    """A socket in the clear, for one writing and one reading thread."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected

    def shake_hands(self) -> None:
        return

    def encrypt(self, pieces: Pieces) -> Pieces:
        """Return the pieces as they must be written, in the order of these calls."""
        return pieces

    def write(self, encrypted: Pieces, flags: int = 0) -> Pieces:
        """Make one attempt to send, and return the pieces that are left."""
        try:
            count = self.socket.sendmsg(encrypted[:_MOST_VECTORS], (), flags)
        except BlockingIOError:
            return encrypted
        return without_first(encrypted, count)

    def read(self) -> bytes:
        if not (data := self.socket.recv(_READ_BYTES)):
            raise ConnectionError(_CLOSED)
        return data

    def fill(self, views: Pieces) -> None:
        while views:
            count = self.socket.recvmsg_into(views[:_MOST_VECTORS], 0, _WAIT_FOR_ALL)[0]
            if not count:
                raise ConnectionError(_CLOSED)
            views = without_first(views, count)

    def has_unread(self) -> bool:
        return False


class TlsStream(Stream):
    """TLS in memory, since an `SSLSocket` cannot be read and written at once."""

    def __init__(
        self, connected: socket.socket, tls: TlsContexts, dialled: str | None
    ) -> None:
        """`dialled` is the host that we dialled, or None on the listening side."""
        super().__init__(connected)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._contexts = tls
        context = tls.client if dialled else tls.server
        name = dialled and (tls.server_name or dialled)
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not dialled, name)
        self._lock = threading.Lock()

    def shake_hands(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                self.socket.sendall(self._outgoing.read())
                self._receive_encrypted()
            except ssl.SSLError:
                with contextlib.suppress(OSError):  # the alert says what was wrong
                    self.socket.sendall(self._outgoing.read())
                raise
            else:
                if self._tls.server_side:
                    self._contexts.check_dialler(peer_names(self._tls))
                self.socket.sendall(self._outgoing.read())
                return

    def encrypt(self, pieces: Pieces) -> Pieces:
        encrypted = []
        for piece in pieces:
            with self._lock:
                self._tls.write(piece)
                encrypted.append(self._outgoing.read())
        return encrypted

    def read(self) -> bytes:
        data = None
        while data is None:
            data = self._decrypt(_READ_BYTES)
        return data

    def fill(self, views: Pieces) -> None:
        for view in views:
            while view:
                view = view[self._decrypt(len(view), view) or 0 :]

    def has_unread(self) -> bool:
        with self._lock:
            return bool(self._incoming.pending or self._tls.pending())

    def _decrypt(self, *where: Any) -> Any:
        """Decrypt a record. If none is whole, wait for more and return None."""
        try:
            with self._lock:
                decrypted = self._tls.read(*where)
        except ssl.SSLWantReadError:
            self._receive_encrypted()
            return None
        if not decrypted:
            raise ConnectionError(_CLOSED)
        return decrypted

    def _receive_encrypted(self) -> None:
        if not (data := self.socket.recv(_ENCRYPTED_READ_BYTES)):
            raise ConnectionError(_CLOSED)
        with self._lock:
            self._incoming.write(data)
