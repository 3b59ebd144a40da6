"""What travels as a name and not as a value: importable code, RRefs, and processes."""

import importlib
import sys
import types
import uuid
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from typing import Any

import cloudpickle
import torch

from rpcbackends._process import on_fork
from rpcbackends.errors import SerializationError

NAMED_TYPES = (
    types.FunctionType,
    types.BuiltinFunctionType,
    type,
    torch.jit.ScriptFunction,
)

_names: dict[Any, str] = {}
_is_script_unshared = False


def send_script_by_value(undo: ExitStack) -> None:
    """A patch that treats the script as a notebook, for workers that do not have it."""

    def switch(is_on: bool) -> None:
        global _is_script_unshared
        _is_script_unshared = is_on
        _names.clear()

    undo.callback(switch, False)
    switch(True)


def importable_name(target: Any) -> str | None:
    """Return "module:qualified.name" if importing that gives `target`."""
    if not isinstance(target, NAMED_TYPES):
        return None
    try:
        return _names[target]
    except KeyError:
        name = _find_name(target)
    except TypeError:  # a builtin method of an unhashable object
        return None
    if name is not None:
        _names[target] = name
    return name


def _find_name(target: Any) -> str | None:
    if isinstance(target, torch.jit.ScriptFunction):
        path = target.qualified_name.split(".")[1:]  # after "__torch__"
        path = [part for part in path if not part.startswith("___torch_mangle")]
        module_name, candidates = ".".join(path[:-1]) or "__main__", path[-1:]
    else:
        module_name = getattr(target, "__module__", None) or ""
        candidates = [target.__qualname__, target.__name__]
    module = sys.modules.get(module_name)
    if module is None or _travels_by_value(module_name, module):
        return None
    for candidate in candidates:
        found: Any = module
        for part in candidate.split("."):
            found = getattr(found, part, None)
        if found is target:
            # A spawned child knows its script by both names, its parent by one.
            return f"{module_name.replace('__mp_main__', '__main__')}:{candidate}"
    return None


def is_interactive(main: types.ModuleType) -> bool:
    """Whether `__main__` is a notebook, a prompt or `python -c`, and not a script."""
    if _is_script_unshared:
        return True
    if hasattr(main, "__file__"):
        return False
    # A script loses its `__file__` when it ends, before `atexit` runs.
    was_script = isinstance(getattr(main, "__loader__", None), SourceFileLoader)
    return not was_script or hasattr(sys, "ps1")


def _travels_by_value(name: str, module: types.ModuleType) -> bool:
    if name == "__main__" and is_interactive(module):
        return True
    return any(
        name == chosen or name.startswith(f"{chosen}.")
        for chosen in cloudpickle.list_registry_pickle_by_value()
    )


def resolve(name: str) -> Any:
    """Import what `importable_name` named."""
    module_name, _, path = name.partition(":")
    try:
        module = sys.modules.get(module_name)
        if module is not None and (found := getattr(module, path, None)) is not None:
            return found
        # This also waits for a module that another thread is still importing.
        found = importlib.import_module(module_name)
        for part in path.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError) as error:
        raise SerializationError(
            f"cannot find {module_name}.{path}, which was sent by name and so must "
            f"be defined on this worker too: {error}"
        ) from error
    return found


def display_name(function: Any) -> str:
    """Return a short name for logs and metrics, for any callable."""
    name = getattr(function, "__qualname__", None) or type(function).__qualname__
    module = getattr(function, "__module__", None)
    return f"{module}:{name}" if module else name


class Reference:
    """The base of RRef: an object that the runtime, not pickle, carries."""

    __slots__ = ()


# By this a process knows its own objects when they come back. A fork gets a new one.
process_token = uuid.uuid4().hex


def _renew_token() -> None:
    global process_token
    process_token = uuid.uuid4().hex


on_fork(in_child=_renew_token)
