"""Joins requests into one call, and takes its result apart again."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rpcbackends.service.numerics import Gradients
from rpcbackends.service.serializer import Packed
from rpcbackends.service.serving.padding import OutputShapes, Padding, shapes_at
from rpcbackends.service.serving.request import Work
from rpcbackends.service.structure import has_plain_data

Shapes = Sequence[Sequence[int]]


class Unbatchable(Exception):
    """These requests must run apart."""


class BatchSlice(NamedTuple):
    """Where one request lies in the tensors of a batch. A lone one has no `start`."""

    start: int | None
    input_shapes: Shapes
    output_shapes: Shapes

    def window(self, tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return tensor if self.start is None else _window(tensor, self.start, shape)

    def of(self, output: Packed) -> Packed:
        return output.holding(
            list(map(self.window, output.tensors, self.output_shapes))
        )


def _window(tensor: torch.Tensor, start: int, shape: Sequence[int]) -> torch.Tensor:
    return tensor[(slice(start, start + shape[0]), *map(slice, shape[1:]))]


class Batcher:
    """One handler's way of batching."""

    def __init__(self, padding: Padding | None) -> None:
        self._padding = padding
        self._outputs = OutputShapes()

    def mark(self, work: Work) -> None:
        """Give work its `batch_key`, if all its tensors have the same rows."""
        tensors = work.tensors()
        rows = {tensor.shape[0] if tensor.ndim else 0 for tensor in tensors}
        if len(rows) != 1 or 0 in rows:
            return
        shapes: list[Any] = [tensor.shape[1:] for tensor in tensors]
        bucket = None
        if (padding := self._padding) is not None and not work.is_backward:
            work.length = padding._length_of(work.inputs)
            if work.length is not None:
                bucket, dim = padding._bucket_of(work.length), padding.dim
                shapes = [(t.ndim, t.shape[1:dim], t.shape[dim + 1 :]) for t in tensors]
        form = (
            work.request.method,
            work.request.evaluation,
            work.inputs.structure,
            work.inputs.hints,
            work.wanted,
            tuple(gradient is None for gradient in work.gradients),
            tuple(zip([tensor.dtype for tensor in tensors], shapes, strict=True)),
        )
        work.batch_key, work.rows = (form, bucket), rows.pop()

    def may_join(self, first: Work, other: Work) -> bool:
        """Say whether work of one `batch_key` can run together yet."""
        if first.length == other.length:
            return True
        return self._outputs.patterns(form_of(first)) is not None

    def join(self, works: Sequence[Work]) -> Packed:
        inputs = works[0].inputs
        if len(works) == 1:
            return inputs
        columns = zip(*(work.inputs.tensors for work in works), strict=True)
        if self._padding is None or not differ_in_length(works):
            return inputs.holding(list(map(_concatenate, columns)))
        return inputs.holding(list(map(_pad, columns, self._padding._fills(inputs))))

    def slices(self, works: Sequence[Work], output: Packed) -> list[BatchSlice]:
        """Say which part of `output` is whose, or raise Unbatchable."""
        first, shapes = works[0], _shapes(output)
        if first.length is not None and not differ_in_length(works):
            self._outputs.learn(form_of(first), first.length, output)
        if len(works) == 1:
            return [BatchSlice(None, _shapes(first.inputs), shapes)]
        # Plain data was computed from every caller's rows, so it is nobody's to keep.
        if has_plain_data(output.structure):
            raise Unbatchable("plain data in the output cannot be split by row")
        *starts, rows = itertools.accumulate((work.rows for work in works), initial=0)
        patterns: Any = [shape[1:] for shape in shapes]
        if differ_in_length(works):
            patterns = self._outputs.patterns(form_of(first)) or []
        lengths = [work.length or 0 for work in works]
        if shapes != shapes_at(patterns, rows, max(lengths)):
            raise Unbatchable("the output's shapes do not follow those of the batch")
        return [
            BatchSlice(
                start, _shapes(work.inputs), shapes_at(patterns, work.rows, length)
            )
            for start, work, length in zip(starts, works, lengths, strict=True)
        ]


def join_gradients(works: Sequence[Work]) -> Gradients:
    if len(works) == 1:
        return works[0].gradients
    columns: Any = zip(*(work.gradients for work in works), strict=True)
    return [None if column[0] is None else torch.cat(column) for column in columns]


def form_of(work: Work) -> Any:
    assert isinstance(work.batch_key, tuple)
    return work.batch_key[0]


def _shapes(packed: Packed) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in packed.tensors]


def differ_in_length(works: Sequence[Work]) -> bool:
    return any(work.length != works[0].length for work in works)


def _concatenate(column: Sequence[torch.Tensor]) -> torch.Tensor:
    with torch.no_grad():
        return torch.cat(list(column)).requires_grad_(column[0].requires_grad)


def _pad(column: Sequence[torch.Tensor], fill: float) -> torch.Tensor:
    rows, *others = zip(*(tensor.shape for tensor in column), strict=True)
    joined = column[0].new_full([sum(rows), *map(max, others)], fill)
    starts = itertools.accumulate(rows, initial=0)
    for tensor, start in zip(column, starts, strict=False):
        _window(joined, start, tensor.shape).copy_(tensor)
    return joined
