"""What lets a handler that never saw a Forward check that it would run the same."""

import collections

import msgspec

from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.serving.request import Request
from rpcbackends.service.sketches import Sketch

_MAX_REMEMBERED = 1 << 15


class Receipt(msgspec.Struct, array_like=True, frozen=True):
    """It goes out with a Forward's reply, and comes back with the Backward."""

    # The id of a pair of callbacks, or the digest of a module's layers and weights.
    origin: bytes
    output: Sketch
    seed: int | None = None

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "Receipt":
        try:
            receipt = _DECODER.decode(data)
        except msgspec.DecodeError as error:
            message = f"the receipt is not that of a Forward: {error}"
            raise ServiceError(ReturnCode.INVALID_REQUEST, message) from error
        if not 0 <= (receipt.seed or 0) < 1 << 63:
            raise ServiceError(ReturnCode.INVALID_REQUEST, "the receipt is altered")
        return receipt


def unrepeatable(reason: str) -> ServiceError:
    return ServiceError(
        ReturnCode.STALE,
        "the server no longer has that Forward (it restarted, or the handler was "
        f"replaced or is over max_kept_bytes), and cannot repeat it: {reason}",
    )


_DECODER = msgspec.msgpack.Decoder(Receipt)


class ReceiptBook:
    """The latest receipts of the callers that do not bring theirs back."""

    def __init__(self) -> None:
        self._receipts: collections.OrderedDict[tuple, bytes]
        self._receipts = collections.OrderedDict()

    def add(self, request: Request, receipt: bytes) -> None:
        self._receipts[_key(request)] = receipt
        if len(self._receipts) > _MAX_REMEMBERED:
            self._receipts.popitem(last=False)

    def find(self, request: Request) -> bytes:
        return self._receipts.get(_key(request), b"")


def _key(request: Request) -> tuple:
    return request.caller, request.handler, request.call_id
