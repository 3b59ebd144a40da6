"""How `rpcbackends status` finds workers, and asks them."""

import re
import threading
import time
from pathlib import Path
from typing import Any

from rpcbackends.errors import AuthenticationError
from rpcbackends.joining import addresses
from rpcbackends.joining.secret import (
    configured_secret,
    local_secret,
    local_secret_path,
)
from rpcbackends.mesh.conversation import Conversation
from rpcbackends.options import RpcBackendOptions
from rpcbackends.protocol import handshake
from rpcbackends.protocol.handshake import Hello
from rpcbackends.protocol.members import Member, new_incarnation
from rpcbackends.transports import Connection, Endpoint, load_transport
from rpcbackends.transports.sockets import split_address


def local_addresses() -> list[str]:
    """Return the addresses of the `hybrid` workers on this host."""
    table = Path("/proc/net/unix")
    text = table.read_text(errors="replace") if table.exists() else ""
    return sorted({f"{name}@" for name in re.findall(r"@(rpcbackends-\w+)", text)})


class Inquirer:
    """Asks workers for their status, with the credentials that a peer would need."""

    def __init__(
        self, backend: str, near: str, options: RpcBackendOptions, timeout: float
    ) -> None:
        self._timeout = timeout
        self._me = Member("status", -1, new_incarnation())
        if (secret := configured_secret(options)) is not None:
            self._secrets = [secret]
        else:  # as `rpcbackends run` would have it, or else none
            self._secrets = [local_secret()] if local_secret_path().exists() else []
            self._secrets.append(b"")
        host = addresses.LOOPBACK
        if place := near.rpartition("@")[2]:
            host = addresses.route_to(addresses.resolve(split_address(place)[0]))
        self._transport = load_transport(backend)()
        endpoint = Endpoint(host, host, tls=options.tls)
        self._transport.listen(endpoint, lambda connection: connection.close())

    def close(self) -> None:
        self._transport.close()

    def ask(self, address: str) -> dict[str, Any]:
        """Raises `OSError` or `AuthenticationError`."""
        try:
            return self._ask(address, self._secrets[0])
        except AuthenticationError:
            if len(self._secrets) == 1:
                raise
            self._secrets.reverse()
            return self._ask(address, self._secrets[0])

    def _ask(self, address: str, secret: bytes) -> dict[str, Any]:
        connection: Connection = self._transport.connect(address, self._timeout)
        timer = threading.Timer(self._timeout, connection.close)
        deadline = time.monotonic() + self._timeout
        timer.start()
        try:
            conversation = Conversation(connection)
            hello = Hello("status", self._me, "", None)
            handshake.introduce(conversation, hello, secret)
            return conversation.hear(proven=True)[0]["status"]
        except OSError:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"no answer in {self._timeout:g} s") from None
            raise
        finally:
            timer.cancel()
            connection.close()
