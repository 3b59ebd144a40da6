"""Writes tensors as descriptions and raw bytes; `descriptions.py` gives the format.

Pickling a tensor sends its whole storage, with bytes that the tensor does not show.
Here only what it shows travels, and its layout is kept: the order of its strides, its
expanded dimensions, and the memory that it shares with the message's other tensors.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import torch

from rpcbackends import _torch
from rpcbackends._torch import (
    is_zero_tensor,
    sparse_indices,
    sparse_values,
)
from rpcbackends._wire import bundles, jagged, sharing
from rpcbackends._wire.buffers import (
    WORTH_CHECKING_BYTES,
    address_of,
    copy_memory,
    room_in_cgroup,
)
from rpcbackends._wire.copying import PendingCopies
from rpcbackends._wire.dense import DTYPES
from rpcbackends._wire.descriptions import (
    COMPRESSED,
    COMPUTED,
    CPU,
    PICKLED,
    ROW_COMPRESSED,
    VALUES_IN_A_BYTE,
    DeviceMap,
    storage_bytes,
    tensor_over,
)
from rpcbackends._wire.subclasses import as_plain, pickles_itself
from rpcbackends.errors import SerializationError

INLINE_BYTES = 16 << 10  # up to here, data travels inside the message's header
# So does a larger tensor while the header stays within this: a buffer costs more.
_INLINE_ROOM = 48 << 10
Allocate = Callable[[int], memoryview]
_Tensor = torch.Tensor
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_COMPRESSED_NAMES = {layout: name for name, layout in COMPRESSED.items()}


class TensorWriter:
    """Describes tensors, and copies their data so that later changes do not travel."""

    _bytes = 0  # in `buffers`
    _most_bytes: float | None = None  # asked of the cgroup once the value is large

    def __init__(
        self,
        allocate: Allocate,
        device_map: DeviceMap | None,
        pending: PendingCopies | None = None,
    ) -> None:
        self._allocate = allocate
        self._device_map = device_map
        self._pending = pending
        self._inline_room = _INLINE_ROOM
        self.buffers: list[memoryview] = []

    def describe_all(
        self, tensors: list[torch.Tensor], pickle: Callable[..., tuple[Any, ...]]
    ) -> list[tuple[Any, ...]]:
        """Describe each tensor. `pickle` gives the parts of one that pickles itself."""
        if len(tensors) == 1 and type(tensors[0]) is _Tensor:
            return [self._describe(tensors[0], _gradient_of(tensors[0]))]
        plain = [t if type(t) is _Tensor else as_plain(t) for t in tensors]
        shared: dict[int, tuple[Any, ...]] = {}
        for group in sharing.find_groups(plain):
            shared |= self._share(group, plain)
        bundled: dict[int, Any] = {}
        if len(plain) >= bundles.FEWEST and not self._device_map:
            for indexes in bundles.find_bundles(plain, shared):
                bundled |= dict.fromkeys(indexes, indexes[0])
                bundled[indexes[0]] = self._bundle([plain[at] for at in indexes])
        descriptions = []
        for index, tensor in enumerate(plain):
            gradient = _gradient_of(tensors[index])
            description: tuple[Any, ...]
            if index in bundled:
                description = bundles.BUNDLE, None, gradient, bundled[index]
            elif index in shared:
                layout, *parts = shared[index]
                description = layout, self._device_of(tensor), gradient, *parts
            elif type(tensor) is not _Tensor and pickles_itself(tensor):
                description = PICKLED, None, gradient, *pickle(tensor, self)
            else:
                description = self._describe(tensor, gradient)
            descriptions.append(description)
        return descriptions

    def _bundle(self, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
        sizes = [tensor.nbytes for tensor in tensors]
        total = sum(sizes)
        is_inline = total <= self._inline_room
        buffer = memoryview(bytearray(total)) if is_inline else self._new_buffer(total)
        bundles.copy_into(buffer, tensors, sizes)
        self._inline_room -= total * is_inline
        data = bytes(buffer) if is_inline else len(self.buffers) - 1
        shapes = [tuple(tensor.shape) for tensor in tensors]
        return _DTYPE_NAMES[tensors[0].dtype], shapes, data

    def _describe(self, tensor: torch.Tensor, gradient: int) -> tuple[Any, ...]:
        device = None
        if not tensor.is_cpu or self._device_map:
            device = self._device_of(tensor)
            if tensor.is_meta:
                shape = (tuple(tensor.shape), tensor.stride())
                return "meta", None, gradient, _DTYPE_NAMES[tensor.dtype], *shape
        if (
            tensor.layout is not torch.strided
            or tensor.is_quantized
            or tensor.is_nested
        ):
            layout, *parts = self._composite(tensor.detach())
        elif tensor.is_contiguous() or not _overlaps_itself(tensor):
            return "dense", device, gradient, self._dense(tensor)
        else:
            start = _address(tensor)
            span = sharing.Span(start, start + sharing.extent(tensor), 0)
            layout, *parts = self._share([span], [tensor])[0]
        return layout, device, gradient, *parts

    def _device_of(self, tensor: torch.Tensor) -> str | None:
        if tensor.is_cpu and not self._device_map:
            return None
        return str((self._device_map or {}).get(tensor.device, tensor.device))

    def _share(
        self, group: list[sharing.Span], tensors: list[torch.Tensor]
    ) -> dict[int, tuple[Any, ...]]:
        """Return the layouts and parts of tensors that share memory, by index."""
        twins = sharing.twins_in(group, tensors)
        found: dict[int, Any] = {
            index: ("twin", first) for index, first in twins.items()
        }
        views = [span for span in group if span.place not in twins]
        if len(views) == 1 and twins:
            return found
        block, start = sharing.gather(views, tensors)
        first = min(span.place for span in views)
        for span in views:
            tensor = tensors[span.place]
            found[span.place] = (
                "view",
                self._dense(block) if span.place == first else first,
                _DTYPE_NAMES[tensor.dtype],
                (tuple(tensor.shape), tensor.stride()),
                (span.start - start) // tensor.itemsize,
                (tensor.is_conj(), tensor.is_neg()),
            )
        return found

    def add_bytes(self, data: bytes | memoryview) -> bytes | int:
        """Copy bytes into the message. Return them if inline, or a buffer's index."""
        if len(data) <= INLINE_BYTES:
            return bytes(data)
        self._new_buffer(len(data))[:] = data
        return len(self.buffers) - 1

    def _new_buffer(self, size: int) -> memoryview:
        self._bytes += size
        if self._bytes >= WORTH_CHECKING_BYTES:
            if self._most_bytes is None:
                self._most_bytes = room_in_cgroup(self._bytes)
            if self._bytes > self._most_bytes:
                raise SerializationError(
                    "cannot copy the value for sending: the cgroup's limit leaves only "
                    f"{self._most_bytes} bytes of memory free"
                )
        self.buffers.append(self._allocate(size))
        return self.buffers[-1]

    def _dense(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        dtype, shape = _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)
        arrangement = None
        if not tensor.is_contiguous():
            tensor, arrangement = _in_memory_order(tensor.detach())
        size = tensor.nbytes
        as_stored = (
            tensor.is_cpu
            and not (tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor))
            and (arrangement is None or tensor.is_contiguous())
        )
        if size <= INLINE_BYTES or size <= self._inline_room:
            self._inline_room -= size
            if not as_stored:
                like = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
                tensor = like.copy_(tensor.detach())
            data = ctypes.string_at(_address(tensor), size) if size else b""
            return dtype, shape, arrangement, data
        buffer = self._new_buffer(size)
        if as_stored and self._pending is not None:
            self._pending.add(buffer, _address(tensor), tensor)
        elif as_stored:
            copy_memory(address_of(buffer), _address(tensor), size)
        else:
            tensor_over(buffer, tensor.dtype, tensor.shape).copy_(tensor.detach())
        return dtype, shape, arrangement, len(self.buffers) - 1

    def _composite(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        dense, layout = self._dense, tensor.layout
        if layout is torch.jagged:
            return self._jagged(tensor)
        tensor = tensor.cpu()
        if tensor.is_nested:
            parts = [dense(part.contiguous()) for part in tensor.unbind()]
            return "nested", _DTYPE_NAMES[tensor.dtype], parts
        if tensor.dtype in VALUES_IN_A_BYTE:
            return self._packed(tensor)
        if tensor.is_quantized:
            values = dense(tensor.int_repr())
            if tensor.qscheme() is torch.per_tensor_affine:
                return "quantized", values, tensor.q_scale(), tensor.q_zero_point()
            scales = dense(tensor.q_per_channel_scales())
            zeros = dense(tensor.q_per_channel_zero_points())
            return "per_channel", values, scales, zeros, tensor.q_per_channel_axis()
        if tensor.is_mkldnn:
            return "mkldnn", dense(tensor.to_dense())
        shape = tuple(tensor.shape)
        if layout is torch.sparse_coo:
            indices, values = (
                dense(sparse_indices(tensor)),
                dense(sparse_values(tensor)),
            )
            return "coo", shape, indices, values, tensor.is_coalesced()
        name = _COMPRESSED_NAMES[layout]
        if name in ROW_COMPRESSED:
            indices = tensor.crow_indices(), tensor.col_indices()
        else:
            indices = tensor.ccol_indices(), tensor.row_indices()
        return name, shape, *map(dense, indices), dense(tensor.values())

    def _jagged(self, tensor: Any) -> tuple[Any, ...]:
        rows = [
            None if part is None else (jagged.name_of(part), self._dense(part))
            for part in (tensor.offsets(), tensor.lengths())
        ]
        shape = _torch.ragged_dimension(tensor), *_torch.row_bounds(tensor)
        return "jagged", self._dense(jagged.shown_values(tensor)), rows, shape

    def _packed(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if tensor.storage_offset() or not tensor.is_contiguous():
            raise SerializationError(
                f"a view of a {tensor.dtype} tensor cannot be sent: torch itself "
                "misreads such views of packed values"
            )
        in_a_byte = VALUES_IN_A_BYTE[tensor.dtype]
        data = storage_bytes(tensor)[: -(-tensor.numel() // in_a_byte)].clone()
        if rest := tensor.numel() % in_a_byte:
            data[-1] &= (1 << 8 // in_a_byte * rest) - 1  # no hidden value travels
        scheme: tuple[Any, ...]
        if tensor.qscheme() is torch.per_tensor_affine:
            scheme = tensor.q_scale(), tensor.q_zero_point()
        else:
            scales = self._dense(tensor.q_per_channel_scales())
            zeros = self._dense(tensor.q_per_channel_zero_points())
            scheme = scales, zeros, tensor.q_per_channel_axis()
        dtype = _DTYPE_NAMES[tensor.dtype]
        return "packed", dtype, tuple(tensor.shape), self._dense(data), scheme


def _gradient_of(tensor: torch.Tensor) -> int:
    return tensor.requires_grad and (tensor.is_leaf or COMPUTED)


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether it shows more bytes than it spans, other than by `expand`."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = math.prod(size for size, stride in steps if stride)
    return tensor.numel() > 0 and count * tensor.itemsize > sharing.extent(tensor)


def _address(tensor: torch.Tensor) -> int:
    address = tensor.data_ptr()
    if not address:
        raise SerializationError("a tensor whose storage was freed cannot be sent")
    return address


def _in_memory_order(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[Any, ...]]:
    """Drop repeated elements, order dimensions by stride, and say how to undo it."""
    strides = tensor.stride()
    repeated = [
        dim for dim, size in enumerate(tensor.shape) if size > 1 and not strides[dim]
    ]
    for dim in repeated:
        tensor = tensor.narrow(dim, 0, 1)
    order = sorted(range(tensor.dim()), key=lambda dim: -strides[dim])
    tensor = tensor.permute(order)
    return tensor, (order, repeated, not tensor.is_contiguous())
