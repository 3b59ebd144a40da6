"""Warns when a backward ends where a call has cut the graph."""

import functools
import os
import sys
import warnings
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = (
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{Path(torch.__file__).parent}{os.sep}",
)
_warned: set[tuple[str, str, int]] = set()


def warn_once(message: str) -> None:
    """Warn at the user's line of this thread's stack, once for each such line."""
    frame: FrameType = sys._getframe()
    level = 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    place = message, frame.f_code.co_filename, frame.f_lineno
    if place not in _warned:
        warnings.warn(message, stacklevel=level)
        _warned.add(place)  # not if a filter has made it an error


def watch(result: torch.Tensor, function: str, worker: str) -> None:
    hook = functools.partial(_warn, function, worker)
    result.register_hook(torch.utils.hooks.unserializable_hook(hook))


def _warn(function: str, worker: str, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        warn_once(
            f"This backward pass ends at a result of {function} on {worker}, and that "
            "call was not recorded, so nothing before it gets a gradient. Make it "
            "inside autograd.context(), on the thread that opened it, and use "
            "autograd.backward. If this is meant, use the result's "
            "detach().requires_grad_()"
        )
