"""How a call ended."""

import enum
from dataclasses import dataclass
from typing import Any

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import RpcError

MAX_MESSAGE_CHARACTERS = 1000


class ReturnCode(enum.IntEnum):
    """How a call ended.

    Attributes:
        SUCCESS: The call succeeded.
        NO_RETURN: The reply left its code unset.
        TIMEOUT: The deadline passed, a frame stalled, or the handler raised
            `TimeoutError`.
        HANDLER_TIMEOUT: The server's own `forward_timeout` or `backward_timeout`
            passed.
        BACKOFF: The client skipped the call, as its `Backoff` says.
        CANCELLED: A quorum was met, or the client was closed.
        UNAVAILABLE: The server cannot be reached, or TLS failed.
        NOT_SERVING: No handler has that name, or the server is stopping.
        NOT_IMPLEMENTED: The handler has no backward, takes another modality, ignores
            `eval()`, or raised `NotImplementedError`.
        HANDLER_ERROR: The handler, a priority function or `authorize` raised.
        EMPTY_REQUEST: The call has no arguments, or no elements in any tensor.
        EMPTY_RESPONSE: The handler returned None.
        INVALID_REQUEST: The frames are malformed, or the value is not of the form that
            the method takes.
        INVALID_RESPONSE: The reply is malformed, altered, wrongly signed or for another
            request.
        REQUEST_SHAPE: An argument does not fit the schema, or a gradient that was sent
            does not fit its tensor.
        RESPONSE_SHAPE: The same for an output, or for a gradient that came back.
        REQUEST_SERIALIZATION: An argument cannot be encoded.
        RESPONSE_SERIALIZATION: The output cannot be encoded.
        REQUEST_DESERIALIZATION: The request's payload cannot be decoded.
        RESPONSE_DESERIALIZATION: The reply's payload cannot be decoded.
        NON_FINITE: NaN or infinity is in the reply, or was about to enter the server's
            weights or buffers.
        TOO_LARGE: A payload or a frame is over a limit.
        OVERLOADED: The server is full.
        RATE_LIMITED: The caller is over its rate.
        UNAUTHENTICATED: The signature is missing or wrong, or the payload was altered.
        MISADDRESSED: The request was signed for another server or method, or the server
            has another key than the endpoint says.
        STALE: The request was signed before the server restarted, or its deadline has
            passed or lies too far ahead. Or it is a Backward whose Forward the server
            neither has nor can repeat.
        REPLAYED: The server has seen the request's nonce before.
        DENIED: The server's `deny` or `authorize` refused the caller.
        SENDER_UNKNOWN: The caller is not in the server's `allow`.
        WRONG_VERSION: The server does not speak the request's protocol version.
        WRONG_RESPONSE_VERSION: The reply is of another protocol version.
        UNKNOWN_ERROR: Any other gRPC status or code, or a fault in the server itself.
    """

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
    """How one Forward or Backward ended.

    Attributes:
        code: The `ReturnCode`.
        message: What happened, in words.
        seconds: How long the call took.
    """

    code: ReturnCode
    message: str
    seconds: float

    @property
    def ok(self) -> bool:
        """Whether the call succeeded."""
        return self.code is ReturnCode.SUCCESS


class ServiceError(RpcError):
    """A call failed. A handler may raise it to choose the code that its caller gets.

    Attributes:
        code: The `ReturnCode`.
        message: What went wrong, in words.
    """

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
