"""What the server's callbacks and handlers learn about a call."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Request:
    """A call whose signature has been verified.

    `caller` is the signer's public key, `size` is the payload's in bytes, and
    `deadline` is on the clock of `time.monotonic`. `call_id` is chosen by the
    caller, and is the same in a Forward and its Backward.
    """

    caller: str
    method: Literal["describe", "forward", "backward"]
    handler: str
    size: int
    deadline: float
    call_id: bytes


running_requests: ContextVar[tuple[Request, ...]] = ContextVar("requests", default=())


def current_requests() -> tuple[Request, ...]:
    """Inside a handler, return the requests that it serves: several in a batch."""
    return running_requests.get()
