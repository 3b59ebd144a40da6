"""The public names, and the page of the reference that each belongs on."""

import dataclasses
import enum
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from sphinx.pycode import ModuleAnalyzer

# An entry is a module, for all of its `__all__`, or MODULE:NAME.
PAGES = {
    "options": ["rpcbackends.rpc:RpcBackendOptions", "rpcbackends.rpc:Tls"],
    "rpc": [
        "rpcbackends.rpc",
        "rpcbackends._runtime.futures:Future",
        "rpcbackends.rpc.functions",
    ],
    "errors": ["rpcbackends.errors"],
    "autograd": ["rpcbackends.autograd"],
    "nn": ["rpcbackends.nn"],
    "optim": ["rpcbackends.optim"],
    "compat": ["rpcbackends.compat"],
    "training": ["rpcbackends.training"],
    "service": ["rpcbackends.service"],
    "observe": ["rpcbackends.observe"],
    "transports": ["rpcbackends.transports"],
    "rpctest": ["rpctest", "rpctest.simulation", "rpctest.runtimes"],
}
PROPERTIES = property, functools.cached_property
_OURS = "rpcbackends", "rpctest"


class Name(NamedTuple):
    module: str
    name: str
    value: Any

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


def names_in(entry: str) -> list[Name]:
    path, _, only = entry.partition(":")
    module = importlib.import_module(path)
    found = [
        Name(path, n, getattr(module, n)) for n in ([only] if only else module.__all__)
    ]
    return sorted(
        found, key=lambda name: (not inspect.isroutine(name.value), name.name)
    )


@functools.cache
def _all_names() -> list[tuple[str, Name]]:
    return [
        (e, name) for entries in PAGES.values() for e in entries for name in names_in(e)
    ]


def home_of(name: Name) -> tuple[str, Name]:
    """Return the first entry that exports this object, under which it is described."""
    return next(
        (entry, first)
        for entry, first in _all_names()
        if first.name == name.name and first.value is name.value
    )


def is_constant(value: Any) -> bool:
    kinds = inspect.isclass, inspect.isroutine, inspect.ismodule
    return not any(is_kind(value) for is_kind in kinds)


def comment_of(constant: Name) -> str:
    """Return the `#:` comment or the string that the constant's assignment has."""
    for path, module in list(sys.modules.items()):
        if path.startswith(_OURS) and constant.name in vars(module):
            found = ModuleAnalyzer.for_module(path).find_attr_docs()
            if vars(module)[constant.name] is constant.value and (
                lines := found.get(("", constant.name))
            ):
                return "\n".join(lines)
    return ""


def fields_of(cls: type) -> list[str]:
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    if dataclasses.is_dataclass(cls):
        return [f.name for f in dataclasses.fields(cls) if not f.name.startswith("_")]
    return list(getattr(cls, "_fields", ()))


def members_of(cls: type) -> Iterator[str]:
    """Yield the public methods and properties, but for those of torch or Python.

    An override of one of theirs counts only if it has a docstring of its own.
    """
    ours = [base for base in cls.__mro__ if base.__module__.startswith(_OURS)]
    theirs = [base for base in cls.__mro__ if base not in ours]
    seen = set(fields_of(cls))
    for base in ours:
        for name, value in vars(base).items():
            is_code = inspect.isroutine(value) or isinstance(value, PROPERTIES)
            if is_code and name not in seen and not name.startswith("_"):
                docs = [getattr(b, name).__doc__ for b in theirs if hasattr(b, name)]
                if not docs or getattr(cls, name).__doc__ not in (None, *docs):
                    yield name
            seen.add(name)


def listed_attributes(cls: type) -> list[str]:
    """Return the names under `Attributes:` in the docstrings of it and its bases."""
    text = "".join(f"{inspect.getdoc(base)}\n" for base in cls.__mro__)
    sections = re.findall(r"^Attributes:\n((?: .*\n|\n)*)", text, re.M)
    return re.findall(r"^    (\w+)(?: \(.*?\))?:", "".join(sections), re.M)
