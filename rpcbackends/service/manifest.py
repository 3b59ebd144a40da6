"""The head of a payload, which says what its tensors are and where their bytes lie.

A caller sends the same shapes again and again, so short manifests are remembered in
both directions.
"""

import enum
import functools
import math
from typing import NamedTuple

import torch
from google.protobuf.message import DecodeError

from rpcbackends._wire.dense import DTYPES, dtype_name
from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import SerializationError
from rpcbackends.service.numerics import is_differentiable
from rpcbackends.service.structure import ARRAY_DTYPES, NO_HINTS, Hints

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
_REMEMBERED = 256
_SHORT_BYTES, _FEW_TENSORS = 512, 16

# A tensor's dtype, shape, `requires_grad` and compression.
Form = tuple[torch.dtype, tuple[int, ...], bool, pb.Compression]


class Modality(enum.IntEnum):
    """What kind of data a value holds."""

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
    structure: bytes
    slots: tuple[Slot, ...]
    modality: Modality
    hints: Hints
    payload_size: int

    def tensor_bytes(self) -> int:
        """Return what the tensors will take once they are decompressed."""
        return sum(math.prod(slot.shape) * slot.dtype.itemsize for slot in self.slots)


def write_manifest(
    structure: bytes, forms: tuple[Form, ...], modality: Modality, hints: Hints
) -> bytes:
    """Return a payload's first bytes: the manifest, behind its length."""
    is_short = len(structure) <= _SHORT_BYTES and len(forms) <= _FEW_TENSORS
    write = _write_remembered if is_short and not hints.records else _write
    return write(structure, forms, modality, hints)


def _write(
    structure: bytes, forms: tuple[Form, ...], modality: Modality, hints: Hints
) -> bytes:
    message = pb.Manifest(
        version=FORMAT_VERSION, structure=structure, modality=pb.Modality.Name(modality)
    )
    for dtype, shape, requires_grad, compression in forms:
        message.tensors.add(
            dtype=dtype_name(dtype),
            shape=shape,
            requires_grad=requires_grad,
            compression=compression,
        )
    message.arrays.extend(sorted(hints.arrays))
    for fields, containers in hints.records:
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
    read = _read_remembered if length <= _SHORT_BYTES else _read
    manifest = read(bytes(payload[_LENGTH_BYTES:end]))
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


_write_remembered = functools.lru_cache(_REMEMBERED)(_write)
_read_remembered = functools.lru_cache(_REMEMBERED)(_read)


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
