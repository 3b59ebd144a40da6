"""How a call ended."""

import enum
from dataclasses import dataclass
from typing import Any

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import RpcError

MAX_MESSAGE_CHARACTERS = 1000


class ReturnCode(enum.IntEnum):
    """The cause of a call's end. docs/service.md explains each."""

    NO_RETURN = pb.NO_RETURN
    SUCCESS = pb.SUCCESS
    TIMEOUT = pb.TIMEOUT
    BACKOFF = pb.BACKOFF
    UNAVAILABLE = pb.UNAVAILABLE
    NOT_IMPLEMENTED = pb.NOT_IMPLEMENTED
    EMPTY_REQUEST = pb.EMPTY_REQUEST
    EMPTY_RESPONSE = pb.EMPTY_RESPONSE
    INVALID_RESPONSE = pb.INVALID_RESPONSE
    INVALID_REQUEST = pb.INVALID_REQUEST
    REQUEST_SHAPE = pb.REQUEST_SHAPE
    RESPONSE_SHAPE = pb.RESPONSE_SHAPE
    REQUEST_SERIALIZATION = pb.REQUEST_SERIALIZATION
    RESPONSE_SERIALIZATION = pb.RESPONSE_SERIALIZATION
    REQUEST_DESERIALIZATION = pb.REQUEST_DESERIALIZATION
    RESPONSE_DESERIALIZATION = pb.RESPONSE_DESERIALIZATION
    NOT_SERVING = pb.NOT_SERVING
    HANDLER_TIMEOUT = pb.HANDLER_TIMEOUT
    OVERLOADED = pb.OVERLOADED
    WRONG_VERSION = pb.WRONG_VERSION
    WRONG_RESPONSE_VERSION = pb.WRONG_RESPONSE_VERSION
    SENDER_UNKNOWN = pb.SENDER_UNKNOWN
    HANDLER_ERROR = pb.HANDLER_ERROR
    UNAUTHENTICATED = pb.UNAUTHENTICATED
    RATE_LIMITED = pb.RATE_LIMITED
    DENIED = pb.DENIED
    REPLAYED = pb.REPLAYED
    STALE = pb.STALE
    MISADDRESSED = pb.MISADDRESSED
    TOO_LARGE = pb.TOO_LARGE
    NON_FINITE = pb.NON_FINITE
    CANCELLED = pb.CANCELLED
    UNKNOWN_ERROR = pb.UNKNOWN_ERROR


@dataclass(frozen=True)
class Outcome:
    """The code, message and duration of one Forward or Backward call."""

    code: ReturnCode
    message: str
    seconds: float

    @property
    def ok(self) -> bool:
        return self.code is ReturnCode.SUCCESS


class ServiceError(RpcError):
    """A call failed for the reason in `code` and `message`."""

    def __init__(self, code: ReturnCode, message: str) -> None:
        super().__init__(f"{code.name}: {message}")
        self.code = code
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message), self.__dict__


def printable(text: str) -> str:
    """Make text that a stranger may have chosen safe to send and to log."""
    text = text[:MAX_MESSAGE_CHARACTERS]
    return text if text.isprintable() else ascii(text)[1:-1][:MAX_MESSAGE_CHARACTERS]
