"""Tensors of every dtype and layout, as plain descriptions and raw bytes.

A description is `(layout, device, gradient, *parts)`, where `gradient` is False, True
or COMPUTED. A dense part is `(dtype, shape, arrangement, data)`, where `data` is the
bytes themselves or the index of a buffer.
"""

from collections.abc import Mapping, Sequence

import torch

COMPUTED = 2  # requires grad, and is no leaf where it comes from
PICKLED = "pickled"  # the layout of a subclass that pickles itself

DeviceMap = Mapping[torch.device, torch.device]

VALUES_IN_A_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}
CPU = torch.device("cpu")
ROW_COMPRESSED = {"csr": torch.sparse_csr, "bsr": torch.sparse_bsr}
COMPRESSED = {"csc": torch.sparse_csc, "bsc": torch.sparse_bsc, **ROW_COMPRESSED}


def tensor_over(
    buffer: memoryview, dtype: torch.dtype, shape: Sequence[int]
) -> torch.Tensor:
    """Return a tensor over the buffer's memory that autograd does not see as a view."""
    flat = torch.frombuffer(buffer, dtype=dtype)
    return flat if len(shape) == 1 else flat.resize_(shape)


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=CPU).set_(tensor.untyped_storage())
