"""Values with named fields. They travel as dicts and tuples, beside their names."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

Fields = tuple[str, ...]


class Record(dict[str, Any]):
    """What a dataclass or a Hugging Face model's output arrives as.

    Read it by key, by attribute or by position. A field that it lacks reads as None.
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
    """A Hugging Face decoder returns its key-value cache, an object, unasked."""
    return any(
        kind.__name__.endswith("Cache") and kind.__module__.startswith("transformers.")
        for kind in type(value).__mro__
    )
