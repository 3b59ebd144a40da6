"""Small tensors of one dtype travel as one bundle, which is far cheaper.

The first is described as `(BUNDLE, None, gradient, (dtype, shapes, data))`, and the
others have the first one's index for that part. Each arrives with a storage of its own.
"""

import collections
import itertools
import operator
from collections.abc import Collection, Sequence

import torch

from rpcbackends._wire.buffers import address_of, copy_holding_gil

BUNDLE = "bundle"
FEWEST = 4
_FEWEST_ALIKE = 8
# Up to here, the receiver's copy of a tensor costs less than a buffer of its own.
_MOST_BYTES = 96 << 10

_Tensor = torch.Tensor
_traits = operator.attrgetter("layout", "is_cpu", "is_nested")
_ORDINARY = torch.strided, True, False
# Not every dtype can be copied by torch, as taking a bundle apart needs.
_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


def find_bundles(
    tensors: Sequence[torch.Tensor], taken: Collection[int]
) -> list[list[int]]:
    """Return the indexes of each bundle's tensors, leaving out those that are taken.

    Tensors of one shape get a bundle to themselves, which one operator takes apart.
    """
    alike = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        if (
            type(tensor) is _Tensor
            and _traits(tensor) == _ORDINARY
            and 0 < tensor.nbytes <= _MOST_BYTES
            and index not in taken
            and tensor.is_contiguous()
            and not tensor.is_neg()
            and tensor.data_ptr()
        ):
            alike[tensor.dtype, tensor.shape].append(index)
    found: dict[object, list[int]] = collections.defaultdict(list)
    for (dtype, shape), indexes in alike.items():
        if dtype in _DTYPES:
            found[dtype, shape if len(indexes) >= _FEWEST_ALIKE else None] += indexes
    return [sorted(indexes) for indexes in found.values() if len(indexes) >= FEWEST]


def copy_into(
    buffer: memoryview, tensors: Sequence[torch.Tensor], sizes: Sequence[int]
) -> None:
    # Not `torch.cat`, which gives up the GIL, and which autocast would alter.
    targets = itertools.accumulate(sizes, initial=address_of(buffer))
    list(map(copy_holding_gil, targets, map(_Tensor.data_ptr, tensors), sizes))
