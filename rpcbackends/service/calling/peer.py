"""Talks to one server: signs requests, and accepts only its signed replies.

A request is valid for one session of the server, until a deadline by the server's
clock. Every reply gives both, so the first call begins with a Describe, and a request
that meets a new session is signed again and resent, once.
"""

import collections
import contextlib
import functools
import hashlib
import math
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import SerializationError
from rpcbackends.service import frames
from rpcbackends.service.calling.channels import (
    Channels,
    Dialer,
    TrackedChannel,
    closed,
)
from rpcbackends.service.calling.policy import Breaker
from rpcbackends.service.codes import ReturnCode, ServiceError, printable
from rpcbackends.service.identity import Endpoint, is_signed_by
from rpcbackends.service.payload import FrameError, IncomingPayload, Payload
from rpcbackends.service.schema import Schema, schema_from_proto
from rpcbackends.service.serializer import MAX_MANIFEST_BYTES
from rpcbackends.service.stats import Usage


@dataclass
class Attempt:
    """One request's deadline and usage. Another thread may cancel it."""

    usage: Usage
    deadline: float
    is_cancellable: bool = False
    is_cancelled: bool = False
    _rpc: Any = field(default=None, repr=False)

    def cancel(self) -> None:
        self.is_cancelled = True
        if (rpc := self._rpc) is not None:
            rpc.cancel()

    def follow(self, rpc: Any) -> None:
        self._rpc = rpc
        if self.is_cancelled and rpc is not None:
            rpc.cancel()

    def seconds_left(self) -> float:
        if self.is_cancelled:
            raise ServiceError(ReturnCode.CANCELLED, "the caller stopped waiting")
        if (left := self.deadline - time.monotonic()) <= 0:
            allowed = self.deadline - self.usage.started
            raise ServiceError(ReturnCode.TIMEOUT, f"no reply within {allowed:.3g} s")
        return left


_GRPC_CODES = {
    grpc.StatusCode.DEADLINE_EXCEEDED: ReturnCode.TIMEOUT,
    grpc.StatusCode.UNAVAILABLE: ReturnCode.UNAVAILABLE,
    # This side did not cancel, so a stopping server dropped the call.
    grpc.StatusCode.CANCELLED: ReturnCode.UNAVAILABLE,
    grpc.StatusCode.UNIMPLEMENTED: ReturnCode.NOT_IMPLEMENTED,
    grpc.StatusCode.UNAUTHENTICATED: ReturnCode.UNAUTHENTICATED,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ReturnCode.TOO_LARGE,
}
# A bound on how fast two machines' clocks drift apart, in seconds a second.
_MAX_DRIFT = 0.001
# As many nonces as fit in a header with room to spare.
_MAX_FINISHED = 256


class HandlerInfo(NamedTuple):
    """What a server publishes about a handler.

    Attributes:
        schema: What the handler takes and returns, or None if it does not say.
        has_backward: Whether it answers Backwards.
    """

    schema: Schema | None
    has_backward: bool


class _Session(NamedTuple):
    """What the latest reply told of the server."""

    id: bytes
    revision: int
    max_timeout: float
    accepts_segmented_digest: bool
    # The server's clock minus time.monotonic(), and when that was noted.
    clock_offset: float
    noted_at: float


class Peer:
    """One server, as a client knows it. Any number of threads may call it at once.

    A reply is returned only if the endpoint's key signed it, for this very request.
    """

    def __init__(self, endpoint: Endpoint, dialer: Dialer) -> None:
        self.endpoint = endpoint
        self.breaker = Breaker(dialer.backoff)
        self.users = 0  # Counted by the `Caller`, under its lock.
        # The latest description. It may be out of date.
        self.handlers: dict[str, HandlerInfo] = {}
        self._dialer = dialer
        self._key = bytes.fromhex(endpoint.public_key)
        self._own_key = bytes.fromhex(dialer.identity.public_key)
        self._channels = Channels(functools.partial(dialer.open, endpoint))
        self._finished: dict[str, collections.deque[bytes]] = {}
        now = time.monotonic()
        self._session = _Session(b"", 0, math.inf, False, time.time() - now, now)
        self._described: tuple[bytes, int] | None = None
        self._describing = threading.Lock()
        self._small_replies: set[tuple[int, str]] = set()

    def close(self) -> None:
        self._channels.close()

    def finished_forwards(self, handler: str) -> collections.deque[bytes]:
        """Return the nonces that the handler's next call will tell it to forget."""
        return self._finished.setdefault(handler, collections.deque([], _MAX_FINISHED))

    def is_serving(self, timeout: float) -> bool:
        request = health_pb2.HealthCheckRequest(service=frames.SERVICE_NAME)
        try:
            with self._channels.use() as tracked:
                reply = health_pb2_grpc.HealthStub(tracked.channel).Check(
                    request, timeout
                )
                tracked.note_reply()
        except grpc.RpcError:
            return False
        return reply.status == health_pb2.HealthCheckResponse.SERVING

    def describe(
        self, attempt: Attempt, refresh: bool = False
    ) -> dict[str, HandlerInfo]:
        """Return `handlers`, asking anew if a reply has shown them to be outdated."""
        if not refresh and self._described == self._session[:2]:
            return self.handlers
        while not self._describing.acquire(timeout=min(attempt.seconds_left(), 0.1)):
            pass
        try:
            if refresh or self._described != self._session[:2]:
                header = pb.RequestHeader(method=pb.METHOD_DESCRIBE)
                reply, payload = self._exchange(header, Payload(), attempt)
                self.handlers = _read_description(payload)
                self._described = reply.session, reply.revision
            return self.handlers
        finally:
            self._describing.release()

    def call(
        self, header: pb.RequestHeader, payload: Payload, attempt: Attempt
    ) -> tuple[pb.ReplyHeader, memoryview]:
        """Return a successful reply, or raise ServiceError."""
        self.describe(attempt)
        if finished := self._finished.get(header.handler):
            with contextlib.suppress(IndexError):  # Other threads take them too.
                for _ in range(_MAX_FINISHED):
                    header.finished_forwards.append(finished.popleft())
        return self._exchange(header, payload, attempt)

    def _exchange(
        self, header: pb.RequestHeader, payload: Payload, attempt: Attempt
    ) -> tuple[pb.ReplyHeader, memoryview]:
        reply, data = self._send(header, payload, attempt)
        # The request never ran: the server has restarted, or our clock was unset.
        if reply.code == pb.STALE and (
            header.method == pb.METHOD_DESCRIBE or reply.session != header.session
        ):
            reply, data = self._send(header, payload, attempt)
        if reply.code == pb.SUCCESS:
            return reply, data
        message = printable(reply.message) or "the reply gives no reason"
        if reply.code not in pb.ReturnCode.values():
            raise ServiceError(
                ReturnCode.UNKNOWN_ERROR, f"code {reply.code}: {message}"
            )
        raise ServiceError(ReturnCode(reply.code), message)

    def _send(
        self, header: pb.RequestHeader, payload: Payload, attempt: Attempt
    ) -> tuple[pb.ReplyHeader, memoryview]:
        attempt.seconds_left()  # A call that is never sent says nothing of the channel.
        with self._channels.use() as tracked:
            return self._send_on(tracked, header, payload, attempt)

    def _send_on(
        self,
        tracked: TrackedChannel,
        header: pb.RequestHeader,
        payload: Payload,
        attempt: Attempt,
    ) -> tuple[pb.ReplyHeader, memoryview]:
        is_describe = header.method == pb.METHOD_DESCRIBE
        usage = Usage(is_backward=False) if is_describe else attempt.usage
        route = header.method, header.handler
        is_small = payload.size <= frames.CHUNK_BYTES
        # A blocking unary call is much the cheapest, as it needs no other thread.
        header.single_frame_reply = (
            is_small and route in self._small_replies and not attempt.is_cancellable
        )
        self._fill_header(header, payload, attempt)
        encoded = header.SerializeToString()
        signature = self._dialer.identity.sign(frames.REQUEST_CONTEXT + encoded)
        outgoing = _counted(frames.write_frames(encoded, signature, payload), usage)
        rpc = None
        try:
            if header.single_frame_reply:
                kind, first = "unary_unary", next(outgoing)
                incoming = iter([self._start(tracked, kind, header, first, attempt)])
            else:
                kind = "unary_stream" if is_small else "stream_stream"
                request = next(outgoing) if is_small else outgoing
                incoming = rpc = self._start(tracked, kind, header, request, attempt)
                attempt.follow(rpc)
            reply, data = self._receive(tracked, incoming, encoded, is_describe, usage)
        except grpc.RpcError as error:
            attempt.seconds_left()
            raise self._translate(error) from None
        except (FrameError, DecodeError) as error:
            raise ServiceError(ReturnCode.INVALID_RESPONSE, str(error)) from error
        finally:
            if rpc is not None:
                rpc.cancel()
                attempt.follow(None)
        if reply.code == pb.SUCCESS and len(data) <= frames.CHUNK_BYTES:
            self._small_replies.add(route)
        else:
            self._small_replies.discard(route)
        return reply, data

    def _fill_header(
        self, header: pb.RequestHeader, payload: Payload, attempt: Attempt
    ) -> None:
        session = self._session
        hasher = self._dialer.hasher if session.accepts_segmented_digest else None
        header.payload_sha256, header.segmented_digest = payload.digest(hasher)
        header.accepts_segmented_digest = True
        deadline = min(attempt.deadline, time.monotonic() + 0.99 * session.max_timeout)
        header.version = frames.PROTOCOL_VERSION
        header.sender = self._own_key
        header.recipient = self._key
        header.session = session.id
        header.deadline_ms = math.ceil((deadline + session.clock_offset) * 1000)
        # Not from a counter, which a forked child would repeat.
        header.nonce = secrets.token_bytes(frames.NONCE_BYTES)
        header.payload_size = payload.size
        header.max_reply_bytes = self._dialer.max_reply_bytes

    def _start(
        self,
        tracked: TrackedChannel,
        kind: str,
        header: pb.RequestHeader,
        request: Any,
        attempt: Attempt,
    ) -> Any:
        timeout = attempt.seconds_left()
        try:
            if (stub := tracked.stubs.get((kind, header.method))) is None:
                path = f"/{frames.SERVICE_NAME}/{frames.METHOD_NAMES[header.method]}"
                stub = getattr(tracked.channel, kind)(path)
                tracked.stubs[kind, header.method] = stub
            return stub(request, timeout=timeout)
        except ValueError:
            if self._channels.is_closed:
                raise closed() from None
            raise

    def _translate(self, error: grpc.RpcError) -> ServiceError:
        if self._channels.is_closed:
            return closed()
        code = _GRPC_CODES.get(error.code(), ReturnCode.UNKNOWN_ERROR)
        return ServiceError(
            code, printable(f"gRPC {error.code().name}: {error.details()}")
        )

    def _receive(
        self,
        tracked: TrackedChannel,
        incoming: Iterator[bytes],
        request: bytes,
        is_describe: bool,
        usage: Usage,
    ) -> tuple[pb.ReplyHeader, memoryview]:
        def read() -> frames.Frame:
            if (message := next(incoming, None)) is None:
                raise FrameError("the reply ended early")
            tracked.note_reply()
            usage.bytes_in += len(message)
            return frames.parse_frame(message)

        frame = read()
        header = pb.ReplyHeader.FromString(frame.header)
        limit = MAX_MANIFEST_BYTES if is_describe else self._dialer.max_reply_bytes
        with IncomingPayload(header, frame.data, self._dialer.hasher) as assembly:
            self._verify(header, frame, request)
            self._note_session(header)
            if (size := header.payload_size) > limit:
                raise FrameError(f"the reply has {size} bytes, over {limit}")
            assembly.accept()
        while assembly.missing:
            assembly.add(read().data)
        if not assembly.is_intact():
            raise FrameError("the payload is not the one that was signed")
        if header.code == pb.SUCCESS and next(incoming, None) is not None:
            raise FrameError("the reply goes on after its payload")
        return header, assembly.buffer

    def _verify(
        self, header: pb.ReplyHeader, frame: frames.Frame, request: bytes
    ) -> None:
        if header.version not in (0, frames.PROTOCOL_VERSION):
            raise ServiceError(
                ReturnCode.WRONG_RESPONSE_VERSION,
                f"the server speaks protocol {header.version}, and this client "
                f"{frames.PROTOCOL_VERSION}: upgrade rpcbackends on the older side",
            )
        if header.sender and header.sender != self._key:
            raise ServiceError(
                ReturnCode.MISADDRESSED,
                f"the server there gives its key as {header.sender[:32].hex()}",
            )
        signed = frames.REPLY_CONTEXT + frame.header
        if not header.version or not is_signed_by(self._key, signed, frame.signature):
            raise FrameError("the reply is not signed by the endpoint's key")
        if header.request_sha256 != hashlib.sha256(request).digest():
            raise FrameError("the reply answers another request")
        # They go into the next request's header, which must stay well formed.
        is_long = len(header.session) > 64 or len(header.receipt) > 1024
        if is_long or not 0 <= header.time_ms < 2**62:
            raise FrameError("the reply's session, receipt or time is out of range")

    def _note_session(self, header: pb.ReplyHeader) -> None:
        old, now = self._session, time.monotonic()
        offset = header.time_ms / 1000 - now
        if header.session == old.id and header.code != pb.STALE:
            # A slow reply understates the clock, which would cut later calls short.
            offset = max(offset, old.clock_offset - _MAX_DRIFT * (now - old.noted_at))
        self._session = _Session(
            header.session,
            header.revision,
            header.max_timeout_ms / 1000,
            header.accepts_segmented_digest,
            offset,
            now,
        )


def _counted(messages: Iterator[bytes], usage: Usage) -> Iterator[bytes]:
    for message in messages:
        usage.bytes_out += len(message)
        yield message


def _read_description(payload: memoryview) -> dict[str, HandlerInfo]:
    try:
        return {
            info.name: HandlerInfo(
                schema_from_proto(info.schema) if info.HasField("schema") else None,
                info.has_backward,
            )
            for info in pb.Description.FromString(bytes(payload)).handlers
        }
    except (DecodeError, SerializationError) as error:
        raise ServiceError(
            ReturnCode.RESPONSE_DESERIALIZATION, printable(f"bad description: {error}")
        ) from error
