"""Captures the large tensors of one value on several cores."""

import contextlib

import torch

from rpcbackends._environment import usable_cores
from rpcbackends._scheduling.threads import start_thread
from rpcbackends._wire.buffers import address_of, copy_memory

_PIECE_BYTES = 4 << 20
_BYTES_PER_THREAD = 16 << 20  # less does not pay for the thread's start
_MOST_THREADS = 4  # more only wait for memory


class PendingCopies:
    """The large copies into one message, put off so that threads can share them."""

    def __init__(self) -> None:
        self._pieces: list[tuple[memoryview, int]] = []
        self._sources: list[torch.Tensor] = []  # some are temporaries

    def add(self, target: memoryview, address: int, source: torch.Tensor) -> None:
        self._sources.append(source)
        for start in range(0, len(target), _PIECE_BYTES):
            self._pieces.append((target[start : start + _PIECE_BYTES], address + start))

    def finish(self) -> None:
        """Make the copies. Defer signals: a helper must not outlive the buffers."""
        size = sum(len(target) for target, _ in self._pieces)
        count = min(size // _BYTES_PER_THREAD, usable_cores(), _MOST_THREADS)
        helpers = []
        with contextlib.suppress(RuntimeError):  # with fewer threads, it takes longer
            for _ in range(count - 1):
                helpers.append(start_thread("copy", self._copy))
        self._copy()
        for helper in helpers:
            helper.join()

    def _copy(self) -> None:
        while True:
            try:
                target, address = self._pieces.pop()
            except IndexError:
                return
            copy_memory(address_of(target), address, len(target))
