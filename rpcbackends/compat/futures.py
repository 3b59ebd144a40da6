"""Futures as torch has them: waited for from TorchScript, and failing in callbacks."""

from collections.abc import Callable
from typing import Any

import torch

from rpcbackends._runtime.futures import Future
from rpcbackends.observe.tracebacks import summarize

_torch_jit_wait = getattr(torch.jit, "wait", None)


def jit_wait(future: Any) -> Any:
    """Wait for a future. torch's own holds the GIL, which ours need to complete."""
    if isinstance(future, Future) or _torch_jit_wait is None:
        return future.wait()
    return _torch_jit_wait(future)


def raising_runtime_errors(callback: Callable[..., Any], future: Any) -> Any:
    """Run a callback. On torch, whatever it raises comes out as a RuntimeError."""
    try:
        return callback(future)
    except RuntimeError:
        raise
    except Exception as error:
        raise RuntimeError(f"a future's callback raised {summarize(error)}") from error
