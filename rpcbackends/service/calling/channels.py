"""Opens the gRPC channel to one server, and opens another when it goes silent.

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
    """What a client's peers share: its identity, limits and channel options."""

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
# Routers silently forget idle connections, and the next call would time out.
_IDLE_SECONDS = 60.0


class TrackedChannel:
    """One gRPC channel, the calls that use it, and when it last brought a reply."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        self.stubs: dict[tuple[str, int], Any] = {}
        self.users = 0
        self.last_reply: float | None = None
        self.unanswered_since: float | None = None

    def note_reply(self) -> None:
        self.last_reply, self.unanswered_since = time.monotonic(), None

    def is_silent(self) -> bool:
        since = self.unanswered_since
        patience = (
            _SILENT_SECONDS_AT_FIRST if self.last_reply is None else _SILENT_SECONDS
        )
        return since is not None and time.monotonic() - since >= patience

    def is_idle(self) -> bool:
        if self.users or self.last_reply is None:
            return False
        return time.monotonic() - self.last_reply >= _IDLE_SECONDS


class Channels:
    """The channels to one server. Any thread may use them.

    New calls take the newest. An older one closes when its calls have ended.
    """

    def __init__(self, dial: Callable[[], grpc.Channel]) -> None:
        self.is_closed = False
        self._dial = dial
        self._lock = threading.Lock()
        self._tracked = [TrackedChannel(dial())]

    @contextlib.contextmanager
    def use(self) -> Iterator[TrackedChannel]:
        """Lend a channel for one call, which must `note_reply` whatever arrives."""
        with self._lock:
            if self.is_closed:
                raise closed()
            if self._tracked[-1].is_silent() or self._tracked[-1].is_idle():
                self._tracked.append(TrackedChannel(self._dial()))
            tracked = self._tracked[-1]
            tracked.users += 1
        began = time.monotonic()
        try:
            yield tracked
        finally:
            self._leave(tracked, began)

    def _leave(self, tracked: TrackedChannel, began: float) -> None:
        with self._lock:
            tracked.users -= 1
            if tracked.unanswered_since is None and (tracked.last_reply or 0) < began:
                tracked.unanswered_since = began
            spent = [old for old in self._tracked[:-1] if not old.users]
            for old in spent:
                self._tracked.remove(old)
        for old in spent:
            old.channel.close()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            lines = list(self._tracked)
        for tracked in lines:
            tracked.channel.close()


def closed() -> ServiceError:
    return ServiceError(ReturnCode.CANCELLED, "the client has been closed")
