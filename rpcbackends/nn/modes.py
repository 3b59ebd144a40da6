"""The grad, inference and autocast modes of a module's caller, as plain data."""

import contextlib
from collections.abc import Iterator

import torch

Modes = tuple[bool, bool, dict[str, torch.dtype]]  # the last by the type of device

_DEVICE_TYPES = tuple(
    filter(torch.amp.is_autocast_available, ("cpu", "cuda", "xpu", "mps"))
)


def capture() -> Modes:
    casts = {
        device: torch.get_autocast_dtype(device)
        for device in _DEVICE_TYPES
        if torch.is_autocast_enabled(device)
    }
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), casts


@contextlib.contextmanager
def applied(modes: Modes) -> Iterator[None]:
    grad, inference, casts = modes
    with contextlib.ExitStack() as stack:
        if inference:
            stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.set_grad_enabled(grad))
        for device, dtype in casts.items():
            # All threads share the cache of casts, so it could outlast a step.
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield
