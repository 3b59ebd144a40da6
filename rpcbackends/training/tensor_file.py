"""The safetensors file of a shard.

The library works only on a path or on one `bytes`. To stream to and from any store,
this module knows the layout: the length of a JSON header, the header, then the data.
"""

import json
from collections.abc import Callable, Iterator
from typing import IO

import torch

from rpcbackends._wire.dense import dense_bytes, dtype_name

Tensors = dict[str, torch.Tensor]
Stored = dict[str, tuple[str, list[int], torch.Tensor]]  # dtype, shape and bytes

# What every supported safetensors writes. Other dtypes are stored as integers.
_NATIVE = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}
# Release 7c07df6 wrote these too, though safetensors.torch.load refuses some.
_READABLE = {
    **_NATIVE,
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}
_CODES = {name: code for code, name in _NATIVE.items()}
_PIECE_BYTES = 1 << 20  # still in the cache when it is written and hashed
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_native(dtype: torch.dtype) -> bool:
    return dtype_name(dtype) in _CODES


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """View the same bits as a dtype that torch can copy and compare."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def serialize(tensors: Tensors) -> tuple[Iterator[memoryview], int]:
    """Return a file's pieces, which are made as they are asked for, and its size."""
    # The widest dtypes come first, so that each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    entries, end = {}, 0
    for name, tensor in ordered:
        span = end, (end := end + tensor.nbytes)
        code = _CODES[dtype_name(tensor.dtype)]
        entries[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text

    def pieces() -> Iterator[memoryview]:
        yield memoryview(header)
        for _, tensor in ordered:
            yield from pieces_of(tensor)

    return pieces(), len(header) + end


def pieces_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Yield a dense tensor's bytes in small copies.

    A view could be changed, by a call that this worker serves, between being written
    and being hashed. The file would then count as damaged.
    """
    if tensor.nbytes <= _PIECE_BYTES:
        layout = torch.contiguous_format
        yield dense_bytes(tensor.to("cpu", memory_format=layout, copy=True))
    elif len(tensor) == 1:
        yield from pieces_of(tensor[0])
    else:
        for rows in tensor.split(max(len(tensor) * _PIECE_BYTES // tensor.nbytes, 1)):
            yield from pieces_of(rows)


def read(
    file: IO[bytes], size: int, on_piece: Callable[[memoryview], object]
) -> Stored:
    """Read a file of `size` bytes, each tensor straight into memory of its own.

    `on_piece` is shown every byte, in order. Nothing has been verified yet, so whatever
    the file claims is checked against its size. Damage raises `ValueError`.
    """
    left = size

    def take(count: int) -> torch.Tensor:
        nonlocal left
        if not 0 <= count <= left:
            raise ValueError("the header of its tensors does not fit their file")
        left -= count
        data = torch.empty(count, dtype=torch.uint8, device="cpu")
        unfilled = dense_bytes(data)
        while unfilled:
            if not (filled := file.readinto(unfilled[:_PIECE_BYTES])):  # type: ignore[attr-defined]
                raise ValueError("the file of its tensors is cut short")
            on_piece(unfilled[:filled])
            unfilled = unfilled[filled:]
        return data

    length = int.from_bytes(dense_bytes(take(8)), "little")
    entries = json.loads(bytes(dense_bytes(take(length))))
    stored = {}
    for name, entry in sorted(entries.items(), key=lambda e: e[1]["data_offsets"]):
        start, end = entry["data_offsets"]
        stored[name] = entry["dtype"], entry["shape"], take(end - start)
    if file.read(1):
        raise ValueError("the file of its tensors is too long")
    return stored


def interpret(stored: Stored) -> Tensors:
    """An unknown dtype raises `KeyError` or `AttributeError`."""
    tensors = {}
    for name, (code, shape, data) in stored.items():
        dtype = getattr(torch, _READABLE[code])
        if code == "F4":  # it counts values, and torch counts pairs
            shape[-1] //= 2
        if len(data):
            tensors[name] = data.view(dtype).reshape(shape)
        else:
            tensors[name] = torch.empty(shape, dtype=dtype)
    return tensors
