"""Listens and dials, and watches each connection for silence."""

import functools
import socket
import ssl
from collections.abc import Callable

from rpcbackends._tls import tls_context
from rpcbackends.transports.base import Connection, Endpoint, Feature, Transport
from rpcbackends.transports.sockets import (
    SILENCE_TIMEOUT,
    disown_sockets,
    join_address,
    listen_tcp,
    split_address,
)
from rpcbackends.transports.tcp.connection import TcpConnection
from rpcbackends.transports.tcp.lines import CLEAR, SECURED, Line
from rpcbackends.transports.tcp.listener import Listener
from rpcbackends.transports.tcp.silence import CHECKS, SilenceWatch
from rpcbackends.transports.tcp.streams import SecuredStream, Stream


class TcpTransport(Transport):
    features = frozenset(Feature)

    _watch: SilenceWatch

    def __init__(self) -> None:
        self._listener: Listener | None = None
        self._role = CLEAR
        self._tls: dict[bool, ssl.SSLContext] = {}  # by whether we are the server
        self._server_name: str | None = None
        self._places: set[tuple[str, int]] = set()  # ours, and those that we dialled

    def listen(self, endpoint: Endpoint, accept: Callable[[Connection], None]) -> str:
        def on_pair(frames: socket.socket, pulse: socket.socket) -> None:
            line = Line(self._watch.discard)
            line.take(frames, pulse)
            accept(TcpConnection(line, functools.partial(self._open, line, None)))

        if (tls := endpoint.tls) is not None:
            self._tls = {s: tls_context(tls, server_side=s) for s in (True, False)}
            self._tls[False].check_hostname = True
            self._role, self._server_name = SECURED, tls.server_name
        timeout = endpoint.silence_timeout or SILENCE_TIMEOUT
        self._watch = SilenceWatch(timeout)
        listening = listen_tcp(endpoint)
        port = listening.getsockname()[1]
        self._places.add((endpoint.bind_host, port))
        self._listener = Listener(
            listening, self._role, on_pair, timeout / CHECKS, self._watch.check
        )
        return join_address(endpoint.advertised_host, port)

    def connect(self, address: str, timeout: float) -> Connection:
        host, port = split_address(address)
        places = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        self._places.update((str(place[0]), port) for *_, place in places)
        line = Line(self._watch.discard)

        def dial() -> Stream:
            line.dial(places, self._role, timeout)
            return self._open(line, self._server_name or host)

        return TcpConnection(line, dial)

    def _open(self, line: Line, peer_name: str | None) -> Stream:
        self._watch.add(line)
        if not self._tls:
            return Stream(line.frames)
        return SecuredStream(line.frames, self._tls[peer_name is None], peer_name)

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()
            self._watch.close()

    def disown(self) -> None:
        disown_sockets(self._places, self._places)
