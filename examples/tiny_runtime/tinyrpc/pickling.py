"""Pickles lambdas, closures and TorchScript too."""

import io
import pkgutil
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
            return _compile, (value.qualified_name,)
        return super().reducer_override(value)


def _compile(name: str) -> Any:
    return torch.jit.script(pkgutil.resolve_name(name.removeprefix("__torch__.")))
