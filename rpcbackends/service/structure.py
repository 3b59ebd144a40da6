"""Splits a nested value into msgpack and its tensors, and joins them again."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgpack
import numpy

from rpcbackends.errors import SerializationError

MAX_DEPTH = 32
_SHORT_BYTES = 256

_LEAF = msgpack.ExtType(1, b"")
_TUPLE = msgpack.ExtType(2, b"")
_SCALARS = (str, int, float, bytes, type(None))
_SEQUENCES = (list, tuple)

# The usual output and the usual arguments need no walk.
_ONE_LEAF = msgpack.packb(_LEAF)
_POSITIONAL = [msgpack.packb([[_LEAF] * count, {}]) for count in range(9)]


def flatten(value: Any, leaf_type: type, name: str = "value") -> tuple[bytes, list]:
    """Return the value's structure, and its `leaf_type` objects in order."""
    if isinstance(value, leaf_type):
        return _ONE_LEAF, [value]
    if _is_positional(value, leaf_type):
        return _POSITIONAL[len(value[0])], list(value[0])
    leaves: list = []
    marked = _mark(value, leaf_type, leaves, (name,))
    try:
        return msgpack.packb(marked), leaves
    except (OverflowError, ValueError) as error:
        raise SerializationError(f"cannot encode {name}: {error}") from error


def _is_positional(value: Any, leaf_type: type) -> bool:
    if type(value) is not list or len(value) != 2:
        return False
    args, kwargs = value
    return (
        type(args) is list
        and type(kwargs) is dict
        and not kwargs
        and len(args) < len(_POSITIONAL)
        and set(map(type, args)) == {leaf_type}
    )


def _mark(value: Any, leaf_type: type, leaves: list, path: tuple) -> Any:
    if isinstance(value, leaf_type):
        leaves.append(value)
        return _LEAF
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise _refusal(path, "an integer must fit in 64 bits")
    if isinstance(value, _SCALARS):
        return value
    if len(path) > MAX_DEPTH:
        raise _refusal(path[:4], f"it nests more than {MAX_DEPTH} deep")
    if isinstance(value, _SEQUENCES):
        items = [
            _mark(item, leaf_type, leaves, (*path, index))
            for index, item in enumerate(value)
        ]
        return [_TUPLE, *items] if isinstance(value, tuple) else items
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, _SCALARS):
                raise _refusal(path, f"it has a key of type {type(key).__name__}")
        return {
            key: _mark(item, leaf_type, leaves, (*path, key))
            for key, item in value.items()
        }
    if isinstance(value, numpy.bool_ | numpy.integer | numpy.float32 | numpy.float16):
        return value.item()
    raise _refusal(
        path,
        f"its type, {type(value).__module__}.{type(value).__qualname__}, is not one "
        f"of {leaf_type.__name__}, None, bool, int, float, str, bytes, list, tuple "
        "and dict",
    )


def _refusal(path: tuple, reason: str) -> SerializationError:
    where = path[0] + "".join(f"[{step!r}]" for step in path[1:])
    return SerializationError(f"cannot encode {where}: {reason}")


def unflatten(structure: bytes, leaves: Sequence[Any]) -> Any:
    """Undo `flatten`. The structure may come from anyone."""
    if len(leaves) == 1 and structure == _ONE_LEAF:
        return leaves[0]
    if len(leaves) < len(_POSITIONAL) and structure == _POSITIONAL[len(leaves)]:
        return [list(leaves), {}]
    try:
        if len(structure) > _SHORT_BYTES:
            _require_complete(structure)
        marked = msgpack.unpackb(structure, strict_map_key=False)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise SerializationError(f"the structure is not msgpack: {error!r}") from error
    remaining = iter(leaves)
    value = _fill(marked, remaining, 1)
    if next(remaining, _LEAF) is not _LEAF:
        raise SerializationError("the structure has no place for some tensors")
    return value


def _require_complete(structure: bytes) -> None:
    """`unpackb` makes room for all that nested lists claim to hold: gigabytes."""
    reader = msgpack.Unpacker(read_size=len(structure), max_buffer_size=len(structure))
    reader.feed(structure)
    reader.skip()


def _fill(marked: Any, leaves: Iterator[Any], depth: int) -> Any:
    if isinstance(marked, _SCALARS):
        return marked
    if marked == _LEAF:
        if (leaf := next(leaves, _LEAF)) is _LEAF:
            raise SerializationError("the structure names more tensors than came")
        return leaf
    if depth > MAX_DEPTH:
        raise SerializationError(f"the structure nests more than {MAX_DEPTH} deep")
    if isinstance(marked, list):
        if marked and marked[0] == _TUPLE:
            return tuple([_fill(item, leaves, depth + 1) for item in marked[1:]])
        return [_fill(item, leaves, depth + 1) for item in marked]
    if isinstance(marked, dict) and all(isinstance(key, _SCALARS) for key in marked):
        return {key: _fill(item, leaves, depth + 1) for key, item in marked.items()}
    raise SerializationError("the structure has an unknown msgpack extension")


def has_plain_data(structure: bytes) -> bool:
    """Say whether a value holds anything but containers, None and leaves."""

    def visit(marked: Any) -> bool:
        if isinstance(marked, list | dict):
            items = marked.values() if isinstance(marked, dict) else marked
            return any(map(visit, items))
        return marked not in (None, _LEAF, _TUPLE)

    return structure != _ONE_LEAF and visit(
        msgpack.unpackb(structure, strict_map_key=False)
    )
