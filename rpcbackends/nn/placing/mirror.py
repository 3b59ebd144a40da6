"""Addresses on the driver for a worker's storage, as safetensors and its like need.

They compare the addresses of all storages to find ties, and then read one shard's
tensors at a time. So a storage gets its address for nothing, and its pages are filled
only while a tensor that was asked for its own address lives.
"""

import mmap
import weakref
from typing import Any, NoReturn

import torch

from rpcbackends._scheduling.signals import finalize
from rpcbackends.nn.placing.channel import Value
from rpcbackends.nn.placing.instructions import DESCRIBE


class Mirror:
    """Stands for a placed tensor's `UntypedStorage`."""

    device = torch.device("cpu")

    def __init__(self, size: int) -> None:
        self._size = size
        self._pages = mmap.mmap(-1, size or 1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._storage = torch.frombuffer(self._pages, dtype=torch.uint8)
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()

    @classmethod
    def of(cls, value: Value) -> "Mirror":
        if value.memory.mirror is None:
            ((_, size),) = value.channel.ask(DESCRIBE, (), [value.id])
            value.memory.mirror = cls(size)
        return value.memory.mirror

    def data_ptr(self) -> int:
        return self._storage.data_ptr() if self._size else 0

    def nbytes(self) -> int:
        return self._size

    size = __len__ = nbytes

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"The storage of a placed tensor is on its worker, and has no {name} here. "
            "Use that of tensor.cpu()"
        )

    def fill(self, value: Value) -> "Lease":
        """Copy a tensor's elements to their addresses, until the lease is dropped."""
        lease = Lease(value)
        self._leases.add(lease)
        finalize(lease, self._release)
        shape, strides, offset, dtype, _, _ = value.form
        (data,) = value.channel.fetch([value])
        for dimension, stride in enumerate(strides):
            if stride == 0 and shape[dimension]:  # no copy may write an element twice
                data = data.narrow(dimension, 0, 1)
        storage: Any = self._storage.untyped_storage()
        view = torch.empty(0, dtype=dtype, device="cpu")
        lease.address = view.set_(storage, offset, data.shape, strides).data_ptr()
        view.copy_(data)
        return lease

    def _release(self) -> None:
        if not list(self._leases):
            self._pages.madvise(mmap.MADV_DONTNEED)


class Lease:
    def __init__(self, value: Value) -> None:
        self.address = 0
        self._state = value.id, value.form, value.memory.writes

    def is_current(self, value: Value) -> bool:
        return self._state == (value.id, value.form, value.memory.writes)
