"""TorchScript modules and functions that travel by value."""

import copy
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import torch


def reduce_module(module: torch.jit.ScriptModule) -> tuple[Any, ...]:
    """Its tensors travel beside the archive, and so keep their ties and gradients."""
    tensors = {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }
    if tensors:
        with torch.no_grad():
            module = copy.deepcopy(module)
        _assign(module, {name: torch.empty(0) for name in tensors})
    saved = io.BytesIO()
    torch.jit.save(module, saved)
    return _load_module, (saved.getvalue(), tensors)


def _load_module(saved: bytes, tensors: dict[str, torch.Tensor]) -> Any:
    module = torch.jit.load(io.BytesIO(saved))
    _assign(module, tensors)
    return module


def _assign(module: Any, tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        setattr(functools.reduce(getattr, path, module), last, tensor)


def reduce_function(function: Any) -> tuple[Any, ...]:
    # torch saves a function as the `forward` of a module, without its defaults.
    defaults = [
        (position, argument.name, argument.default_value)
        for position, argument in enumerate(function.schema.arguments)
        if argument.has_default_value()
    ]
    return _load_function, (function.save_to_buffer(), defaults)


@functools.lru_cache(maxsize=64)
def _load_cached(saved: bytes) -> Any:
    return _load_module(saved, {})


def _load_function(
    saved: bytes, defaults: Sequence[tuple[int, str, Any]]
) -> Callable[..., Any]:
    module = _load_cached(saved)

    def call(*args: Any, **kwargs: Any) -> Any:
        unset = {name: value for at, name, value in defaults if at >= len(args)}
        return module(*args, **{**unset, **kwargs})

    return call if defaults else module
