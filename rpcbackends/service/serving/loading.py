"""Finds what `MODULE:ATTRIBUTE` names, for the `serve` command."""

import importlib
import inspect
import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rpcbackends.errors import SerializationError
from rpcbackends.service.serializer import pack
from rpcbackends.service.serving.handlers import Handler

logger = logging.getLogger(__name__)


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
        hint = ": leave out the .py" * module_name.endswith(".py")
        raise TargetError(f"no module is named {module_name!r}{hint}") from None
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
    if not (parameters := inspect.signature(function).parameters):
        return function()
    first = next(iter(parameters.values())).default
    has_placeholder = first is None or isinstance(first, torch.Tensor)
    advice = "if it is a forward function, add --forward"
    try:
        built = function()
    except Exception as error:
        # A forward function fails on the default that stands in for its input.
        excused = Exception if has_placeholder else (TypeError, AttributeError)
        if isinstance(error, OSError | ImportError) or not isinstance(error, excused):
            raise TargetError(f"{target} failed as a factory; {advice}") from error
        return _as_forward(function, target, f"raised {error!r}")
    parts = list(built.values()) if isinstance(built, Mapping) else [built]
    if parts and all(callable(part) or isinstance(part, Handler) for part in parts):
        return built
    if not _is_output(built) or (built is None and not has_placeholder):
        raise TargetError(f"{target} built a {type(built).__name__}; {advice}")
    return _as_forward(function, target, f"returned a {type(built).__name__}")


def _as_forward(function: Any, target: str, outcome: str) -> Any:
    logger.warning(
        "%s is served as a forward function: tried as a factory, it %s. "
        "--forward skips the try.",
        target,
        outcome,
    )
    return function


def _is_output(value: Any) -> bool:
    try:
        pack(value)
    except SerializationError:
        return False
    return True
