"""The parts of a value that code can change in place, and what each holds."""

import collections
import copyreg
import enum
import functools
import logging
import types
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch

from rpcbackends._wire.names import Reference
from rpcbackends._wire.pickling import reducers

_IMMUTABLE = (
    *(type(None), int, float, complex, str, bytes, range, slice, enum.Enum),
    *(type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType),
    *(torch.dtype, torch.device, torch.Size, Reference, logging.Logger),
)
_CONTAINERS = dict, list, set, collections.deque
_WHOLE_STATE = object.__getstate__, torch.nn.Module.__getstate__


class Mutability(enum.Enum):
    """How a change to a value is noticed, and how it is repeated on another."""

    IMMUTABLE = enum.auto()
    TUPLE = enum.auto()  # cannot change, but may hold what can
    TENSOR = enum.auto()
    BY_FIELDS = enum.auto()  # is no more than its items and attributes
    OPAQUE = enum.auto()  # pickles itself, so its insides may differ on the callee


class Contents(NamedTuple):
    """What a `BY_FIELDS` part holds. A dict's items alternate keys and values."""

    items: list[Any]
    attributes: dict[str, Any]

    def is_same(self, other: "Contents") -> bool:
        mine, theirs = self.members(), other.members()
        return (
            self.attributes.keys() == other.attributes.keys()
            and len(mine) == len(theirs)
            and all(a is b for a, b in zip(mine, theirs, strict=True))
        )

    def members(self) -> list[Any]:
        return [*self.items, *self.attributes.values()]


def mutability_of(value: Any) -> Mutability:
    kind: Any = type(value)
    return _mutability_of_class(kind)


@functools.lru_cache(maxsize=1024)
def _mutability_of_class(kind: Any) -> Mutability:
    if issubclass(kind, torch.Tensor):
        return Mutability.TENSOR
    # Of a handle to a remote module, the callee can change only the module itself.
    if issubclass(kind, _IMMUTABLE) or hasattr(kind, "remote_parameters"):
        return Mutability.IMMUTABLE
    if issubclass(kind, tuple | frozenset):
        return Mutability.TUPLE
    has_fields = issubclass(kind, _CONTAINERS) or _pickles_its_attributes(kind)
    return Mutability.BY_FIELDS if has_fields else Mutability.OPAQUE


@functools.lru_cache(maxsize=1024)
def _pickles_its_attributes(kind: Any) -> bool:
    return (
        kind not in reducers
        and kind.__reduce_ex__ is object.__reduce_ex__
        and kind.__reduce__ is object.__reduce__
        and kind.__getstate__ in _WHOLE_STATE
        and bool(kind.__dictoffset__ or _slots(kind))
        and not issubclass(kind, torch.jit.ScriptModule)
    )


def _slots(kind: type) -> list[str]:
    return copyreg._slotnames(kind)  # type: ignore[attr-defined]


def contents_of(part: Any) -> Contents:
    items, attributes = [], {}
    if isinstance(part, dict):
        items = [member for pair in part.items() for member in pair]
    elif isinstance(part, _CONTAINERS):
        items = list(part)
    kind: Any = type(part)
    if _pickles_its_attributes(kind):
        attributes = dict(getattr(part, "__dict__", {}))
        attributes.pop("_compiled_call_impl", None)  # which a module does not pickle
        attributes |= {n: getattr(part, n) for n in _slots(kind) if hasattr(part, n)}
    return Contents(items, attributes)


def fill(part: Any, contents: Contents) -> None:
    """Make a `BY_FIELDS` part hold these contents, and no others."""
    items, attributes = contents
    if isinstance(part, dict):
        keys = items[::2]
        if list(part) != keys[: len(part)]:
            part.clear()
        for key, value in zip(keys, items[1::2], strict=True):
            part[key] = value
    elif isinstance(part, set):
        part.clear()
        part.update(items)
    elif isinstance(part, list | collections.deque):
        part.clear()
        part.extend(items)
    for name in contents_of(part).attributes.keys() - attributes.keys():
        object.__delattr__(part, name)
    for name, value in attributes.items():
        if name in _slots(type(part)):
            object.__setattr__(part, name, value)
        else:
            vars(part)[name] = value


def find_parts(values: Iterable[Any], stop_at: Container[int] = ()) -> list[Any]:
    """Return each changeable part once, and look inside those not in `stop_at`."""
    found, seen, waiting = [], set(), list(values)
    while waiting:
        value = waiting.pop()
        mutability = mutability_of(value)
        if mutability is Mutability.IMMUTABLE or id(value) in seen:
            continue
        seen.add(id(value))
        if mutability is Mutability.TUPLE:
            waiting += value
            continue
        found.append(value)
        if mutability is Mutability.BY_FIELDS and id(value) not in stop_at:
            waiting += contents_of(value).members()
    return found


def substitute(value: Any, replacements: dict[int, Any]) -> Any:
    """Replace objects, by their ids, throughout a value that nobody else holds."""
    rebuilt: dict[int, tuple[Any, Any]] = {}

    def replace(member: Any) -> Any:
        if id(member) in replacements:
            return replacements[id(member)]
        if not isinstance(member, tuple):
            return member
        if id(member) not in rebuilt:
            items = list(map(replace, member))
            is_same = all(a is b for a, b in zip(items, member, strict=True))
            make = getattr(member, "_make", type(member))
            rebuilt[id(member)] = member, member if is_same else make(items)
        return rebuilt[id(member)][1]

    parts = find_parts([value], replacements)  # kept, so that no id is used again
    for part in parts:
        if mutability_of(part) is Mutability.BY_FIELDS and id(part) not in replacements:
            old = contents_of(part)
            attributes = {name: replace(held) for name, held in old.attributes.items()}
            new = Contents(list(map(replace, old.items)), attributes)
            if not new.is_same(old):
                fill(part, new)
    return replace(value)
