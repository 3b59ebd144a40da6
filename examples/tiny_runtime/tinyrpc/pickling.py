"""Pickles lambdas, closures and TorchScript too."""

import io
from typing import Any

import cloudpickle
import torch


def dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptFunction):
            return _find_script, (value.qualified_name,)
        return super().reducer_override(value)


def _find_script(name: str) -> Any:
    """The callee must have compiled the function too."""
    return torch.jit._state._python_cu.get_function(name)
