"""Builds tensors from descriptions, which may have come from anyone."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from rpcbackends import _torch
from rpcbackends._torch import (
    per_channel_quantized,
    per_tensor_quantized,
)
from rpcbackends._wire import jagged
from rpcbackends._wire.buffers import copy_memory
from rpcbackends._wire.dense import DTYPES
from rpcbackends._wire.descriptions import (
    COMPRESSED,
    CPU,
    VALUES_IN_A_BYTE,
    DeviceMap,
    storage_bytes,
    tensor_over,
)
from rpcbackends.errors import SerializationError


def read_tensor(
    description: Sequence[Any],
    buffers: Sequence[memoryview],
    device_map: DeviceMap | None = None,
    earlier: Sequence[torch.Tensor] = (),
) -> torch.Tensor:
    """Build the tensor, as a leaf. A large one has its buffer as storage.

    It may share the memory of one that came `earlier` in the same message.
    """
    layout, device, requires_grad = description[:3]
    target = None
    if device is not None or (device_map and layout != "meta"):
        source = CPU if device is None else torch.device(device)
        target = (device_map or {}).get(source, source)
    if layout == "dense":
        tensor = _read_dense(description[3], buffers, target)
    elif layout == "twin":
        tensor = earlier[description[3]].detach()
    elif layout == "view":
        tensor = _read_view(description[3:], buffers, target, earlier)
    elif layout == "jagged":
        tensor = _read_jagged(description[3:], buffers, target)
    else:
        tensor = _read_composite(layout, description[3:], buffers)
        tensor = tensor if target is None else tensor.to(target)
    return tensor.requires_grad_() if requires_grad else tensor


def read_bundle(
    part: Sequence[Any], buffers: Sequence[memoryview], device_map: DeviceMap | None
) -> Iterator[torch.Tensor]:
    dtype_name, shapes, data = part
    sizes = list(map(math.prod, shapes))
    flat = _read_dense((dtype_name, (sum(sizes),), None, data), buffers)
    if device_map:
        flat = flat.to(device_map.get(CPU, CPU))
    pieces: Any
    if shapes.count(shapes[0]) == len(shapes):
        # Each operator gives up the GIL, which is slow to get back among busy threads.
        pieces = torch.unbind_copy(flat.view(len(shapes), *shapes[0]))  # type: ignore[func-returns-value]
        return iter(pieces)
    pieces = torch.split_with_sizes_copy(flat, sizes)  # type: ignore[func-returns-value]
    for piece, shape in zip(pieces, shapes, strict=True):
        if len(shape) != 1:
            piece.resize_(shape)  # unlike `view`, this leaves it a tensor of its own
    return iter(pieces)


def _read_dense(
    part: Sequence[Any],
    buffers: Sequence[memoryview],
    device: torch.device | None = None,
) -> torch.Tensor:
    dtype_name, shape, arrangement, data = part
    dtype = DTYPES[dtype_name]
    stored = shape
    if arrangement is not None:
        order, repeated, has_gaps = arrangement
        stored = [1 if dim in repeated else shape[dim] for dim in order]
    if type(data) is not bytes:
        data = buffers[data]
    size = len(data)
    if math.prod(stored) * dtype.itemsize != size or (stored and min(stored) < 0):
        raise SerializationError(
            f"{size} bytes are not a {dtype_name} tensor of shape {list(shape)}"
        )
    if type(data) is bytes:
        tensor = torch.empty(stored, dtype=dtype, device=CPU)
        if size:
            copy_memory(tensor.data_ptr(), data, size)
    else:
        tensor = tensor_over(data, dtype, stored)
    if device is not None:  # first, since moving a view would fill it out
        tensor = tensor.to(device)
    if arrangement is None:
        return tensor
    tensor = tensor.permute([order.index(dim) for dim in range(len(shape))])
    if has_gaps and tensor.is_contiguous():
        tensor = _with_gaps(tensor)
    return tensor.expand(shape).detach()


def _read_view(
    parts: Sequence[Any],
    buffers: Sequence[memoryview],
    device: torch.device | None,
    earlier: Sequence[torch.Tensor],
) -> torch.Tensor:
    source, dtype_name, (shape, strides), offset, (is_conj, is_neg) = parts
    is_first = not isinstance(source, int)
    other = _read_dense(source, buffers, device) if is_first else earlier[source]
    dtype, storage = DTYPES[dtype_name], other.untyped_storage()
    if other.dtype == dtype and not (other.is_conj() or other.is_neg()):
        block = other.detach()  # which also shares the count of changes in place
    else:
        block = torch.empty(0, dtype=dtype, device=other.device)
        block.set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))
    tensor = block.as_strided(shape, strides, offset)  # which checks the bounds
    tensor = tensor.conj() if is_conj else tensor
    return (_torch.negative_view(tensor) if is_neg else tensor).detach()


def _read_jagged(
    parts: Sequence[Any], buffers: Sequence[memoryview], device: torch.device | None
) -> torch.Tensor:
    values, rows, shape = parts
    offsets, lengths = (
        named
        and jagged.intern(named[0], _read_unexpanded(named[1], buffers).to(device))
        for named in rows
    )
    return _torch.jagged_view(
        _read_dense(values, buffers, device), offsets, lengths, *shape
    ).detach()


def _read_unexpanded(
    part: Sequence[Any], buffers: Sequence[memoryview]
) -> torch.Tensor:
    """Read a part that will be copied, so may not be expanded beyond its bytes."""
    tensor = _read_dense(part, buffers)
    if tensor.nbytes > tensor.untyped_storage().nbytes():
        raise SerializationError("a part of a tensor claims more than its data")
    return tensor


def _read_packed(
    dtype: torch.dtype, shape: Sequence[int], data: torch.Tensor, scheme: Sequence[Any]
) -> torch.Tensor:
    size = -(-math.prod(shape) // VALUES_IN_A_BYTE[dtype])
    if data.shape != (size,):
        raise SerializationError(f"a {dtype} tensor claims more than its data")
    tensor = _torch.empty_quantized(shape, dtype, *scheme)
    storage_bytes(tensor).zero_()[:size].copy_(data)
    return tensor


def _with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """Return an equal tensor that is not contiguous, as the sender's was not."""
    sizes = list(tensor.shape)
    wide = [dim for dim, size in enumerate(sizes) if size > 1]
    if len(wide) < 2:
        return tensor.new_zeros([*sizes, 2])[..., 0].copy_(tensor)
    sizes[wide[-1]] += 1
    return (
        tensor.new_zeros(sizes).narrow(wide[-1], 0, sizes[wide[-1]] - 1).copy_(tensor)
    )


def _read_composite(
    layout: str, parts: Sequence[Any], buffers: Sequence[memoryview]
) -> torch.Tensor:
    def dense(part: Sequence[Any]) -> torch.Tensor:
        return _read_dense(part, buffers)

    def unexpanded(part: Sequence[Any]) -> torch.Tensor:
        return _read_unexpanded(part, buffers)

    described: Any = (layout, *parts)
    match described:
        case "coo", shape, indices, values, coalesced:
            return torch.sparse_coo_tensor(
                dense(indices),
                dense(values),
                shape,
                device=CPU,
                is_coalesced=coalesced,
                check_invariants=True,
            )
        case name, shape, compressed, plain, values if name in COMPRESSED:
            # Unchecked: torch's own operations return unsorted indices, which its
            # check refuses.
            return torch.sparse_compressed_tensor(
                dense(compressed),
                dense(plain),
                dense(values),
                shape,
                layout=COMPRESSED[name],
                device=CPU,
                check_invariants=False,
            )
        case "meta", dtype, shape, strides:
            return torch.empty_strided(
                shape, strides, dtype=DTYPES[dtype], device="meta"
            )
        case "packed", dtype, shape, data, scheme:
            scheme = [
                p if isinstance(p, int | float) else unexpanded(p) for p in scheme
            ]
            return _read_packed(DTYPES[dtype], shape, unexpanded(data), scheme)
        case "nested", dtype, pieces:
            return torch.nested.nested_tensor(
                [unexpanded(piece) for piece in pieces],
                dtype=DTYPES[dtype],
            )
        case "quantized", values, scale, zero:
            return per_tensor_quantized(unexpanded(values), scale, zero)
        case "per_channel", values, scales, zeros, axis:
            return per_channel_quantized(
                unexpanded(values), dense(scales), dense(zeros), axis
            )
        case "mkldnn", values:
            return unexpanded(values).to_mkldnn()
    raise SerializationError(f"a tensor of layout {layout!r} cannot be read")
