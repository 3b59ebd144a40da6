"""What TorchScript has to be told, and asked. A torch without it needs none of this."""

import sys
from typing import Any

from rpcbackends.compat.futures import jit_wait
from rpcbackends.compat.rref import RRef


def builtin_name(function: Any) -> str | None:
    """Return a name such as "aten::add" if the function is one of torch's operators."""
    builtins = sys.modules.get("torch.jit._builtins")
    return None if builtins is None else builtins._find_builtin(function)


def introduce_replacements() -> None:
    """Let scripted code that mentions `RRef` or `torch.jit.wait` still compile."""
    if (builtins := sys.modules.get("torch.jit._builtins")) is not None:
        builtins._register_builtin(jit_wait, "aten::wait")
    if (annotations := sys.modules.get("torch.jit.annotations")) is not None:
        # It looks these up once `is_available()`, even if that was false at import.
        vars(annotations).setdefault("RRef", RRef)
        vars(annotations).setdefault("is_rref", lambda annotation: False)
