"""The payload format: a manifest, then each tensor's raw bytes. Nothing is pickled."""

import enum
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from google.protobuf.message import DecodeError

from rpcbackends.errors import SerializationError
from rpcbackends.service.numerics import is_differentiable, is_finite
from rpcbackends.service.options import require_one_of
from rpcbackends.service.structure import flatten, unflatten
from rpcbackends.wire.dense import DTYPES, dense_bytes, dtype_name
from rpcbackends.wire.generated import service_pb2 as pb

FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 1 << 20
MAX_TENSORS = 4096
MAX_RANK = 32
# Bounds the other dimensions of a tensor that one zero makes empty.
MAX_ELEMENTS = 1 << 40

_ALIGNMENT = 16
_LENGTH_BYTES = 4

Compression = Literal["float16", "bfloat16"] | None

COMPRESSIONS: dict[Compression, pb.Compression] = {
    None: pb.COMPRESSION_NONE,
    "float16": pb.COMPRESSION_FLOAT16,
    "bfloat16": pb.COMPRESSION_BFLOAT16,
}
_NARROW_DTYPES = {
    pb.COMPRESSION_FLOAT16: torch.float16,
    pb.COMPRESSION_BFLOAT16: torch.bfloat16,
}
_COMPRESSIBLE = (torch.float32, torch.float64)
# Their bytes mean nothing without a scale, and torch cannot view them safely.
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


class Modality(enum.IntEnum):
    """What kind of data a value holds."""

    UNSPECIFIED = pb.MODALITY_UNSPECIFIED
    TEXT = pb.MODALITY_TEXT
    IMAGE = pb.MODALITY_IMAGE
    TENSOR = pb.MODALITY_TENSOR


class Deserialized(NamedTuple):
    value: Any
    modality: Modality


def serialize(
    value: Any,
    *,
    modality: Modality = Modality.UNSPECIFIED,
    compression: Compression = None,
) -> bytes:
    """Encode tensors and plain data, nested in lists, tuples and dicts.

    Anything else raises a SerializationError that says what and where it is.
    """
    require_one_of("compression", compression, *COMPRESSIONS)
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

    def value(self) -> Any:
        return unflatten(self.structure, self.tensors)


def pack(
    value: Any, modality: Modality = Modality.UNSPECIFIED, name: str = "value"
) -> Packed:
    return Packed(*flatten(value, torch.Tensor, name), modality)


@dataclass
class Payload:
    """Encoded bytes in pieces, which may be the memory of live tensors."""

    pieces: Sequence[bytes | memoryview] = ()

    def __post_init__(self) -> None:
        self.size = sum(len(piece) for piece in self.pieces)
        digest = hashlib.sha256()
        for piece in self.pieces:
            digest.update(piece)
        self.sha256 = digest.digest()

    def freeze(self) -> None:
        """Copy the bytes, so that the tensors may change before they are sent."""
        self.pieces = [b"".join(self.pieces)]


def encode(packed: Packed, compression: pb.Compression) -> Payload:
    if len(packed.tensors) > MAX_TENSORS:
        raise SerializationError(f"cannot encode more than {MAX_TENSORS} tensors")
    encoded = [_encode_tensor(tensor, compression) for tensor in packed.tensors]
    manifest = pb.Manifest(
        version=FORMAT_VERSION,
        structure=packed.structure,
        tensors=[info for info, _ in encoded],
        modality=pb.Modality.Name(packed.modality),
    ).SerializeToString()
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise SerializationError(
            f"cannot encode {len(manifest)} bytes of plain data: the limit is "
            f"{MAX_MANIFEST_BYTES}, so send bulk data as tensors"
        )
    head = len(manifest).to_bytes(_LENGTH_BYTES, "little") + manifest
    pieces: list[bytes | memoryview] = [head]
    offset = len(head)
    for _, data in encoded:
        padding = -offset % _ALIGNMENT
        pieces += [bytes(padding), data]
        offset += padding + len(data)
    return Payload(pieces)


def _encode_tensor(
    tensor: torch.Tensor, compression: pb.Compression
) -> tuple[pb.TensorInfo, memoryview]:
    if problem := _why_not_encodable(tensor):
        raise SerializationError(f"cannot encode {problem}")
    info = pb.TensorInfo(
        dtype=dtype_name(tensor.dtype),
        shape=tensor.shape,
        requires_grad=tensor.requires_grad,
    )
    if compression and tensor.dtype in _COMPRESSIBLE:
        narrow = tensor.detach().to(_NARROW_DTYPES[compression])
        # Values beyond the narrow range travel whole, not as infinities.
        if is_finite(narrow) or torch.equal(narrow.isinf(), tensor.isinf()):
            tensor, info.compression = narrow, compression
    return info, dense_bytes(tensor if tensor.is_cpu else tensor.detach().cpu())


def _why_not_encodable(tensor: torch.Tensor) -> str | None:
    if tensor.is_nested:
        return "a nested tensor: send its unbind() instead"
    if tensor.layout != torch.strided:
        return f"a tensor with layout {tensor.layout}: send its to_dense() instead"
    if tensor.dtype in _QUANTIZED:
        return f"a {tensor.dtype} tensor: send its int_repr() and its scale instead"
    if tensor.is_meta:
        return "a meta tensor, which has no values"
    if tensor.ndim > MAX_RANK:
        return f"a tensor with more than {MAX_RANK} dimensions"
    return None


def manifest_size(payload: memoryview) -> int:
    return int.from_bytes(payload[:_LENGTH_BYTES], "little")


def decode(payload: memoryview) -> Packed:
    """Take a payload apart. Its tensors keep using the writable buffer."""
    length = manifest_size(payload)
    offset = _LENGTH_BYTES + length
    if length > MAX_MANIFEST_BYTES or offset > len(payload):
        raise SerializationError(f"the payload cannot hold a {length}-byte manifest")
    try:
        manifest = pb.Manifest.FromString(bytes(payload[_LENGTH_BYTES:offset]))
    except DecodeError as error:
        raise SerializationError("the manifest is not valid protobuf") from error
    if manifest.version != FORMAT_VERSION:
        raise SerializationError(
            f"the payload has format {manifest.version}, not {FORMAT_VERSION}"
        )
    if len(manifest.tensors) > MAX_TENSORS:
        raise SerializationError(f"the payload has more than {MAX_TENSORS} tensors")
    tensors = []
    for info in manifest.tensors:
        offset += -offset % _ALIGNMENT
        tensor, size = _decode_tensor(info, payload[offset:])
        tensors.append(tensor)
        offset += size
    if offset != len(payload):
        raise SerializationError(
            f"the dtypes and shapes call for {offset} bytes, but {len(payload)} came"
        )
    return Packed(manifest.structure, tensors, known_modality(manifest.modality))


def _decode_tensor(info: pb.TensorInfo, data: memoryview) -> tuple[torch.Tensor, int]:
    dtype = stored = known_dtype(info.dtype)
    if info.compression:
        if info.compression not in _NARROW_DTYPES or dtype not in _COMPRESSIBLE:
            raise SerializationError(f"{dtype} has no compression {info.compression}")
        stored = _NARROW_DTYPES[info.compression]
    if info.requires_grad and not is_differentiable(dtype):
        raise SerializationError(f"a {dtype} tensor cannot require gradients")
    shape = tuple(info.shape)
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise SerializationError(f"the shape {shape[:MAX_RANK]} is too large")
    size = math.prod(shape) * stored.itemsize
    if size > len(data):
        raise SerializationError(
            f"a {stored} tensor of shape {shape} needs {size} bytes, "
            f"but {len(data)} came"
        )
    if size == 0:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        # A view() could not be changed in place once it is an autograd output.
        tensor = torch.frombuffer(data[:size], dtype=stored).resize_(shape)
        if dtype == torch.bool and tensor.view(torch.uint8).max() > 1:
            raise SerializationError("a bool tensor has bytes other than 0 and 1")
        if stored != dtype:
            tensor = tensor.to(dtype)
    return tensor.requires_grad_() if info.requires_grad else tensor, size


def known_dtype(name: str) -> torch.dtype:
    dtype = DTYPES.get(name)
    if dtype is None or dtype in _QUANTIZED:
        raise SerializationError(f"the dtype {name[:40]!r} is unknown")
    return dtype


def known_modality(number: int) -> Modality:
    try:
        return Modality(number)
    except ValueError:
        raise SerializationError(f"the modality {number} is unknown") from None
