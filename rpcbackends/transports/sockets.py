"""Listening sockets and addresses, for the transports and the rendezvous."""

import contextlib
import errno
import logging
import socket
import threading
import time
from collections.abc import Callable

from rpcbackends.transports.base import Endpoint

logger = logging.getLogger(__name__)

_BACKLOG = 1024


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def no_free_port(endpoint: Endpoint) -> OSError:
    ports = endpoint.ports
    return OSError(
        errno.EADDRINUSE,
        f"cannot listen on {endpoint.bind_host}: ports {ports[0]} to {ports[-1]} "
        "are taken, or that is not an address of this machine",
    )


def listen_tcp(endpoint: Endpoint) -> socket.socket:
    family = socket.AF_INET6 if ":" in endpoint.bind_host else socket.AF_INET
    for port in endpoint.ports:
        try:
            address = (endpoint.bind_host, port)
            return socket.create_server(address, family=family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                raise
    raise no_free_port(endpoint)


def hang_up(connected: socket.socket) -> None:
    """Wake every thread that is blocked on the socket, which `close` does not."""
    with contextlib.suppress(OSError):  # it is already disconnected
        connected.shutdown(socket.SHUT_RDWR)


class Acceptor:
    """A thread that passes each socket that a listener accepts to `on_socket`."""

    def __init__(
        self, listener: socket.socket, on_socket: Callable[[socket.socket], None]
    ) -> None:
        self._listener = listener
        self._on_socket = on_socket
        self._closed = False
        self._thread = threading.Thread(
            target=self._run, name="rpcbackends-accept", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        hang_up(self._listener)
        self._thread.join(timeout=1)
        self._listener.close()

    def _run(self) -> None:
        while not self._closed:
            try:
                self._on_socket(self._listener.accept()[0])
            except OSError as error:
                if not self._closed:
                    logger.warning("cannot accept a connection: %s", error)
                    time.sleep(0.1)  # such as for want of descriptors: do not spin
