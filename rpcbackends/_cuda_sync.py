"""CUDA streams. The runtime's threads use each device's default one.

A thread on another stream is ordered with that wherever it shares memory with them.
Neither function blocks the host.
"""

from collections.abc import Iterator

import torch


def publish_streams() -> None:
    """Have the runtime's later work wait for what this thread has queued."""
    if torch.cuda.is_initialized():
        for own, default in _side_streams():
            default.wait_stream(own)


def catch_up_streams() -> None:
    """Have this thread's later work wait for what the runtime has queued."""
    if torch.cuda.is_initialized():
        for own, default in _side_streams():
            own.wait_stream(default)


def _side_streams() -> Iterator[tuple[torch.cuda.Stream, torch.cuda.Stream]]:
    for index in range(torch.cuda.device_count()):
        own = torch.cuda.current_stream(index)
        default = torch.cuda.default_stream(index)
        if own != default:
            yield own, default
