"""The bounds that a server keeps to."""

from dataclasses import dataclass

from rpcbackends._arguments import check_positive
from rpcbackends.service.frames import DEFAULT_MAX_PAYLOAD_BYTES, MAX_PAYLOAD_BYTES


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on what callers can make a server hold or do. Times are in seconds."""

    max_request_bytes: int = DEFAULT_MAX_PAYLOAD_BYTES
    max_reply_bytes: int = DEFAULT_MAX_PAYLOAD_BYTES
    # Requests that are arriving or waiting, and the bytes of all unfinished calls.
    max_queue: int = 256
    max_queue_bytes: int = 1 << 30
    # Calls that have not yet shown a signed header.
    max_unverified: int = 1024
    # Calls a second for each caller, and how many it may save up.
    rate: float | None = None
    burst: int | None = None
    # How far ahead a deadline may lie.
    max_timeout: float = 300.0
    # The server's own bounds on a call's waiting and running.
    forward_timeout: float | None = None
    backward_timeout: float | None = None
    # How long one frame may take to arrive or to leave.
    stall_timeout: float = 30.0
    # Callers with statistics and a rate limit of their own.
    max_callers: int = 4096
    # Nonces remembered until their deadlines.
    max_nonces: int = 1_000_000

    def __post_init__(self) -> None:
        check_positive(**vars(self))
        if self.burst is not None and self.rate is None:
            raise ValueError("burst needs a rate")
        if self.max_reply_bytes > MAX_PAYLOAD_BYTES:
            raise ValueError(f"max_reply_bytes must be at most {MAX_PAYLOAD_BYTES}")
