"""Divides a stage's inputs among its members, and joins their outputs.

`parts` gives each member's part of the batch. Members with the same part compute the
same outputs, and each needs their whole gradient. Members with different parts have
their gradients averaged, where one process would add them. So each output's gradient
is multiplied by the number of parts, and each input's divided by that of the members.
"""

from typing import Any

import torch

from rpcbackends._torch import flatten, unflatten
from rpcbackends.nn.parts import find_parts


class _Merge(torch.autograd.Function):
    """Returns the first of some equal tensors, and gives each the scaled gradient."""

    @staticmethod
    def forward(ctx: Any, factor: float, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.factor = factor
        return tensors[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        scaled = None if gradient is None else gradient * ctx.factor
        return None, *[scaled] * (len(ctx.needs_input_grad) - 1)


def _flatten(value: Any, role: str) -> tuple[list[Any], Any]:
    leaves, structure = flatten(value)
    for leaf in leaves:
        if not torch.is_tensor(leaf) and any(map(torch.is_tensor, find_parts([leaf]))):
            raise TypeError(
                f"A RemoteStage cannot reach the tensors inside a "
                f"{type(leaf).__name__} among its {role}. Put them in lists, tuples "
                "or dicts"
            )
    return leaves, structure


def split(inputs: Any, parts: list[int], dim: int) -> tuple[list[Any], list[int]]:
    """Return each member's inputs, and the size of each part of the batch."""
    leaves, structure = _flatten(inputs, "arguments")
    count = max(parts) + 1
    shapes = [leaf.shape for leaf in leaves if torch.is_tensor(leaf) and leaf.dim()]
    lengths = {shape[dim] if len(shape) > dim else None for shape in shapes}
    if count > 1 and (len(lengths) != 1 or None in lengths):
        raise ValueError(
            f"A data-parallel stage needs the batch in dimension {dim} of every tensor "
            f"argument, but got the shapes {[tuple(shape) for shape in shapes]}"
        )
    total = (lengths.pop() or 0) if count > 1 else 0
    sizes = [total // count + (part < total % count) for part in range(count)]
    pieces = []
    for leaf in leaves:
        if torch.is_tensor(leaf) and leaf.requires_grad and torch.is_grad_enabled():
            leaf = _Merge.apply(1 / len(parts), leaf)
        is_batch = count > 1 and torch.is_tensor(leaf) and leaf.dim()
        pieces.append(leaf.split(sizes, dim) if is_batch else [leaf] * count)
    return [unflatten([p[part] for p in pieces], structure) for part in parts], sizes


def join(results: list[Any], parts: list[int], sizes: list[int], dim: int) -> Any:
    flat = [_flatten(result, "outputs") for result in results]
    structure = flat[0][1]
    if any(other != structure for _, other in flat):
        raise RuntimeError("The members of a stage returned differently built outputs")
    columns = zip(*(leaves for leaves, _ in flat), strict=True)
    return unflatten(
        [_join(column, parts, sizes, dim) for column in columns], structure
    )


def _join(
    outputs: tuple[Any, ...], parts: list[int], sizes: list[int], dim: int
) -> Any:
    first = outputs[0]
    if not torch.is_tensor(first):
        if isinstance(first, int | float | str) and len(set(map(repr, outputs))) > 1:
            raise RuntimeError(f"The members of a stage disagree: they gave {outputs}")
        return first
    pieces = []
    for part, size in enumerate(sizes):
        equals = [out for out, own in zip(outputs, parts, strict=True) if own == part]
        piece = equals[0]
        if len(sizes) > 1 and (piece.dim() <= dim or piece.shape[dim] != size):
            raise ValueError(
                f"A data-parallel stage must return the batch in dimension {dim}, but "
                f"gave the shape {tuple(piece.shape)} for {size} samples. Compute a "
                "loss outside the stage, or return one for each sample"
            )
        if not all(_agree(piece, other) for other in equals[1:]):
            raise RuntimeError(
                "The tensor-parallel members of a stage returned different outputs. "
                "Have the module return whole tensors or DTensors, and give them "
                "the same seed if it uses dropout on what they share"
            )
        pieces.append(_Merge.apply(len(sizes), *equals))
    return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]


def _agree(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape:
        return False
    if not first.is_floating_point():
        return first.equal(second)
    close = 16 * torch.finfo(first.dtype).eps
    return torch.allclose(first.detach(), second.detach(), close, close, equal_nan=True)
