"""Plain values. A number cannot be changed in place, so its place must be found."""

from __future__ import annotations

import copy
import functools
import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

Path = tuple[Any, ...]  # the keys that lead from stateful() to a value
Setter = Callable[[Any], None]

_SCALARS = type(None), bool, int, float, complex, str, bytes
_SEQUENCES = list, tuple, deque
_REFILLABLE = list, deque, set, MutableMapping


def is_plain(thing: Any) -> bool:
    if type(thing) in _SCALARS or isinstance(thing, np.generic):
        return True
    if hasattr(type(thing), "state_dict"):
        return False
    if isinstance(thing, Mapping):
        return all(map(is_plain, thing.values()))
    is_collection = isinstance(thing, (*_SEQUENCES, set, frozenset))
    return is_collection and all(map(is_plain, thing))


def parts_of(thing: Any) -> dict[Any, Any] | None:
    """Return what a container holds, by key or by index."""
    if isinstance(thing, Mapping):
        return dict(thing.items())
    return dict(enumerate(thing)) if isinstance(thing, _SEQUENCES) else None


class AttributeLocator:
    """Finds where the plain values in `trial.stateful()` came from, to put them back.

    A container is the trial's own if a second call returns it again. A number came from
    the attribute which, when set to a marker, makes that marker show in its place.
    """

    def __init__(self, trial: Any) -> None:
        self._trial = trial
        self._again = {id(part): part for part in _walk(trial.stateful())}

    def is_held(self, container: Any) -> bool:
        return id(container) in self._again

    def attribute_at(self, path: Path, value: Any) -> Setter | None:
        """Equal numbers are one object, so each candidate is marked in turn."""
        for name in dir(self._trial):
            candidate = inspect.getattr_static(self._trial, name, self)
            if inspect.ismemberdescriptor(candidate):  # a slot
                candidate = getattr(self._trial, name, self)
            is_special = name.startswith("__")
            if candidate is value and not is_special and self._shows_at(name, path):
                return functools.partial(setattr, self._trial, name)
        return None

    def _shows_at(self, name: str, path: Path) -> bool:
        value, mark = getattr(self._trial, name), object()
        setattr(self._trial, name, mark)
        try:
            found = self._trial.stateful()
            for key in path:
                found = found[key]
        except Exception:  # `stateful` computes with the value
            return False
        finally:
            setattr(self._trial, name, value)
        return found is mark


def _walk(thing: Any) -> Iterator[Any]:
    yield thing
    for part in (parts_of(thing) or {}).values():
        yield from _walk(part)


def can_refill(container: Any) -> bool:
    return isinstance(container, _REFILLABLE)


def refilled(old: Any, value: Any) -> Any:
    """Return `value`, inside `old` if it fits, to keep its class and its aliases."""
    if isinstance(old, MutableMapping) and isinstance(value, Mapping):
        earlier = dict(old)
        old.clear()
        makes_its_own = isinstance(old, defaultdict) and old.default_factory
        for key, item in value.items():
            # A copy, since several keys may start with one and the same list.
            model = old[key] if makes_its_own else copy.copy(earlier.get(key))
            old[key] = refilled(model, item)
    elif isinstance(old, list | deque) and isinstance(value, list | deque):
        old.clear()
        old.extend(value)
    elif isinstance(old, set) and isinstance(value, set):
        old.clear()
        old.update(value)
    elif hasattr(old, "_make") and isinstance(value, tuple):
        return old._make(value)
    else:
        return value
    return old
