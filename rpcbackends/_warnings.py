"""Warnings that point at the user's code, however deep in a library they arise."""

import os
import sys
import threading
import warnings
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = (
    f"{Path(__file__).parent}{os.sep}",
    f"{Path(torch.__file__).parent}{os.sep}",
)
_warned: set[tuple[str, str, int]] = set()

# Set while compat serves: a program written for torch's RPC may do what that allows.
as_torch = threading.Event()


def refuse_natively(message: str) -> None:
    """Raise for a mistake that torch's RPC lets pass. Under compat, only warn."""
    if not as_torch.is_set():
        raise RuntimeError(message)
    warn_once(message)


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
