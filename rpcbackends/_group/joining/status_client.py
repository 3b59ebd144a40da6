"""How `rpcbackends status` finds workers, and asks them."""

import dataclasses
import re
import threading
import time
from pathlib import Path
from typing import Any

from rpcbackends._group.joining import addresses
from rpcbackends._group.joining.secret import choose_secret
from rpcbackends._options import RpcBackendOptions
from rpcbackends._protocol import handshake
from rpcbackends._protocol.handshake import Conversation, Hello, Purpose
from rpcbackends._protocol.members import Member, new_incarnation
from rpcbackends.transports import Endpoint, Transport, load_transport
from rpcbackends.transports.sockets import split_address

# An address does not say which of these a `hybrid` worker has behind its port.
_OVER_TCP = "tcp", "grpc"
_TLS_HINT = "If the group has TLS, set the same RPCBACKENDS_TLS_ variables here"


def local_addresses() -> list[str]:
    """Return the addresses of the `hybrid` workers on this host."""
    table = Path("/proc/net/unix")
    text = table.read_text(errors="replace") if table.exists() else ""
    return sorted({f"{name}@" for name in re.findall(r"@(rpcbackends-\w+)", text)})


class StatusClient:
    """Asks workers for their status, with the credentials that a peer would need."""

    def __init__(
        self,
        backend: str,
        near: str,
        options: RpcBackendOptions,
        timeout: float,
        purpose: Purpose = "status",
    ) -> None:
        self._purpose = purpose
        self._timeout = timeout
        self._me = Member("status", -1, new_incarnation())
        self._secret = choose_secret(options)
        host = addresses.LOOPBACK
        if place := near.rpartition("@")[2]:
            host = addresses.route_to(addresses.resolve(split_address(place)[0]))
        self._endpoint = Endpoint(host, host, tls=options.tls)
        self._backend = backend
        self._transports: dict[str, Transport] = {}
        self._ways = sorted(_OVER_TCP, key=lambda way: way != backend)
        if not place or backend not in ("hybrid", *_OVER_TCP):
            del self._ways[1:]
        self._transport(self._ways[0])  # which finds a bad name or certificate

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()

    def ask(self, address: str) -> dict[str, Any]:
        """Raises `OSError` or `AuthenticationError`."""
        try:
            return self._ask_by(self._ways[0], address)
        except ConnectionError as error:
            if len(self._ways) == 1 or isinstance(error, ConnectionRefusedError):
                raise
            try:
                status = self._ask_by(self._ways[1], address)
            except OSError:
                if self._endpoint.tls is None:
                    raise ConnectionError(f"{error}. {_TLS_HINT}") from None
                raise error from None
            del self._ways[0]
            return status

    def _transport(self, way: str) -> Transport:
        backend = way if self._backend in _OVER_TCP else self._backend
        if way not in self._transports:
            transport = self._transports[way] = load_transport(backend)()
            endpoint = dataclasses.replace(self._endpoint, between_hosts=way)
            transport.listen(endpoint, lambda connection: connection.close())
        return self._transports[way]

    def _ask_by(self, way: str, address: str) -> dict[str, Any]:
        transport = self._transport(way)
        if self._backend in _OVER_TCP:
            address = address.rpartition("@")[2]
        connection = transport.connect(address, self._timeout)
        timer = threading.Timer(self._timeout, connection.close)
        deadline = time.monotonic() + self._timeout
        timer.start()
        try:
            conversation = Conversation(connection)
            hello = Hello(self._purpose, self._me, "", None)
            handshake.introduce(conversation, hello, self._secret)
            return conversation.hear(proven=True)[0]["status"]
        except OSError:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"no answer in {self._timeout:g} s") from None
            raise
        finally:
            timer.cancel()
            connection.close()
