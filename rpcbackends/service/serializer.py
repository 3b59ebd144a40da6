"""The payload format: a manifest, then each tensor's raw bytes. Nothing is pickled."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from rpcbackends._arguments import check_choice
from rpcbackends._wire.dense import dense_bytes
from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import SerializationError
from rpcbackends.service.manifest import (
    ALIGNMENT,
    COMPRESSIBLE,
    MAX_RANK,
    MAX_TENSORS,
    NARROW_DTYPES,
    QUANTIZED,
    Form,
    Manifest,
    Modality,
    Slot,
    read_manifest,
    write_manifest,
)
from rpcbackends.service.numerics import is_finite
from rpcbackends.service.payload import Payload
from rpcbackends.service.structure import NO_HINTS, Hints, flatten, unflatten

Compression = Literal["float16", "bfloat16"] | None

COMPRESSIONS: dict[Compression, pb.Compression] = {
    None: pb.COMPRESSION_NONE,
    "float16": pb.COMPRESSION_FLOAT16,
    "bfloat16": pb.COMPRESSION_BFLOAT16,
}


class Deserialized(NamedTuple):
    value: Any
    modality: Modality


def serialize(
    value: Any,
    *,
    modality: Modality = Modality.UNSPECIFIED,
    compression: Compression = None,
) -> bytes:
    """Encode tensors, arrays and plain data, in lists, tuples, dicts and dataclasses.

    Anything else raises a SerializationError that says what and where it is.
    """
    check_choice("compression", compression, COMPRESSIONS)
    return b"".join(encode(pack(value, modality), COMPRESSIONS[compression]).pieces)


def deserialize(data: bytes) -> Deserialized:
    """Undo `serialize`. Malformed bytes raise SerializationError."""
    packed = decode(memoryview(bytearray(data)))
    return Deserialized(packed.value(), packed.modality)


class Packed(NamedTuple):
    """A value taken apart."""

    structure: bytes
    tensors: Sequence[torch.Tensor]
    modality: Modality = Modality.UNSPECIFIED
    hints: Hints = NO_HINTS

    def value(self) -> Any:
        return unflatten(self.structure, self.tensors, self.hints)

    def around(self, tensors: Sequence[torch.Tensor]) -> "Packed":
        """Return the same value with other tensors in it."""
        return Packed(self.structure, tensors, self.modality, self.hints)


def pack(
    value: Any, modality: Modality = Modality.UNSPECIFIED, name: str = "value"
) -> Packed:
    structure, tensors, hints = flatten(value, torch.Tensor, name)
    return Packed(structure, tensors, modality, hints)


def encode(packed: Packed, compression: pb.Compression) -> Payload:
    if len(packed.tensors) > MAX_TENSORS:
        raise SerializationError(f"cannot encode more than {MAX_TENSORS} tensors")
    forms, bodies = [], []
    for tensor in packed.tensors:
        form, body = _encode_tensor(tensor, compression)
        forms.append(form)
        bodies.append(body)
    head = write_manifest(packed.structure, tuple(forms), packed.modality, packed.hints)
    pieces: list[bytes | memoryview] = [head]
    offset = len(head)
    for body in bodies:
        padding = -offset % ALIGNMENT
        pieces += [bytes(padding), body]
        offset += padding + len(body)
    return Payload(pieces)


def _encode_tensor(
    tensor: torch.Tensor, compression: pb.Compression
) -> tuple[Form, memoryview]:
    if problem := _why_not_encodable(tensor):
        raise SerializationError(f"cannot encode {problem}")
    dtype, requires_grad, used = tensor.dtype, tensor.requires_grad, pb.COMPRESSION_NONE
    if compression and dtype in COMPRESSIBLE:
        narrow = tensor.detach().to(NARROW_DTYPES[compression])
        # Values beyond the narrow range travel whole, not as infinities.
        if is_finite(narrow) or torch.equal(narrow.isinf(), tensor.isinf()):
            tensor, used = narrow, compression
    body = dense_bytes(tensor if tensor.is_cpu else tensor.detach().cpu())
    return (dtype, tensor.shape, requires_grad, used), body


def _why_not_encodable(tensor: torch.Tensor) -> str | None:
    if tensor.is_nested:
        return "a nested tensor: send its unbind() instead"
    if tensor.layout != torch.strided:
        return f"a tensor with layout {tensor.layout}: send its to_dense() instead"
    if tensor.dtype in QUANTIZED:
        return f"a {tensor.dtype} tensor: send its int_repr() and its scale instead"
    if tensor.is_meta:
        return "a meta tensor, which has no values"
    if tensor.ndim > MAX_RANK:
        return f"a tensor with more than {MAX_RANK} dimensions"
    return None


def decode(payload: memoryview, *, keep_requires_grad: bool = True) -> Packed:
    """Take a payload apart. Its tensors keep using the writable buffer."""
    return decode_as(read_manifest(payload), payload, keep_requires_grad)


def decode_as(
    manifest: Manifest, payload: memoryview, keep_requires_grad: bool
) -> Packed:
    tensors = []
    for slot in manifest.slots:
        tensors.append(_decode_tensor(slot, payload))
        if slot.requires_grad and keep_requires_grad:
            tensors[-1].requires_grad_()
    return Packed(manifest.structure, tensors, manifest.modality, manifest.hints)


def _decode_tensor(slot: Slot, payload: memoryview) -> torch.Tensor:
    dtype, stored, shape, _, start, end = slot
    if start == end:
        return torch.empty(shape, dtype=dtype, device="cpu")
    tensor = torch.frombuffer(payload[start:end], dtype=stored)
    if dtype is torch.bool and tensor.view(torch.uint8).max() > 1:
        raise SerializationError("a bool tensor has bytes other than 0 and 1")
    if len(shape) != 1:
        # A view() could not be changed in place once it is an autograd output.
        tensor.resize_(shape)
    return tensor if stored is dtype else tensor.to(dtype)
