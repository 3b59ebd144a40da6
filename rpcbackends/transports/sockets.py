"""Listening sockets and addresses, for the transports and the rendezvous."""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from rpcbackends._scheduling.threads import start_thread
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports.base import Endpoint

logger = RuntimeLogger(__name__)

BACKLOG = 1024
SILENCE_TIMEOUT = 20.0  # between hosts, unless the worker sets another
_NON_BLOCKING = getattr(socket, "SOCK_NONBLOCK", 0)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise ValueError(f"the address {address!r} must have the form HOST:PORT")
    return host.strip("[]"), int(port)


def no_free_port(endpoint: Endpoint) -> OSError:
    ports = endpoint.ports
    return OSError(
        errno.EADDRINUSE,
        f"cannot listen on {endpoint.bind_host}: ports {ports[0]} to {ports[-1]} "
        "are taken, or that is not an address of this machine",
    )


def create_listener(host: str, port: int) -> socket.socket:
    """Listen on an IP address. "::" takes IPv4 too."""
    return socket.create_server(
        (host, port),
        family=socket.AF_INET6 if ":" in host else socket.AF_INET,
        backlog=BACKLOG,
        dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
    )


def listen_tcp(endpoint: Endpoint) -> socket.socket:
    for port in endpoint.ports:
        try:
            return create_listener(endpoint.bind_host, port)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                raise
    raise no_free_port(endpoint)


def hang_up(connected: socket.socket) -> None:
    """Wake every thread that is blocked on the socket, which `close` does not."""
    with contextlib.suppress(OSError):  # it is already disconnected
        connected.shutdown(socket.SHUT_RDWR)


def open_sockets() -> Iterator[socket.SocketType]:
    """Yield a view of each of this process's sockets. Do not keep it."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        try:
            # The flag only stops a default timeout from changing the socket's mode.
            found = socket.SocketType(
                -1, _NON_BLOCKING | socket.SOCK_STREAM, 0, descriptor
            )
        except OSError:
            continue  # not a socket
        try:
            yield found
        finally:
            found.detach()


def disown_sockets(local: Collection[Any], remote: Collection[Any]) -> None:
    """In a forked child, let go of the sockets bound or connected to these addresses.

    An address is a Unix socket's name or a TCP socket's `(host, port)`: gRPC and gloo
    do not say which descriptors are theirs. Each is replaced, not closed, so that no
    stale owner can touch a file that reuses its number.
    """
    with open(os.devnull) as nothing:
        for found in open_sockets():
            with contextlib.suppress(OSError):  # it has no peer
                if _is_at(found.getsockname(), local) or _is_at(
                    found.getpeername(), remote
                ):
                    os.dup2(nothing.fileno(), found.fileno(), inheritable=False)


def _is_at(address: Any, addresses: Collection[Any]) -> bool:
    if not isinstance(address, tuple):
        return address in addresses
    host, port = str(address[0]).removeprefix("::ffff:"), address[1]
    return any((name, port) in addresses for name in (host, "0.0.0.0", "::"))


class Acceptor:
    """A thread that passes each socket that a listener accepts to `on_socket`."""

    def __init__(
        self, listener: socket.socket, on_socket: Callable[[socket.socket], None]
    ) -> None:
        listener.setblocking(True)  # whatever the program's default timeout is
        self._listener = listener
        self._on_socket = on_socket
        self._closed = False
        self._thread = start_thread("accept", self._run)

    def close(self) -> None:
        self._closed = True
        hang_up(self._listener)
        self._thread.join(timeout=1)
        self._listener.close()

    def _run(self) -> None:
        while not self._closed:
            try:
                self._accept_one()
            except Exception as error:
                if not self._closed:
                    logger.warning("cannot accept a connection: %s", error)
                    time.sleep(0.1)  # such as for want of descriptors: do not spin

    def _accept_one(self) -> None:
        connected = self._listener.accept()[0]
        try:
            self._on_socket(connected)
        except Exception:
            connected.close()
            raise
