"""Puts replacements into torch's modules, and into those that imported from them.

A library may have run `from torch.distributed.rpc import RRef` before `install`. So
every loaded module is searched for the objects that were replaced, by identity.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rpcbackends.compat.hooks import after_import

# TorchScript casts whatever is an instance of this one to a C++ reference.
_NEVER_REBOUND = ("torch._jit_internal", "PyRRef")


def replace(modules: Mapping[str, Mapping[str, Any]]) -> None:
    """Set names in modules, which are patched in place or made if torch lacks them."""
    # The originals are kept alive, so that their ids stay theirs.
    replaced: dict[int, tuple[Any, Any]] = {}
    for module_name, members in modules.items():
        module = provide(module_name)
        for name, new in members.items():
            old = vars(module).get(name)
            if old is not new and _is_torchs_own(old):
                replaced[id(old)] = old, new
            setattr(module, name, new)
    if replaced:
        _rebind(replaced)


def when_loaded(package: str, action: Callable[[], None]) -> None:
    """Act once a slow package is imported, or at once if this torch has none."""
    if _exists(package):
        after_import(package, action)
    else:
        action()


def provide(name: str) -> ModuleType:
    """Import a module, or make an empty one."""
    if name in sys.modules:
        return sys.modules[name]
    parent_name, _, child = name.rpartition(".")
    parent = provide(parent_name)
    # A torch built without RPC still has the files, but they cannot be imported.
    if _exists(name) and not name.startswith("torch.distributed.rpc."):
        try:
            return importlib.import_module(name)
        except ImportError as error:
            if "rpc" not in str(error).lower():
                raise
    module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    sys.modules[name] = module
    setattr(parent, child, module)
    return module


def _exists(name: str) -> bool:
    try:
        return name in sys.modules or importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


def _is_torchs_own(value: Any) -> bool:
    """Say whether torch defined the value. A number's identity would match others."""
    return str(getattr(value, "__module__", "")).startswith("torch")


def _rebind(replaced: Mapping[int, tuple[Any, Any]]) -> None:
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("rpcbackends.compat.") or not issubclass(
            type(module), ModuleType
        ):
            continue
        # Not `vars`, which would make a lazy module load.
        members = object.__getattribute__(module, "__dict__")
        for name, value in list(members.items()):
            if id(value) in replaced and (module_name, name) != _NEVER_REBOUND:
                members[name] = replaced[id(value)][1]
