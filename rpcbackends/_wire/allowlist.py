"""Limits what peers may call, and what their pickles may name."""

import builtins
import logging
import sys
import types
from collections.abc import Collection
from typing import Any

import torch

from rpcbackends._wire.names import importable_name, resolve
from rpcbackends.errors import AuthenticationError

logger = logging.getLogger(__name__)

# What plain data, tensors, arrays and the runtime's own calls are made of.
_ALWAYS = frozenset(
    f"{module}:{name}"
    for module, names in {
        "builtins": "bytearray complex Ellipsis frozenset range set slice",
        "collections": "OrderedDict deque",
        "numpy": "dtype ndarray",
        "numpy._core.multiarray": "_reconstruct scalar",
        "numpy._core.numeric": "_frombuffer",
        "torch": "Size device",
        "rpcbackends._wire.pickling": "_array_at _parameter_at _reference_at "
        "_subclass_at _tensor_at _update",
        "rpcbackends.rpc.actors": "ActorHandle",
        "rpcbackends.rpc.pools.actor_list": "ActorList",
        "rpcbackends.rpc.rref": "_backward",
        "rpcbackends.rpc.tracing": "_read_clock _start_recording _stop_recording",
        "rpcbackends.rpc.workers": "WorkerInfo",
    }.items()
    for name in names.split()
)

# Users list these public names, which cover the private modules behind them.
_LISTED_AS_ONE = ("rpcbackends.nn", "rpcbackends.optim")


class Allowlist:
    """The functions that peers may call, and the classes that their pickles may name.

    Entries are functions, classes with their methods, modules, or the names of those.
    It never changes, so any thread may ask. Each refusal is logged, and raised.
    """

    def __init__(self, entries: Collection[Any]) -> None:
        self._names = set(map(_name_of, entries))

    def check_function(self, name: str) -> None:
        if not (name in _ALWAYS and name.startswith("rpcbackends.rpc.")):
            self._listed(name)

    def check_method(self, value: Any, name: str) -> None:
        kind = type(value)
        owner = importable_name(kind) or kind.__qualname__
        if name.startswith("__") or not self._covers(f"{owner}.{name}"):
            raise refusal(f"{owner}.{name}")

    def find_class(self, module: str, path: str) -> Any:
        """Return what a peer's pickle names, if it may."""
        name = f"{module}:{path}"
        if name in _ALWAYS:
            return resolve(name)
        if module in ("builtins", "torch", "rpcbackends.errors"):
            found = vars(sys.modules.get(module, builtins)).get(path)
            is_error = isinstance(found, type) and issubclass(found, BaseException)
            if is_error or isinstance(found, torch.dtype):
                return found
        return self._listed(name)

    def _listed(self, name: str) -> Any:
        if name in self._names:
            return resolve(name)
        if self._covers(name):
            found = resolve(name)
            # A listed module also holds whatever it imported.
            if self._covers(importable_name(found) or ""):
                return found
        raise refusal(name)

    def _covers(self, name: str) -> bool:
        module, _, path = name.partition(":")
        holder = f"{module}:{path.rpartition('.')[0]}"
        package = module.rpartition(".")[0]
        whole = package if package in _LISTED_AS_ONE else module
        return not self._names.isdisjoint((name, module, whole, holder))


def refusal(name: str) -> AuthenticationError:
    logger.warning("refused %.200r, which is not on the allowlist", name)
    return AuthenticationError(f"{name} is not on this worker's allowlist")


def _name_of(entry: Any) -> str:
    if isinstance(entry, types.ModuleType):
        return entry.__name__.replace("__mp_main__", "__main__")
    name = entry if isinstance(entry, str) else importable_name(entry)
    if name is None:
        raise ValueError(
            f"the allowlist can hold only what peers can name, and {entry!r} cannot "
            "be imported"
        )
    return name
