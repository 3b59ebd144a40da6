"""Lets a handler that does not have a Forward check that it would run the same.

A server may restart, or drop a graph, between a Forward and its Backward. Running the
Forward again is right only if it is the same function, so the reply carries a receipt
that the Backward brings back.
"""

import hashlib
import math
from collections.abc import Sequence

import msgspec
import numpy
import torch

from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.numerics import computable, has_arithmetic, rounding_of

_MAX_TENSORS, _MAX_ELEMENTS = 8, 4096
# NumPy has frozen this generator's stream, so every process gets the same.
_DIRECTIONS = numpy.random.RandomState(0).standard_normal((4, _MAX_ELEMENTS))


class Sketch(msgspec.Struct, array_like=True, frozen=True):
    """A few numbers that tell whether two runs gave one output, up to rounding."""

    form: bytes
    # For some of the tensors: the norm of a sample, and its projections.
    rows: list[tuple[float, float, float, float, float]]

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor]) -> "Sketch":
        return cls(_form(tensors), [_row(tensor) for tensor in _chosen(tensors)])

    def fits(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Allow for rounding, as a batch or another machine adds in another order."""
        chosen = _chosen(tensors)
        if self.form != _form(tensors) or len(self.rows) != len(chosen):
            return False
        for before, tensor in zip(self.rows, chosen, strict=True):
            now = _row(tensor)
            slack = now[0] * rounding_of(tensor.dtype)
            if not all(abs(a - b) <= slack for a, b in zip(before, now, strict=True)):
                return False
        return True


def _is_dense(tensor: torch.Tensor) -> bool:
    """Other tensors are refused later, when they are to be sent."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)


def _form(tensors: Sequence[torch.Tensor]) -> bytes:
    listed = repr(
        [(tensor.dtype, *tensor.shape) for tensor in filter(_is_dense, tensors)]
    )
    return hashlib.sha256(listed.encode()).digest()[:8]


def _chosen(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    found = [
        t for t in filter(_is_dense, tensors) if has_arithmetic(t.dtype) and t.numel()
    ]
    return found[:: math.ceil(len(found) / _MAX_TENSORS) or 1]


def _row(tensor: torch.Tensor) -> tuple[float, float, float, float, float]:
    # An odd step, so that the sample does not keep to a few columns.
    step = math.ceil(tensor.numel() / _MAX_ELEMENTS) | 1
    sample = computable(tensor.detach().reshape(-1)[::step]).to("cpu", copy=True)
    if sample.is_complex():
        sample = sample.real + math.pi * sample.imag
    values = sample.double().nan_to_num(0, 0, 0).clamp(-1e150, 1e150).numpy()
    # Not as a matrix product, which would wake the threads of NumPy's BLAS.
    a, b, c, d = (_DIRECTIONS[:, : len(values)] * values).sum(1).tolist()
    return math.sqrt((values * values).sum()), a, b, c, d


class Receipt(msgspec.Struct, array_like=True, frozen=True):
    """What ran a Forward, a sketch of its output, and the seed that it drew from."""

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
