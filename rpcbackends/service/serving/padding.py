"""Lets requests of different lengths share a batch."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rpcbackends._arguments import check_positive
from rpcbackends.service.serializer import Packed
from rpcbackends.service.structure import unflatten

_REMEMBERED_FORMS = 256

# An output's dimensions after the first. None stands for the request's length.
Pattern = tuple[int | None, ...]


@dataclass(frozen=True, kw_only=True)
class Padding:
    """Lets a handler batch requests of different lengths.

    Inputs are padded at the end to the longest in the batch, and each caller's outputs
    and gradients are cut back to its own length. Padding starts once two lengths have
    run, which shows the output dimensions that follow the length.

    Lengths stay apart if an output dimension varies in another way, as after a stride.
    So they do if the handler reads the padding, as `x[:, -1]` does, since it then fails
    the check of batches. An output without rows, such as a loss, makes its requests run
    one by one. A call with an integer argument other than 0, such as `logits_to_keep`,
    may count from the end, and is never padded.

    Attributes:
        mask: The keyword or dict key of the mask, which is padded with zeros. Calls
            without it are not padded. None promises that the handler needs no mask.
        value: What other tensors are padded with.
        values: Exceptions to `value` by keyword or key, such as `{"labels": -100}`.
        dim: The dimension to pad. A call whose tensors disagree on its size is not
            padded.
        bucket: Join only lengths that round up to the same multiple of this.
    """

    mask: str | None
    value: float = 0
    values: Mapping[str, float] = field(default_factory=dict)
    dim: int = 1
    bucket: int | None = None

    def __post_init__(self) -> None:
        check_positive(dim=self.dim, bucket=self.bucket)
        if not isinstance(self.mask, str | None):
            raise TypeError(f"mask is a keyword's name or None, not {self.mask!r}")

    def _length_of(self, inputs: Packed) -> int | None:
        """Return the one size of `dim`, or None if the call must not be padded."""
        if self.mask is not None and self.mask not in _names(inputs):
            return None
        if _has_position(unflatten(inputs.structure, inputs.tensors)):
            return None
        lengths = {t.shape[self.dim] for t in inputs.tensors if t.ndim > self.dim}
        return lengths.pop() if len(lengths) == 1 else None

    def _bucket_of(self, length: int) -> int:
        return math.ceil(length / self.bucket) if self.bucket else 0

    def _fills(self, inputs: Packed) -> list[float]:
        by_name: dict[Any, float] = dict(self.values)
        if self.mask is not None:
            by_name.setdefault(self.mask, 0)
        return [by_name.get(name, self.value) for name in _names(inputs)]


def _has_position(value: Any) -> bool:
    """Whether an integer may count from the end, as `logits_to_keep` does."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_has_position, value))
    return type(value) is int and value != 0


def _names(inputs: Packed) -> list[Any]:
    """Return the nearest key above each tensor, or None."""
    leaf = object()

    def visit(value: Any, name: Any) -> Iterator[Any]:
        if value is leaf:
            yield name
        elif isinstance(value, dict):
            for key, item in value.items():
                yield from visit(item, key)
        elif isinstance(value, list | tuple):
            for item in value:
                yield from visit(item, name)

    return list(visit(unflatten(inputs.structure, [leaf] * len(inputs.tensors)), None))


class _ObservedShapes(NamedTuple):
    length: int
    shapes: list[tuple[int, ...]]
    patterns: list[Pattern] | None = None


class OutputShapes:
    """Learns which dimensions of the outputs follow the length, for each form of call.

    One run cannot tell: 384 features look just like 384 tokens. Two lengths can.
    """

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, _ObservedShapes] = OrderedDict()

    def patterns(self, form: Hashable) -> list[Pattern] | None:
        observed = self._known.get(form)
        return None if observed is None else observed.patterns

    def learn(self, form: Hashable, length: int, output: Packed) -> None:
        """Take note of a run without padding."""
        new = _ObservedShapes(length, [tuple(t.shape[1:]) for t in output.tensors])
        # Threads that race here can lose an observation, which only delays the padding.
        old = self._known.get(form, new)
        if old.length != length:
            old = new._replace(patterns=_patterns(old, new))
        self._known[form] = old
        if len(self._known) > _REMEMBERED_FORMS:
            self._known.popitem(last=False)


def _patterns(old: _ObservedShapes, new: _ObservedShapes) -> list[Pattern] | None:
    """Return None if a dimension varies in some other way, as after a stride."""
    if list(map(len, old.shapes)) != list(map(len, new.shapes)):
        return None
    patterns = []
    for before, after in zip(old.shapes, new.shapes, strict=True):
        pairs = list(zip(before, after, strict=True))
        if any(a != b and (a, b) != (old.length, new.length) for a, b in pairs):
            return None
        patterns.append(tuple(a if a == b else None for a, b in pairs))
    return patterns


def shapes_at(patterns: list[Pattern], rows: int, length: int) -> list[tuple[int, ...]]:
    return [(rows, *(length if n is None else n for n in p)) for p in patterns]
