"""NumPy arrays that share memory with other arrays, or with tensors, of one message.

Such an array travels as a tensor of its bytes, so `sharing.py` keeps the overlap.
"""

import types
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from rpcbackends._wire.sharing import find_groups
from rpcbackends._wire.subclasses import as_plain

# An address, a shape and strides. Unlike an id, it is the same for a view made anew.
Extent = tuple[int, tuple[int, ...], tuple[int, ...]]


def extent_of(array: numpy.ndarray) -> Extent:
    return array.__array_interface__["data"][0], array.shape, array.strides


def find_overlapping(
    arrays: Sequence[numpy.ndarray], tensors: Sequence[torch.Tensor]
) -> set[Extent]:
    """Return the arrays that show some of the same bytes as another, or a tensor."""
    are_owners = all(array.base is None for array in arrays)
    if not tensors and (are_owners or len(arrays) == 1):
        return set()
    groups = find_groups([*map(as_bytes, arrays), *map(as_plain, tensors)])
    places = (span.place for group in groups for span in group)
    return {extent_of(arrays[place]) for place in places if place < len(arrays)}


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
