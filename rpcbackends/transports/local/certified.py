"""Mutual TLS as the door to a Unix connection. What follows is not encrypted."""

import socket
import ssl

from rpcbackends.errors import AuthenticationError
from rpcbackends.transports.local.shared_memory import SharedMemory
from rpcbackends.transports.local.unix import UnixConnection

_ACCEPTED = b"y"


class CertifiedConnection(UnixConnection):
    """Swaps no memory until each end has checked the other's certificate."""

    def __init__(
        self, connected: socket.socket, memory: SharedMemory, context: ssl.SSLContext
    ) -> None:
        super().__init__(connected, memory)
        self._context = context

    def _swap_arenas(self) -> None:
        server_side = self._context.protocol == ssl.PROTOCOL_TLS_SERVER
        try:
            with self._context.wrap_socket(self._socket.dup(), server_side) as secured:
                # In TLS 1.3 a client's handshake ends before the server has judged it.
                if server_side:
                    secured.sendall(_ACCEPTED)
                elif secured.recv(1) != _ACCEPTED:
                    raise ssl.SSLError("the peer hung up on our certificate")
                secured.unwrap()
        except ssl.SSLError as error:
            self.close()
            raise AuthenticationError(f"mutual TLS failed: {error}") from None
        super()._swap_arenas()
