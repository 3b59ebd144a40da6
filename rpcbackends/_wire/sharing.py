"""Tensors that share memory, with each other or with themselves.

Such tensors travel as one block of bytes and a view of it each. Bytes that none of
them shows are zero in the block.
"""

import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy
import torch

_MOST_COMPARED_IN_PAIRS = 16
_MOST_WORK = 10_000  # for NumPy's exact test of one pair


class Span(NamedTuple):
    """The addresses from a tensor's first byte to its last."""

    start: int
    end: int
    place: int  # its index among the message's tensors


def extent(tensor: torch.Tensor) -> int:
    """Return the length of a tensor's span. It must have elements."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def find_groups(tensors: Sequence[torch.Tensor]) -> list[list[Span]]:
    """Return the groups of dense tensors in which some show the same bytes."""
    groups = group_spans(spans_of(tensors))
    return [group for group in groups if _shares(group, tensors)]


def spans_of(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int, int]]:
    """Return the fields of each dense tensor's `Span`, which is slow to make."""
    spans = []
    for index, tensor in enumerate(tensors):
        if (
            type(tensor) is torch.Tensor
            and tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
            and (size := tensor.nbytes)
            and (start := tensor.data_ptr())
        ):
            end = start + (size if tensor.is_contiguous() else extent(tensor))
            spans.append((start, end, index))
    return spans


def group_spans(spans: list[tuple[int, int, int]]) -> Iterable[list[Span]]:
    """Sort the spans, and return each group of two or more that overlap."""
    spans.sort()
    groups: dict[int, list[Span]] = {}  # by the position of their first span
    first = reach = 0
    for position, span in enumerate(spans):
        if span[0] < reach:
            groups.setdefault(first, [Span(*spans[first])]).append(Span(*span))
            reach = max(reach, span[1])
        else:
            first, reach = position, span[1]
    return groups.values()


def twins_in(group: list[Span], tensors: Sequence[torch.Tensor]) -> dict[int, int]:
    """Map the index of each tensor that repeats a view to that of the first."""
    firsts: dict[tuple[object, ...], int] = {}
    twins = {}
    for span in sorted(group, key=lambda span: span.place):
        t = tensors[span.place]
        view = span.start, t.dtype, t.shape, t.stride(), t.is_conj(), t.is_neg()
        if (first := firsts.setdefault(view, span.place)) != span.place:
            twins[span.place] = first
    return twins


def _shares(group: list[Span], tensors: Sequence[torch.Tensor]) -> bool:
    """Spans also overlap where tensors only interleave, as a matrix's columns do."""
    members = [tensors[span.place] for span in group]
    start, end = group[0].start, max(span.end for span in group)
    devices = {tensor.device for tensor in members}
    if len(devices) > 1 or _aligned_start(group, tensors) is None:
        return False
    footprints = [_footprint(tensor) for tensor in members]
    shown = sum(math.prod(shape) for shape, _ in footprints)
    if shown > end - start:
        return True
    offsets = [span.start - start for span in group]
    if len(group) > _MOST_COMPARED_IN_PAIRS:
        marks = torch.zeros(end - start, dtype=torch.bool, device="cpu")
        for offset, footprint in zip(offsets, footprints, strict=True):
            marks.as_strided(*footprint, offset).fill_(True)
        return bool(marks.count_nonzero() < shown)
    # Arrays that are never read: NumPy needs only their addresses.
    memory: Any = (ctypes.c_ubyte * (end - start)).from_address(start)
    arrays = [
        numpy.ndarray(shape, numpy.uint8, memory, offset, strides)
        for offset, (shape, strides) in zip(offsets, footprints, strict=True)
    ]
    try:
        return any(
            numpy.shares_memory(array, other, _MOST_WORK)  # type: ignore[arg-type]
            for position, array in enumerate(arrays)
            for other in arrays[:position]
        )
    except numpy.exceptions.TooHardError:
        return True  # which only costs bytes


def _aligned_start(group: list[Span], tensors: Sequence[torch.Tensor]) -> int | None:
    """Return where a block must begin, for each view to start at a whole element."""
    sizes = {span: tensors[span.place].itemsize for span in group}
    widest = max(group, key=sizes.__getitem__)
    start = group[0].start - (group[0].start - widest.start) % sizes[widest]
    fits = not any((span.start - start) % size for span, size in sizes.items())
    return start if fits else None


def gather(
    group: list[Span], tensors: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, int]:
    """Return the block of bytes for a group, and the address that it stands for."""
    start, end = _aligned_start(group, tensors), max(span.end for span in group)
    assert start is not None
    shown = [(span, _shown_bytes(tensors[span.place])) for span in group]
    for _, data in shown:
        if data.shape == (end - start,):
            return data, start
    block = shown[0][1].new_zeros(end - start)
    for span, data in shown:
        block.as_strided(data.shape, data.stride(), span.start - start).copy_(data)
    return block, start


def _shown_bytes(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    offset = int(tensor.storage_offset()) * tensor.itemsize
    return empty.set_(tensor.untyped_storage(), offset, *_footprint(tensor))


def _footprint(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """Return the shape and strides of the bytes shown, with overlapping runs merged."""
    shape, strides = [tensor.itemsize], [1]
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        step *= tensor.itemsize
        if size == 1 or not step:
            continue
        count, rest = divmod(step, strides[0])
        if not rest and count <= shape[0]:
            shape[0] += (size - 1) * count
        else:
            shape.insert(0, size)
            strides.insert(0, step)
    return shape, strides
