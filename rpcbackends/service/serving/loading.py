"""Finds what `MODULE:ATTRIBUTE` names, for the `serve` command."""

import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from rpcbackends.errors import SerializationError
from rpcbackends.service.serializer import pack
from rpcbackends.service.serving.handlers import Handler


class TargetError(Exception):
    """The target is wrong. If the user's own code failed, that is the cause."""


def find(target: str) -> Any:
    module_name, _, attribute = target.partition(":")
    if not module_name or not attribute:
        raise TargetError(f"{target!r} is not MODULE:ATTRIBUTE")
    if os.getcwd() not in sys.path[:1]:
        sys.path.insert(0, os.getcwd())
    try:
        found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        # An import that fails inside the user's module keeps its traceback.
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise TargetError(f"no module is named {module_name!r}") from None
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise TargetError(f"{module_name} has no attribute {attribute!r}")
        found = getattr(found, part)
    return found


def load_handlers(target: str, name: str | None, is_forward: bool) -> Mapping[str, Any]:
    found = find(target)
    if inspect.isclass(found):
        raise TargetError(f"{target} is a class: name an instance of it")
    if not is_forward and _needs_no_arguments(found):
        found = _build(found, target)
    if not isinstance(found, Mapping):
        return {name or target.partition(":")[2]: found}
    if name is not None:
        raise TargetError(f"--name does not apply: {target} names its own handlers")
    return found


def _needs_no_arguments(found: Any) -> bool:
    if not callable(found) or isinstance(found, nn.Module) or inspect.isbuiltin(found):
        return False
    try:
        parameters = inspect.signature(found).parameters.values()
    except ValueError:  # Compiled code has no signature, and is no factory.
        return False
    named = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
    if parameters and not named:  # As in `forward(**batch)`.
        return False
    return all(parameter.default is not parameter.empty for parameter in named)


def _build(function: Any, target: str) -> Any:
    """Call what may be a factory, or a forward function that has only defaults."""
    if not inspect.signature(function).parameters:
        return function()
    advice = "if it is a forward function, add --forward"
    try:
        built = function()
    except Exception as error:
        raise TargetError(f"{target} failed as a factory; {advice}") from error
    parts = list(built.values()) if isinstance(built, Mapping) else [built]
    if parts and all(callable(part) or isinstance(part, Handler) for part in parts):
        return built
    if not _is_output(built):
        raise TargetError(f"{target} built a {type(built).__name__}; {advice}")
    return function


def _is_output(value: Any) -> bool:
    try:
        return bool(pack(value).tensors)
    except SerializationError:
        return False
