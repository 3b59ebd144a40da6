"""Opens gRPC channels."""

from typing import Any

import grpc

from rpcbackends._wire.buffers import keep_freed_memory_warm
from rpcbackends.service import frames
from rpcbackends.service.calling.breaker import Backoff
from rpcbackends.service.identity import Endpoint, Identity
from rpcbackends.service.manifest import MAX_MANIFEST_BYTES
from rpcbackends.service.segments import SegmentHasher
from rpcbackends.service.tls import Tls, channel_credentials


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
