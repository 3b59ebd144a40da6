"""Makes `torch.set_num_threads` hold on the threads that run a program's functions.

OpenMP and MKL keep that number for each thread. torch passes it to another thread only
once, at the first of its own parallel loops there. Until then, a matrix product or a
convolution on that thread takes every core.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch


class _ThisThread(threading.local):
    setting: object = None


_this_thread = _ThisThread()
_setting = object()  # a new one for each time that the number is set


def follow_thread_count() -> None:
    """Give this thread the number that was last set on any."""
    # Not every time, since it empties the thread's cache of oneDNN kernels.
    if _this_thread.setting is not _setting:
        _this_thread.setting = _setting
        torch.init_num_threads()


def note_thread_count(set_num_threads: Callable[..., None], *args: Any) -> None:
    """Wraps `torch.set_num_threads`."""
    global _setting
    set_num_threads(*args)
    _setting = object()
