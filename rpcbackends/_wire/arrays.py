"""NumPy arrays that share memory with other arrays, or with tensors, of one message.

Such an array travels as a tensor of its bytes, so `sharing.py` keeps the overlap.
"""

import types
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from rpcbackends._wire import sharing
from rpcbackends._wire.subclasses import as_plain

# An address, a shape and strides. Unlike an id, it is the same for a view made anew.
Extent = tuple[int, tuple[int, ...], tuple[int, ...]]


def extent_of(array: numpy.ndarray) -> Extent:
    return array.__array_interface__["data"][0], array.shape, array.strides


def find_overlapping(
    arrays: Sequence[numpy.ndarray], tensors: Sequence[torch.Tensor]
) -> set[Extent]:
    """Return the arrays that show some of the same bytes as another, or a tensor."""
    plain = [t if type(t) is torch.Tensor else as_plain(t) for t in tensors]
    if all(array.base is None for array in arrays) and not any(map(_is_lent, plain)):
        return set()
    # Making a tensor of an array is slow, so only those that may overlap get one.
    spans = [(*_bounds(array), ~index) for index, array in enumerate(arrays)]
    groups = sharing.group_spans(spans + sharing.spans_of(plain))
    near = [arrays[~span.place] for group in groups for span in group if span.place < 0]
    groups = sharing.find_groups([*map(as_bytes, near), *plain]) if near else []
    places = (span.place for group in groups for span in group)
    return {extent_of(near[place]) for place in places if place < len(near)}


def _is_lent(tensor: torch.Tensor) -> bool:
    """Whether its memory may be an array's. Torch can resize only its own."""
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_dense and not tensor.untyped_storage().resizable()


def _bounds(array: numpy.ndarray) -> tuple[int, int]:
    """Return the address of its first byte, and the one after its last."""
    address, shape, strides = extent_of(array)
    if array.flags.c_contiguous:
        return address, address + array.nbytes
    reaches = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    start = address + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def directions_of(array: numpy.ndarray) -> tuple[Any, ...]:
    """Return the index that reverses each dimension whose stride is negative."""
    return *(slice(None, None, -1 if step < 0 else 1) for step in array.strides), ...


def as_bytes(array: numpy.ndarray) -> torch.Tensor:
    """Return a tensor over the array, with a last dimension for an element's bytes."""
    address, shape, strides = extent_of(array[directions_of(array)])
    interface = {
        "version": 3,
        "typestr": "|u1",
        "data": (address, False),
        "shape": (*shape, array.itemsize),
        "strides": (*map(abs, strides), 1),
    }
    holder = types.SimpleNamespace(__array_interface__=interface, array=array)
    return torch.from_numpy(numpy.asarray(holder))
