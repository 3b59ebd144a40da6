"""The payload format: a manifest, then each tensor's raw bytes. Nothing is pickled.

proto/service.proto gives the layout, at `Manifest`. The manifest says what the tensors
are and where their bytes lie. It may come from anyone, so it is checked whole before a
tensor is made.

A value becomes a `structure` and tensors, this module makes those a `payload`, and
`frames` carry that behind a header that an `identity` signs. The client, in `calling`,
and the server, in `serving`, both use these modules.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from google.protobuf.message import DecodeError

from rpcbackends._arguments import check_choice
from rpcbackends._wire.dense import DTYPES, dense_bytes, dtype_name
from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import SerializationError
from rpcbackends.service.numerics import is_differentiable, is_finite
from rpcbackends.service.payload import Payload
from rpcbackends.service.structure import (
    ARRAY_DTYPES,
    NO_HINTS,
    Hints,
    flatten,
    unflatten,
)

FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 1 << 20
MAX_TENSORS = 4096
MAX_RANK = 32
MAX_RECORD_KINDS = 4096
# Bounds the other dimensions of a tensor that one zero makes empty.
MAX_ELEMENTS = 1 << 40
ALIGNMENT = 16

NARROW_DTYPES = {
    pb.COMPRESSION_FLOAT16: torch.float16,
    pb.COMPRESSION_BFLOAT16: torch.bfloat16,
}
COMPRESSIBLE = (torch.float32, torch.float64)
# Their bytes mean nothing without a scale, and torch cannot view them safely.
QUANTIZED = frozenset(
    {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
)

_LENGTH_BYTES = 4


class Modality(enum.IntEnum):
    """What kind of data a value holds, as a `Schema` or a payload states it.

    Attributes:
        UNSPECIFIED: Not stated. It matches every kind.
        TEXT: Tokens.
        IMAGE: Images.
        TENSOR: Features.
    """

    UNSPECIFIED = pb.MODALITY_UNSPECIFIED
    TEXT = pb.MODALITY_TEXT
    IMAGE = pb.MODALITY_IMAGE
    TENSOR = pb.MODALITY_TENSOR


class Slot(NamedTuple):
    """One tensor's place in a payload."""

    dtype: torch.dtype
    stored: torch.dtype
    shape: tuple[int, ...]
    requires_grad: bool
    start: int
    end: int


class Manifest(NamedTuple):
    """The checked head of a payload: its structure, and its tensors' places."""

    structure: bytes
    slots: tuple[Slot, ...]
    modality: Modality
    hints: Hints
    payload_size: int

    def tensor_bytes(self) -> int:
        """Return what the tensors will take once they are decompressed."""
        return sum(math.prod(slot.shape) * slot.dtype.itemsize for slot in self.slots)


def _write_manifest(packed: "Packed", tensors: list[pb.TensorInfo]) -> bytes:
    """Return a payload's first bytes: the manifest, behind its length."""
    message = pb.Manifest(
        version=FORMAT_VERSION,
        structure=packed.structure,
        modality=pb.Modality.Name(packed.modality),
        tensors=tensors,
        arrays=sorted(packed.hints.arrays),
    )
    for fields, containers in packed.hints.records:
        message.records.add(fields=fields, containers=containers)
    encoded = message.SerializeToString()
    if len(encoded) > MAX_MANIFEST_BYTES:
        raise SerializationError(
            f"cannot encode {len(encoded)} bytes of plain data: the limit is "
            f"{MAX_MANIFEST_BYTES}, so send bulk data as tensors"
        )
    return len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded


def manifest_size(payload: memoryview) -> int:
    return int.from_bytes(payload[:_LENGTH_BYTES], "little")


def read_manifest(payload: memoryview) -> Manifest:
    """Return a payload's manifest, once sure that the payload is as long as it says."""
    length = manifest_size(payload)
    end = _LENGTH_BYTES + length
    if length > MAX_MANIFEST_BYTES or end > len(payload):
        raise SerializationError(f"the payload cannot hold a {length}-byte manifest")
    manifest = _read(bytes(payload[_LENGTH_BYTES:end]))
    if manifest.payload_size != len(payload):
        raise SerializationError(_why_not_that_size(manifest, len(payload)))
    return manifest


def _why_not_that_size(manifest: Manifest, size: int) -> str:
    for slot in manifest.slots:
        if slot.end > max(size, slot.start):
            return (
                f"a {slot.stored} tensor of shape {slot.shape} needs "
                f"{slot.end - slot.start} bytes, but {max(size - slot.start, 0)} came"
            )
    return (
        f"the dtypes and shapes call for {manifest.payload_size} bytes, but {size} came"
    )


def _read(encoded: bytes) -> Manifest:
    try:
        message = pb.Manifest.FromString(encoded)
    except DecodeError as error:
        raise SerializationError("the manifest is not valid protobuf") from error
    if message.version != FORMAT_VERSION:
        raise SerializationError(
            f"the payload has format {message.version}, not {FORMAT_VERSION}"
        )
    if len(message.tensors) > MAX_TENSORS:
        raise SerializationError(f"the payload has more than {MAX_TENSORS} tensors")
    slots, end = [], _LENGTH_BYTES + len(encoded)
    for info in message.tensors:
        slots.append(_slot(info, end + -end % ALIGNMENT))
        end = slots[-1].end
    modality = known_modality(message.modality)
    hints = _read_hints(message, slots)
    return Manifest(message.structure, tuple(slots), modality, hints, end)


def _read_hints(message: pb.Manifest, slots: list[Slot]) -> Hints:
    if not message.arrays and not message.records:
        return NO_HINTS
    if len(message.arrays) > len(slots) or not all(
        index < len(slots) and slots[index].dtype in ARRAY_DTYPES
        for index in message.arrays
    ):
        raise SerializationError("an array is not a tensor of a dtype that NumPy has")
    if len(message.records) > MAX_RECORD_KINDS:
        raise SerializationError(f"there are over {MAX_RECORD_KINDS} kinds of record")
    records = [(tuple(r.fields), tuple(r.containers)) for r in message.records]
    return Hints(frozenset(message.arrays), tuple(records))


def _slot(info: pb.TensorInfo, start: int) -> Slot:
    dtype = stored = known_dtype(info.dtype)
    if info.compression:
        if info.compression not in NARROW_DTYPES or dtype not in COMPRESSIBLE:
            raise SerializationError(f"{dtype} has no compression {info.compression}")
        stored = NARROW_DTYPES[info.compression]
    if info.requires_grad and not is_differentiable(dtype):
        raise SerializationError(f"a {dtype} tensor cannot require gradients")
    shape = tuple(info.shape[: MAX_RANK + 1])
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise SerializationError(f"the shape {shape[:MAX_RANK]} is too large")
    end = start + math.prod(shape) * stored.itemsize
    return Slot(dtype, stored, shape, info.requires_grad, start, end)


def known_dtype(name: str) -> torch.dtype:
    dtype = DTYPES.get(name)
    if dtype is None or dtype in QUANTIZED:
        raise SerializationError(f"the dtype {name[:40]!r} is unknown")
    return dtype


def known_modality(number: int) -> Modality:
    try:
        return Modality(number)
    except ValueError:
        raise SerializationError(f"the modality {number} is unknown") from None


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
    """Encode a value as a payload of the service, without pickle.

    Args:
        value: Tensors, arrays and plain data, in lists, tuples, dicts and dataclasses.
            It may have 4096 tensors, 1 MiB of plain data and 32 levels, and a tensor
            may have 32 dimensions. Quantized, sparse and nested tensors do not travel.
        modality: The kind of data to state in the payload.
        compression: `"float16"` or `"bfloat16"`, to store float32 and float64 tensors
            in that type.

    Raises:
        SerializationError: Some part cannot be encoded. The message says what and where
            it is.
    """
    check_choice("compression", compression, COMPRESSIONS)
    return b"".join(encode(pack(value, modality), COMPRESSIONS[compression]).pieces)


def deserialize(data: bytes) -> Deserialized:
    """Decode a payload that `serialize` made.

    Returns:
        A named tuple of the `value` and its `modality`.

    Raises:
        SerializationError: The bytes are malformed.
    """
    packed = decode(memoryview(bytearray(data)))
    return Deserialized(packed.value(), packed.modality)


class Packed(NamedTuple):
    """A value as its msgpack `structure`, and the tensors taken out of it."""

    structure: bytes
    tensors: Sequence[torch.Tensor]
    modality: Modality = Modality.UNSPECIFIED
    hints: Hints = NO_HINTS

    def value(self) -> Any:
        return unflatten(self.structure, self.tensors, self.hints)

    def holding(self, tensors: Sequence[torch.Tensor]) -> "Packed":
        """Return the same value with other tensors in it."""
        return Packed(self.structure, tensors, self.modality, self.hints)


def cloned(packed: Packed) -> Packed:
    return packed.holding([tensor.detach().clone() for tensor in packed.tensors])


def pack(
    value: Any, modality: Modality = Modality.UNSPECIFIED, name: str = "value"
) -> Packed:
    structure, tensors, hints = flatten(value, torch.Tensor, name)
    return Packed(structure, tensors, modality, hints)


def encode(packed: Packed, compression: pb.Compression) -> Payload:
    if len(packed.tensors) > MAX_TENSORS:
        raise SerializationError(f"cannot encode more than {MAX_TENSORS} tensors")
    encoded = [_encode_tensor(tensor, compression) for tensor in packed.tensors]
    head = _write_manifest(packed, [info for info, _ in encoded])
    pieces: list[bytes | memoryview] = [head]
    offset = len(head)
    for _, body in encoded:
        padding = -offset % ALIGNMENT
        pieces += [bytes(padding), body]
        offset += padding + len(body)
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
    if compression and tensor.dtype in COMPRESSIBLE:
        narrow = tensor.detach().to(NARROW_DTYPES[compression])
        # Values beyond the narrow range travel whole, not as infinities.
        if is_finite(narrow) or torch.equal(narrow.isinf(), tensor.isinf()):
            tensor, info.compression = narrow, compression
    return info, dense_bytes(tensor if tensor.is_cpu else tensor.detach().cpu())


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
