"""The safetensors file of a shard."""

import safetensors
import safetensors.torch
import torch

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
# Release 0.1.0 wrote these too, though safetensors.torch.load refuses some.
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
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_native(dtype: torch.dtype) -> bool:
    return dtype_name(dtype) in _NATIVE.values()


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """View the same bits as a dtype that torch can copy and compare."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def save(tensors: Tensors) -> bytes:
    # Copies, as safetensors refuses tensors that overlap in memory.
    layout = torch.contiguous_format
    return safetensors.torch.save(
        {n: t.to("cpu", memory_format=layout, copy=True) for n, t in tensors.items()}
    )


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
