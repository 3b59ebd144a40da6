"""Small tensors of one dtype and shape travel as one stack, which is far cheaper.

The first is described as `(STACK, None, False, dense part)`, and the others have
the first one's index for that part. Each arrives with a storage of its own.
"""

import collections
import ctypes
import itertools
import operator
from collections.abc import Collection, Sequence

import torch

STACK = "stack"
FEWEST = 4

_Tensor = torch.Tensor
_traits = operator.attrgetter("layout", "is_cpu", "is_nested", "requires_grad")
_ORDINARY = torch.strided, True, False, False
# Not every dtype can be copied by torch, as taking a stack apart needs.
_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


def find_stacks(
    tensors: Sequence[torch.Tensor], taken: Collection[int], most_bytes: int
) -> list[list[int]]:
    """Return the indexes of each stack's tensors, leaving out those that are taken."""
    alike = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        if (
            type(tensor) is _Tensor
            and _traits(tensor) == _ORDINARY
            and index not in taken
            and tensor.is_contiguous()
            and not tensor.is_neg()
            and tensor.data_ptr()
        ):
            alike[tensor.dtype, tensor.shape].append(index)
    return [
        indexes
        for (dtype, _), indexes in alike.items()
        if len(indexes) >= FEWEST
        and dtype in _DTYPES
        and 0 < tensors[indexes[0]].nbytes <= most_bytes
    ]


def stacked_bytes(tensors: Sequence[torch.Tensor]) -> bytes:
    # Not `torch.stack`, which gives up the GIL, and which autocast would alter.
    addresses, size = map(_Tensor.data_ptr, tensors), tensors[0].nbytes
    return b"".join(map(ctypes.string_at, addresses, itertools.repeat(size)))
