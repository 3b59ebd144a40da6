"""Looks at a tensor's bytes through NumPy, unseen by autograd, modes and profilers."""

import zlib
from types import SimpleNamespace

import numpy as np
import torch

# Sums over rows this long are fast, and still change if values change places.
_ROW_WORDS = 509


def is_plain(tensor: object) -> bool:
    """Say whether this is a strided tensor whose elements are all in its storage."""
    if not isinstance(tensor, torch.Tensor):
        return False
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    with torch._C.DisableTorchFunction():
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            return False
        if not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor):
            return False
        # FSDP frees a storage under its tensors.
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        end = tensor.storage_offset() + sum((n - 1) * step for n, step in steps) + 1
        return tensor.numel() > 0 and (
            end * tensor.element_size() <= tensor.untyped_storage().nbytes()
        )


def elements(tensor: torch.Tensor) -> np.ndarray:
    """Return a view of a plain CPU tensor. It does not keep the memory alive."""
    with torch._C.DisableTorchFunction():
        size = tensor.element_size()
        layout = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(step * size for step in tensor.stride()),
            "typestr": f"|V{size}",
        }
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def checksum(tensor: torch.Tensor) -> int:
    """Return 32 bits that depend on a plain tensor's values, and not on its layout.

    A CRC of all the bytes would take several times as long as reading them.
    """
    with torch._C.DisableTorchFunction():
        on_host = tensor if tensor.is_cpu else tensor.detach().cpu()
    data = np.ascontiguousarray(elements(on_host)).reshape(-1).view(np.uint8)
    cut = len(data) - len(data) % (8 * _ROW_WORDS)
    sums = data[:cut].view(np.uint64).reshape(-1, _ROW_WORDS).sum(axis=1)
    return zlib.crc32(data[cut:].data, zlib.crc32(sums.data))


def memory_order(tensor: torch.Tensor) -> list[int] | None:
    """Return the dimensions from the fastest, or None if the tensor has gaps."""
    order, expected = [], 1
    steps = zip(tensor.stride(), tensor.shape, strict=True)
    long = [(step, n) for step, n in steps if n != 1]
    for dimension, (step, n) in sorted(enumerate(long), key=lambda item: item[1]):
        if step != expected:
            return None
        order.append(dimension)
        expected *= n
    return order
