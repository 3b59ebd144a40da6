"""What lets a handler that never saw a Forward check that it would run the same."""

import msgspec

from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.sketches import Sketch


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
