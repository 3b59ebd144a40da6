"""Splits a nested value into msgpack and its tensors, and joins them again.

The msgpack, called the structure, has a marker in each tensor's place. Dataclasses and
named tuples travel as dicts and tuples, with their field names beside the structure, so
that the receiver builds no class that a stranger names.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy
import torch

from rpcbackends.errors import SerializationError

Fields = tuple[str, ...]


class Record(dict[str, Any]):
    """The dict that a dataclass or a Hugging Face model's output arrives as.

    Read it by key, by attribute or by position, as in `output["logits"]`,
    `output.logits` and `output[0]`. As an attribute, a field that the model left out is
    None. So is a decoder's key-value cache, which does not travel. The reader needs no
    `transformers`.
    """

    _fields: Fields = ()

    def __getattr__(self, name: str) -> Any:
        if _is_public(name) and (name in self or name in self._fields):
            return self.get(name)
        raise AttributeError(f"the record has {list(self)}, but no {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_public(name):
            self[name] = value
        else:
            super().__setattr__(name, value)

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, int | slice):
            return self.to_tuple()[key]
        return super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        """Return the values, in order."""
        return tuple(self.values())


class NamedItems(tuple[Any, ...]):
    """What a named tuple arrives as."""

    _fields: Fields = ()

    def __getattr__(self, name: str) -> Any:
        if _is_public(name) and name in self._fields[: len(self)]:
            return self[self._fields.index(name)]
        raise AttributeError(f"the tuple has {list(self._fields)}, but no {name!r}")


def _is_public(name: str) -> bool:
    """A stranger names the fields, and must not supply `__torch_function__`."""
    return not name.startswith("_")


def with_fields(container: Any, fields: Fields) -> Any:
    named = Record(container) if isinstance(container, dict) else NamedItems(container)
    named._fields = fields
    return named


def fields_of(value: Any) -> Fields | None:
    """Return the names that `value` offers as attributes, if it is of that kind."""
    if isinstance(value, Record):
        return value._fields
    if isinstance(value, tuple):
        # torch.max and its like return tuples that have only the second.
        return getattr(value, "_fields", getattr(value, "__match_args__", None))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return tuple(field.name for field in dataclasses.fields(value))
    return None


def contents(record: Any, fields: Iterable[str]) -> dict[Any, Any]:
    """Return the items of a dataclass, which may be a mapping too."""
    if not isinstance(record, Mapping):
        record = {name: getattr(record, name) for name in fields}
    return {name: item for name, item in record.items() if not _is_cache(item)}


def _is_cache(value: Any) -> bool:
    """Say whether this is the key-value cache that Hugging Face decoders return."""
    return any(
        kind.__name__.endswith("Cache") and kind.__module__.startswith("transformers.")
        for kind in type(value).__mro__
    )


MAX_DEPTH = 32
_SHORT_BYTES = 256

LEAF = msgpack.ExtType(1, b"")
TUPLE = msgpack.ExtType(2, b"")
_SCALARS = (str, int, float, bytes, type(None))
_NUMPY_SCALARS = (numpy.bool_, numpy.integer, numpy.float32, numpy.float16)
_SEQUENCES = (list, tuple)

_NUMPY_DTYPES = {
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
}
ARRAY_DTYPES = frozenset(getattr(torch, name) for name in _NUMPY_DTYPES)


class Hints(NamedTuple):
    """What makes a value more than tensors, dicts and tuples. A reader may ignore it.

    `arrays` are indices of tensors. `records` pair names with the containers that
    have them, numbered in the order in which they begin.
    """

    arrays: frozenset[int] = frozenset()
    records: tuple[tuple[Fields, tuple[int, ...]], ...] = ()


NO_HINTS = Hints()


def flatten(
    value: Any, leaf_type: type, name: str = "value"
) -> tuple[bytes, list, Hints]:
    """Return the value's structure, its `leaf_type` objects in order, and hints."""
    flattener = _Flattener(leaf_type)
    marked = flattener.mark(value, (name,))
    try:
        return msgpack.packb(marked), flattener.leaves, flattener.hints()
    except (OverflowError, ValueError) as error:
        raise SerializationError(f"cannot encode {name}: {error}") from error


class _Flattener:
    """Rewrites one value as what msgpack takes, and collects the rest."""

    def __init__(self, leaf_type: type) -> None:
        self.leaves: list = []
        self._leaf_type = leaf_type
        self._containers = 0
        self._arrays: list[int] = []
        self._records: dict[Fields, list[int]] = {}

    def hints(self) -> Hints:
        records = [(fields, tuple(places)) for fields, places in self._records.items()]
        return Hints(frozenset(self._arrays), tuple(records))

    def mark(self, value: Any, path: tuple) -> Any:
        if isinstance(value, self._leaf_type):
            self.leaves.append(value)
            return LEAF
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            raise _refusal(path, "an integer must fit in 64 bits")
        if isinstance(value, _SCALARS):
            return value
        if isinstance(value, numpy.ndarray):
            self._arrays.append(len(self.leaves))
            self.leaves.append(tensor_of(value, path))
            return LEAF
        if isinstance(value, _NUMPY_SCALARS):
            return value.item()
        return self._mark_container(value, path)

    def _mark_container(self, value: Any, path: tuple) -> Any:
        if len(path) > MAX_DEPTH:
            raise _refusal(path[:4], f"it nests more than {MAX_DEPTH} deep")
        is_plain = type(value) in (list, tuple, dict)
        if not is_plain and (fields := fields_of(value)) is not None:
            self._records.setdefault(fields, []).append(self._containers)
            value = value if isinstance(value, tuple) else contents(value, fields)
        self._containers += 1
        if isinstance(value, _SEQUENCES):
            items = [self.mark(item, (*path, n)) for n, item in enumerate(value)]
            return [TUPLE, *items] if isinstance(value, tuple) else items
        if isinstance(value, Mapping):
            for key in value:
                if not isinstance(key, _SCALARS):
                    raise _refusal(path, f"it has a key of type {type(key).__name__}")
            return {key: self.mark(item, (*path, key)) for key, item in value.items()}
        raise _refusal(
            path,
            f"its type, {type(value).__module__}.{type(value).__qualname__}, is not "
            f"one of {self._leaf_type.__name__}, ndarray, None, bool, int, float, str, "
            "bytes, list, tuple, dict and dataclass",
        )


def tensor_of(array: numpy.ndarray, path: tuple = ("an array",)) -> torch.Tensor:
    if isinstance(array, numpy.ma.MaskedArray):
        raise _refusal(path, "it is a masked array: send its data and its mask")
    if array.dtype.name not in _NUMPY_DTYPES:
        raise _refusal(path, f"an array must hold numbers, not {array.dtype}")
    # A copy, as torch takes no foreign byte order, reversed stride or read-only memory.
    return torch.from_numpy(numpy.array(array, array.dtype.name, order="C"))


def _refusal(path: tuple, reason: str) -> SerializationError:
    where = path[0] + "".join(f"[{step!r}]" for step in path[1:])
    return SerializationError(f"cannot encode {where}: {reason}")


def unflatten(structure: bytes, leaves: Sequence[Any], hints: Hints = NO_HINTS) -> Any:
    """Undo `flatten`. The structure may come from anyone."""
    if hints.arrays:
        leaves = [
            leaf.numpy(force=True) if index in hints.arrays else leaf
            for index, leaf in enumerate(leaves)
        ]
    try:
        if len(structure) > _SHORT_BYTES:
            # `unpackb` makes room for all that nested lists claim to hold: gigabytes.
            reader = msgpack.Unpacker(max_buffer_size=len(structure))
            reader.feed(structure)
            reader.skip()
        marked = msgpack.unpackb(structure, strict_map_key=False)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise SerializationError(f"the structure is not msgpack: {error!r}") from error
    unflattener = _Unflattener(leaves, hints)
    value = unflattener.fill(marked, 1)
    if next(unflattener.leaves, LEAF) is not LEAF:
        raise SerializationError("the structure has no place for some tensors")
    return value


class _Unflattener:
    """Undoes what `_Flattener` did to one value."""

    def __init__(self, leaves: Sequence[Any], hints: Hints) -> None:
        self.leaves = iter(leaves)
        self._containers = 0
        self._fields = {n: fields for fields, places in hints.records for n in places}

    def fill(self, marked: Any, depth: int) -> Any:
        if isinstance(marked, _SCALARS):
            return marked
        if marked == LEAF:
            if (leaf := next(self.leaves, LEAF)) is LEAF:
                raise SerializationError("the structure names more tensors than came")
            return leaf
        if depth > MAX_DEPTH:
            raise SerializationError(f"the structure nests more than {MAX_DEPTH} deep")
        fields = self._fields.get(self._containers)
        self._containers += 1
        filled: Any
        if isinstance(marked, list):
            if not marked or marked[0] != TUPLE:
                return [self.fill(item, depth + 1) for item in marked]
            filled = tuple([self.fill(item, depth + 1) for item in marked[1:]])
        elif isinstance(marked, dict) and all(isinstance(k, _SCALARS) for k in marked):
            filled = {key: self.fill(item, depth + 1) for key, item in marked.items()}
        else:
            raise SerializationError("the structure has an unknown msgpack extension")
        return filled if fields is None else with_fields(filled, fields)


def has_plain_data(structure: bytes) -> bool:
    """Say whether a value holds anything but containers, None and leaves."""

    def visit(marked: Any) -> bool:
        if isinstance(marked, list | dict):
            items = marked.values() if isinstance(marked, dict) else marked
            return any(map(visit, items))
        return marked not in (None, LEAF, TUPLE)

    return visit(msgpack.unpackb(structure, strict_map_key=False))
