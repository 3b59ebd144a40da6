"""The safetensors file of a shard.

The library writes only to a path or into one `bytes`. To stream to any store, this
module lays the file out itself: the length of a JSON header, the header, then the data.
"""

import json
from collections.abc import Iterator

import safetensors
import torch

from rpcbackends._wire.dense import dense_bytes, dtype_name

Tensors = dict[str, torch.Tensor]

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


def load(data: bytes) -> Tensors:
    tensors = {}
    for name, entry in safetensors.deserialize(data):
        dtype, shape = getattr(torch, _READABLE[entry["dtype"]]), entry["shape"]
        if entry["dtype"] == "F4":  # it counts values, and torch counts pairs
            shape[-1] //= 2
        if entry["data"]:
            tensors[name] = torch.frombuffer(entry["data"], dtype=dtype).reshape(shape)
        else:
            tensors[name] = torch.empty(shape, dtype=dtype)
    return tensors
