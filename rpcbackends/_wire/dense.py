"""Dtypes by name, and the raw bytes of dense tensors."""

import ctypes

import torch

from rpcbackends._torch import is_zero_tensor
from rpcbackends.errors import SerializationError


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES: dict[str, torch.dtype] = {
    dtype_name(value): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype)
}


def dense_bytes(tensor: torch.Tensor) -> memoryview:
    """Return a strided CPU tensor's row-major bytes, uncopied if it is contiguous."""
    if is_zero_tensor(tensor):  # autograd's shorthand, with no memory behind it
        tensor = tensor.detach().clone()
    if tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if not tensor.nbytes:
        return memoryview(b"")
    if not tensor.data_ptr():
        raise SerializationError("a tensor whose storage was freed cannot be sent")
    # Not through numpy(), which lacks some dtypes and pins the storage's size.
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor.untyped_storage()  # type: ignore[attr-defined]
    return memoryview(array).cast("B")
