"""Lets a GradScaler work on gradients that it cannot see."""

from collections.abc import Callable
from typing import Any

import torch


class Probe:
    """Stands for one context's gradients, with a single one.

    That is infinite if any of theirs is not finite, and otherwise 1. So the scaler
    learns whether to skip the step, and leaves in it the factor that unscales them.
    """

    def __init__(self, is_finite: bool) -> None:
        self._parameter = torch.zeros(1, dtype=torch.float32, device="cpu")
        self.param_groups = [{"params": [self._parameter]}]
        value = 1.0 if is_finite else torch.inf
        self._gradient = self._parameter.grad = torch.full_like(self._parameter, value)

    def unscale(self, scaler: Any) -> float:
        scaler.unscale_(self)
        return self._gradient.item()

    def step(self, real_step: Callable[[], None]) -> None:
        real_step()
