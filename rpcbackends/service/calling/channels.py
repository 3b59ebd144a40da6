"""The channel to one server, dialled again when it goes silent.

gRPC's own keep-alive pings would not do: a server with default settings hangs up on a
client that sends them during a long call.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from rpcbackends._wire.buffers import keep_freed_memory_warm
from rpcbackends.service import frames
from rpcbackends.service.calling.policy import Backoff
from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.identity import Endpoint, Identity, Tls, channel_credentials
from rpcbackends.service.payload import SegmentHasher
from rpcbackends.service.serializer import MAX_MANIFEST_BYTES


class Dialer:
    """Who calls, and how every channel is set up."""

    def __init__(
        self,
        identity: Identity,
        tls: Tls | None,
        backoff: Backoff | None,
        max_reply_bytes: int,
    ) -> None:
        if not 0 < max_reply_bytes <= frames.MAX_PAYLOAD_BYTES:
            raise ValueError(
                f"max_reply_bytes must be from 1 to {frames.MAX_PAYLOAD_BYTES}"
            )
        self.identity = identity
        self.backoff = backoff
        self.hasher = SegmentHasher()
        self.max_reply_bytes = max_reply_bytes
        self._credentials = channel_credentials(tls) if tls else None
        largest = max(max_reply_bytes, MAX_MANIFEST_BYTES) + 2 * frames.MAX_HEADER_BYTES
        self._options: list[tuple[str, Any]] = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            # A stranger's DNS records must not configure the channel.
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.max_receive_message_length", largest),
        ]
        if tls is not None and tls.server_name is not None:
            self._options.append(("grpc.ssl_target_name_override", tls.server_name))
        keep_freed_memory_warm()

    def open(self, endpoint: Endpoint) -> grpc.Channel:
        # Without the scheme, a host named "unix" would mean a local socket.
        target = f"dns:///{endpoint.address}"
        if self._credentials is None:
            return grpc.insecure_channel(target, self._options)
        return grpc.secure_channel(target, self._credentials, self._options)


# How long calls may go unanswered. A connection that is being set up gets longer.
_SILENT_SECONDS, _SILENT_SECONDS_AT_FIRST = 1.0, 10.0
# Routers forget idle connections without a word, which would cost the next call.
_IDLE_SECONDS = 60.0


class Line:
    """One channel, and what has been heard on it."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        self.stubs: dict[tuple[str, int], Any] = {}
        self.users = 0
        self.heard: float | None = None
        self.unanswered_since: float | None = None

    def hear(self) -> None:
        self.heard, self.unanswered_since = time.monotonic(), None

    def is_silent(self) -> bool:
        since = self.unanswered_since
        patience = _SILENT_SECONDS_AT_FIRST if self.heard is None else _SILENT_SECONDS
        return since is not None and time.monotonic() - since >= patience

    def is_idle(self) -> bool:
        if self.users or self.heard is None:
            return False
        return time.monotonic() - self.heard >= _IDLE_SECONDS


class Channels:
    """New calls use the newest line. An older one closes when its calls have ended."""

    def __init__(self, dial: Callable[[], grpc.Channel]) -> None:
        self.is_closed = False
        self._dial = dial
        self._lock = threading.Lock()
        self._lines = [Line(dial())]

    @contextlib.contextmanager
    def use(self) -> Iterator[Line]:
        """Lend a line for one call, which must tell it whenever it hears anything."""
        with self._lock:
            if self.is_closed:
                raise closed()
            if self._lines[-1].is_silent() or self._lines[-1].is_idle():
                self._lines.append(Line(self._dial()))
            line = self._lines[-1]
            line.users += 1
        began = time.monotonic()
        try:
            yield line
        finally:
            self._leave(line, began)

    def _leave(self, line: Line, began: float) -> None:
        with self._lock:
            line.users -= 1
            if line.unanswered_since is None and (line.heard or 0) < began:
                line.unanswered_since = began
            spent = [old for old in self._lines[:-1] if not old.users]
            for old in spent:
                self._lines.remove(old)
        for old in spent:
            old.channel.close()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            lines = list(self._lines)
        for line in lines:
            line.channel.close()


def closed() -> ServiceError:
    return ServiceError(ReturnCode.CANCELLED, "the client has been closed")
