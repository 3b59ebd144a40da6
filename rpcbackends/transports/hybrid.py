"""The `hybrid` backend: shared memory to the peers that it can reach, else TCP.

The probe is the connection itself. A Unix socket with a random abstract name answers
only on the same kernel, in the same network namespace, whatever the host is called.
"""

import ipaddress
import secrets
import socket
import sys
import threading
from collections.abc import Callable

from rpcbackends._tls import TlsContexts
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports.base import Connection, Endpoint, Feature, Transport
from rpcbackends.transports.local.shared_memory import SharedMemory
from rpcbackends.transports.local.unix import (
    CertifiedConnection,
    UnixConnection,
    is_same_user,
)
from rpcbackends.transports.registry import load_transport
from rpcbackends.transports.sockets import (
    BACKLOG,
    Acceptor,
    disown_sockets,
    split_address,
)

logger = RuntimeLogger(__name__)


class HybridTransport(Transport):
    """A Unix listener, and a transport for other hosts that starts on first need.

    Its address is `NAME@HOST:PORT`, and either half may be empty.
    """

    features = frozenset(Feature)

    def __init__(self) -> None:
        self._memory = SharedMemory()
        self._acceptor: Acceptor | None = None
        self._network: Transport | None = None
        self._starting_network = threading.Lock()
        self._network_address = ""
        self._tls: TlsContexts | None = None
        self._names: set[bytes] = set()  # ours, and those that we dialled

    def listen(self, endpoint: Endpoint, accept: Callable[[Connection], None]) -> str:
        def on_socket(connected: socket.socket) -> None:
            if is_same_user(connected):
                accept(self._local_connection(connected, None))
            else:
                logger.warning("refused a connection: it is another user's")
                connected.close()

        self._endpoint, self._accept = endpoint, accept
        if endpoint.tls is not None:
            self._tls = TlsContexts(endpoint.tls)
        name = network_address = ""
        if sys.platform == "linux":
            name = f"rpcbackends-{secrets.token_hex(12)}"
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(f"\0{name}")
            listener.listen(BACKLOG)
            self._names.add(listener.getsockname())
            self._memory.start()
            self._acceptor = Acceptor(listener, on_socket)
        # A group on one host opens no port, which other users could dial.
        if not name or _expects_other_hosts(endpoint):
            network_address = self._network_transport()[1]
        return f"{name}@{network_address}"

    def connect(self, address: str, timeout: float) -> Connection:
        name, _, network_address = address.rpartition("@")
        problem = "it is not on this host, or has ended"
        if name and self._acceptor is not None:
            connected = socket.socket(socket.AF_UNIX)
            connected.settimeout(timeout)
            if connected.connect_ex(f"\0{name}") == 0:
                if is_same_user(connected):
                    self._names.add(connected.getpeername())
                    host = self._endpoint.advertised_host
                    if network_address:
                        host = split_address(network_address)[0]
                    return self._local_connection(connected, host)
                problem = "another user runs it, so use the tcp backend"
            connected.close()
        if not network_address:
            raise ConnectionRefusedError(f"cannot reach {address}: {problem}")
        return self._network_transport()[0].connect(network_address, timeout)

    def _local_connection(
        self, connected: socket.socket, dialled: str | None
    ) -> Connection:
        if self._tls is not None:
            return CertifiedConnection(connected, self._memory, self._tls, dialled)
        return UnixConnection(connected, self._memory)

    def _network_transport(self) -> tuple[Transport, str]:
        with self._starting_network:
            if self._network is None:
                self._network = load_transport(self._endpoint.between_hosts)()
                self._network_address = self._network.listen(
                    self._endpoint, self._accept
                )
            return self._network, self._network_address

    def close(self) -> None:
        for part in self._acceptor, self._network:
            if part is not None:
                part.close()
        self._acceptor = self._network = None
        self._memory.close()

    def disown(self) -> None:
        disown_sockets(self._names, self._names)
        if self._network is not None:
            self._network.disown()


def _expects_other_hosts(endpoint: Endpoint) -> bool:
    return (
        not ipaddress.ip_address(endpoint.bind_host).is_loopback
        or endpoint.advertised_host != endpoint.bind_host
        or any(endpoint.ports)
    )
