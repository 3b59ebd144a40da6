"""Decides from a request's header whether it may come in, and signs replies.

A signed request must run at most once. So it names this process's session and a
deadline, and its nonce is remembered until that deadline has passed. Only a request
that gets into the queue takes such room, so refused callers cannot crowd others out.
"""

import heapq
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from rpcbackends._arguments import check_positive
from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service import frames
from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.frames import DEFAULT_MAX_PAYLOAD_BYTES, MAX_PAYLOAD_BYTES
from rpcbackends.service.identity import Identity, checked_public_key, is_signed_by
from rpcbackends.service.payload import FrameError, Payload, SegmentHasher
from rpcbackends.service.serializer import COMPRESSIONS
from rpcbackends.service.serving.allow_list import AllowList
from rpcbackends.service.serving.request import Request

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on what callers can make a server hold or do. Times are in seconds.

    A request is checked against these and the schema before its tensors are
    decompressed. A schema of tensors alone also refuses bulky plain data unread, which
    is slow to decode. Work whose deadline has passed, or whose caller has left, is
    dropped from the queue, but a handler that has started runs to its end.

    Attributes:
        max_request_bytes: The size of a request's payload, by default 256 MiB. It must
            also fit once it is decompressed.
        max_reply_bytes: The size of a reply's payload, by default 256 MiB.
        max_queue: How many requests may be arriving or waiting. When the queue is full,
            a newcomer takes the place of one of lower priority, or is refused.
        max_queue_bytes: The bytes of all unfinished calls, by default 1 GiB. Beyond
            that, the queue is full too.
        max_unverified: How many calls may be open that have not yet sent a signed
            header. Beyond that, the oldest is dropped.
        rate: The calls that each caller may make in a second, or None for no limit.
        burst: How many calls a caller may save up, by default a second's worth.
        max_timeout: How far ahead a request's deadline may lie.
        forward_timeout: How long a Forward may wait and run, whatever its deadline.
        backward_timeout: The same for a Backward.
        stall_timeout: How long one frame may take to arrive or to leave.
        max_callers: How many callers have statistics and a rate limit of their own.
        max_nonces: How many admitted requests the server can remember until their
            deadlines, in order to refuse replays. Refused requests do not count.
    """

    max_request_bytes: int = DEFAULT_MAX_PAYLOAD_BYTES
    max_reply_bytes: int = DEFAULT_MAX_PAYLOAD_BYTES
    max_queue: int = 256
    max_queue_bytes: int = 1 << 30
    max_unverified: int = 1024
    rate: float | None = None
    burst: int | None = None
    max_timeout: float = 300.0
    forward_timeout: float | None = None
    backward_timeout: float | None = None
    stall_timeout: float = 30.0
    max_callers: int = 4096
    max_nonces: int = 1_000_000

    def __post_init__(self) -> None:
        check_positive(**vars(self))
        if self.burst is not None and self.rate is None:
            raise ValueError("burst needs a rate")
        if self.max_reply_bytes > MAX_PAYLOAD_BYTES:
            raise ValueError(f"max_reply_bytes must be at most {MAX_PAYLOAD_BYTES}")


_MAX_UNSPENT_NONCES = 1 << 16
_METHODS: dict[int, Any] = {n: name.lower() for n, name in frames.METHOD_NAMES.items()}


class Admission:
    """A server's key, its lists of callers, its used nonces and its rate limits.

    A request goes through `verify`, `identify` and `admit`, on the event loop. Any
    thread may sign a reply.
    """

    def __init__(
        self,
        identity: Identity,
        limits: Limits,
        allow: Iterable[str] | None,
        deny: Iterable[str],
        authorize: Callable[[Request], bool] | None,
    ) -> None:
        self.hasher = SegmentHasher()
        self._identity = identity
        self._key = bytes.fromhex(identity.public_key)
        self._max_timeout_ms = round(limits.max_timeout * 1000)
        self._allow: Container[str] | None = None
        if allow is not None:
            self._allow = allow if isinstance(allow, AllowList) else _key_set(allow)
        self._deny = deny if isinstance(deny, AllowList) else _key_set(deny)
        self._authorize = authorize
        # Nonces die with the process, so requests to an earlier one must too.
        self._session = secrets.token_bytes(16)
        # A clock that stepped back would revive requests whose nonces had expired.
        self._epoch = time.time() - time.monotonic()
        self._nonces = _NonceSet(limits.max_nonces)
        # Refused requests and Describes have no effect, so these may be forgotten.
        self._unspent: OrderedDict[bytes, None] = OrderedDict()
        self._rates = _RateLimiter(limits)

    def now_ms(self) -> int:
        return int((self._epoch + time.monotonic()) * 1000)

    def verify(
        self, header: pb.RequestHeader, frame: frames.Frame, method: int
    ) -> None:
        """Raise unless the header is signed, meant for this call, and still valid."""
        if not frame.header:
            raise ServiceError(ReturnCode.UNAUTHENTICATED, "the request has no header")
        if header.version not in frames.SERVED_VERSIONS:
            raise ServiceError(
                ReturnCode.WRONG_VERSION,
                f"the server speaks protocol {frames.PROTOCOL_VERSION}, "
                f"not {header.version}",
            )
        signed = frames.REQUEST_CONTEXT + frame.header
        if not is_signed_by(header.sender, signed, frame.signature):
            raise ServiceError(ReturnCode.UNAUTHENTICATED, "the signature is wrong")
        if header.recipient != self._key:
            raise ServiceError(ReturnCode.MISADDRESSED, "signed for another server")
        if header.method != method:
            raise ServiceError(ReturnCode.MISADDRESSED, "signed for another method")
        if len(header.nonce) != frames.NONCE_BYTES:
            raise FrameError(f"the nonce must be {frames.NONCE_BYTES} bytes")
        if header.reply_compression not in COMPRESSIONS.values():
            raise FrameError("reply_compression is unknown")
        self._check_freshness(header)

    def _check_freshness(self, header: pb.RequestHeader) -> None:
        left_ms = header.deadline_ms - self.now_ms()
        if header.method != pb.METHOD_DESCRIBE and header.session != self._session:
            reason = "signed for another session of this server"
        elif left_ms <= 0:
            reason = f"the deadline passed {-left_ms} ms ago"
        elif left_ms > self._max_timeout_ms:
            reason = f"the deadline is more than {self._max_timeout_ms} ms ahead"
        else:
            return
        raise ServiceError(ReturnCode.STALE, reason)

    def identify(self, header: pb.RequestHeader) -> Request:
        """Return a verified request for the first and only time."""
        nonce = header.sender + header.nonce
        if nonce in self._nonces or nonce in self._unspent:
            raise ServiceError(ReturnCode.REPLAYED, "this nonce has been used")
        is_backward = header.method == pb.METHOD_BACKWARD
        return Request(
            caller=header.sender.hex(),
            method=_METHODS[header.method],
            handler=header.handler,
            size=header.payload_size,
            deadline=header.deadline_ms / 1000 - self._epoch,
            call_id=header.forward_nonce if is_backward else header.nonce,
            evaluation=header.evaluation,
        )

    def admit(self, request: Request, header: pb.RequestHeader) -> None:
        """Apply the lists and the rate limit."""
        # A deny list that cannot be read whole may have named this caller.
        if request.caller in self._deny or getattr(self._deny, "problems", None):
            raise ServiceError(ReturnCode.DENIED, "the caller is on the deny list")
        if self._allow is not None and request.caller not in self._allow:
            raise ServiceError(
                ReturnCode.SENDER_UNKNOWN, "the caller is not on the allow list"
            )
        # The refusals below may not last, so a copy must not get a second chance.
        self._unspent[header.sender + header.nonce] = None
        if len(self._unspent) > _MAX_UNSPENT_NONCES:
            self._unspent.popitem(last=False)
        if self._authorize is not None and not run_callback(
            self._authorize, request, bool
        ):
            raise ServiceError(ReturnCode.DENIED, "the caller may not make this call")
        self._rates.charge(request)

    def spend_nonce(self, request: Request, header: pb.RequestHeader) -> None:
        """Remember a request that may run until its deadline, or else refuse it."""
        nonce = header.sender + header.nonce
        self._nonces.add(nonce, request.deadline)
        del self._unspent[nonce]

    def sign_reply(
        self, header: pb.ReplyHeader, payload: Payload, request: pb.RequestHeader
    ) -> list[bytes]:
        """Complete and sign a reply's header, and return the reply's frames."""
        header.version = request.version or frames.PROTOCOL_VERSION
        header.sender = self._key
        header.payload_size = payload.size
        hasher = self.hasher if request.accepts_segmented_digest else None
        header.payload_sha256, header.segmented_digest = payload.digest(hasher)
        header.accepts_segmented_digest = True
        header.session = self._session
        header.time_ms = self.now_ms()
        header.max_timeout_ms = self._max_timeout_ms
        encoded = header.SerializeToString()
        signature = self._identity.sign(frames.REPLY_CONTEXT + encoded)
        chunk_bytes = payload.size if request.single_frame_reply else frames.CHUNK_BYTES
        return list(frames.write_frames(encoded, signature, payload, chunk_bytes))


def read_header(frame: frames.Frame) -> pb.RequestHeader:
    try:
        return pb.RequestHeader.FromString(frame.header)
    except DecodeError as error:
        raise FrameError("the header is not valid protobuf") from error


def run_callback(
    callback: Callable[[Request], Any], request: Request, convert: Callable
) -> Any:
    """Run one of the owner's callbacks. If it fails, so does the request."""
    try:
        return convert(callback(request))
    except Exception as error:
        logger.warning("%r failed on %r", callback, request, exc_info=True)
        raise ServiceError(ReturnCode.HANDLER_ERROR, repr(error)) from error


def _key_set(keys: Iterable[str]) -> frozenset[str]:
    if isinstance(keys, str):
        raise TypeError("allow and deny take a collection of public keys, not one")
    return frozenset(map(checked_public_key, keys))


class _NonceSet:
    """Remembers each nonce until its request would be stale anyway."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._seen: set[bytes] = set()
        self._expiries: list[tuple[float, bytes]] = []

    def __contains__(self, nonce: bytes) -> bool:
        return nonce in self._seen

    def add(self, nonce: bytes, deadline: float) -> None:
        # The margin covers the rounding of deadlines to milliseconds.
        expired = time.monotonic() - 0.01
        while self._expiries and self._expiries[0][0] < expired:
            self._seen.remove(heapq.heappop(self._expiries)[1])
        if len(self._seen) >= self._capacity:
            raise ServiceError(ReturnCode.OVERLOADED, "the table of nonces is full")
        self._seen.add(nonce)
        heapq.heappush(self._expiries, (deadline, nonce))


class _RateLimiter:
    """A token bucket per caller. Describe, which clients call unasked, has its own."""

    def __init__(self, limits: Limits) -> None:
        self._rate = limits.rate
        self._burst = limits.burst or max(limits.rate or 0, 1)
        self._capacity = 2 * limits.max_callers
        self._buckets: OrderedDict[tuple, tuple[float, float]] = OrderedDict()

    def charge(self, request: Request) -> None:
        if self._rate is None:
            return
        now = time.monotonic()
        key = request.caller, request.method == "describe"
        tokens, updated = self._buckets.pop(key, (self._burst, now))
        tokens = min(self._burst, tokens + (now - updated) * self._rate)
        self._buckets[key] = tokens - (tokens >= 1), now
        if len(self._buckets) > self._capacity:
            self._buckets.popitem(last=False)
        if tokens < 1:
            raise ServiceError(
                ReturnCode.RATE_LIMITED,
                f"over {self._rate:g} calls a second; "
                f"try again in {(1 - tokens) / self._rate:.3g} s",
            )
