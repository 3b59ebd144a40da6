"""Tells when a resumed trial that counts batches itself has skipped to its position.

It has if it asks a loader for more batches than it had taken, and ran no module and
reported no batch in between. Anything else is an epoch that it meant to start.
"""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from rpcbackends.training import randomness


class Watch:
    """Over the skips of all loaders, until the trial starts to compute."""

    def __init__(self) -> None:
        self.is_over = False
        self._is_loading = False
        self._left_at: Any = None
        self._before_loading = randomness.capture_global()
        self._hook = register_module_forward_pre_hook(self._on_forward)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        self._note_own_draws()
        self._is_loading = True  # a dataset's transforms may be modules
        try:
            yield
        finally:
            self._is_loading = False
            self._left_at = _fingerprint()

    def undo_draws(self) -> None:
        """Give back what loaders drew since the trial itself last did."""
        self._note_own_draws()
        randomness.restore_global(self._before_loading)
        self._left_at = _fingerprint()

    def end(self) -> None:
        self.is_over = True
        self._hook.remove()

    def _note_own_draws(self) -> None:
        if _fingerprint() != self._left_at:
            self._before_loading = randomness.capture_global()

    def _on_forward(self, *_: Any) -> None:
        if not self._is_loading:
            self.end()


def _fingerprint() -> Any:
    of_numpy = pickle.dumps(np.random.get_state(legacy=False))
    of_torch = randomness.state_of(torch.default_generator).numpy().tobytes()
    return random.getstate(), of_numpy, of_torch
