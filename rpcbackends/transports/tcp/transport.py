"""Listens and dials, and watches each connection for silence."""

import functools
import socket
from collections.abc import Callable

from rpcbackends._tls import TlsContexts
from rpcbackends.transports.base import Connection, Endpoint, Feature, Transport
from rpcbackends.transports.sockets import (
    SILENCE_TIMEOUT,
    disown_sockets,
    join_address,
    listen_tcp,
    split_address,
)
from rpcbackends.transports.tcp.byte_streams import Stream, TlsStream
from rpcbackends.transports.tcp.connection import TcpConnection
from rpcbackends.transports.tcp.listener import Listener
from rpcbackends.transports.tcp.paired_sockets import CLEAR, TLS, PairedSockets
from rpcbackends.transports.tcp.silence import CHECKS, SilenceDetector


class TcpTransport(Transport):
    features = frozenset(Feature)

    _silence: SilenceDetector

    def __init__(self) -> None:
        self._listener: Listener | None = None
        self._role = CLEAR
        self._tls: TlsContexts | None = None
        self._addresses: set[tuple[str, int]] = set()  # ours, and those that we dialled

    def listen(self, endpoint: Endpoint, accept: Callable[[Connection], None]) -> str:
        def on_pair(frames: socket.socket, pulse: socket.socket) -> None:
            sockets = PairedSockets(self._silence.discard)
            sockets.take(frames, pulse)
            accept(TcpConnection(sockets, functools.partial(self._open, sockets, None)))

        if endpoint.tls is not None:
            self._tls, self._role = TlsContexts(endpoint.tls), TLS
        timeout = endpoint.silence_timeout or SILENCE_TIMEOUT
        self._silence = SilenceDetector(timeout, endpoint.is_ring)
        listening = listen_tcp(endpoint)
        port = listening.getsockname()[1]
        self._addresses.add((endpoint.bind_host, port))
        self._listener = Listener(
            listening, self._role, on_pair, timeout / CHECKS, self._silence.check
        )
        return join_address(endpoint.advertised_host, port)

    def connect(self, address: str, timeout: float) -> Connection:
        host, port = split_address(address)
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        self._addresses.update((str(target[0]), port) for *_, target in addresses)
        sockets = PairedSockets(self._silence.discard)

        def dial() -> Stream:
            sockets.dial(addresses, self._role, timeout)
            return self._open(sockets, host)

        return TcpConnection(sockets, dial)

    def _open(self, sockets: PairedSockets, dialled: str | None) -> Stream:
        self._silence.add(sockets)
        if self._tls is None:
            return Stream(sockets.frames)
        return TlsStream(sockets.frames, self._tls, dialled)

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()
            self._silence.close()

    def disown(self) -> None:
        disown_sockets(self._addresses, self._addresses)
