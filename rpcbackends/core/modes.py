"""torch's modes, which belong to a thread: carrying them, and not leaking them."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from rpcbackends import torch_adapter

T = TypeVar("T")

_AUTOCAST_DEVICES = "cpu", "cuda", "xpu"


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: dict[str, torch.dtype]  # by device type, where it is on

    @classmethod
    def of_this_thread(cls) -> "Modes":
        if not torch_adapter.thread_has_modes():
            return _PLAIN[torch.is_grad_enabled()]
        casting = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        autocast = {device: torch.get_autocast_dtype(device) for device in casting}
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    def run(self, function: Callable[..., T], *args: Any) -> T:
        if (now := self.of_this_thread()) is self:
            try:
                return function(*args)
            finally:
                if torch.is_grad_enabled() != self.grad:
                    torch.set_grad_enabled(self.grad)
        with contextlib.ExitStack() as stack:
            if self.inference != now.inference:
                stack.enter_context(torch.inference_mode(self.inference))
            for device in _AUTOCAST_DEVICES:
                if (dtype := self.autocast.get(device)) != now.autocast.get(device):
                    stack.enter_context(torch.autocast(device, dtype, bool(dtype)))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            return function(*args)


_PLAIN = {grad: Modes(grad, False, {}) for grad in (False, True)}


def tidy_thread() -> bool:
    """Say whether a task has left its thread as a new one would be."""
    if not torch.is_grad_enabled():  # the usual leftover, and cheap to undo
        torch.set_grad_enabled(True)
    return not torch_adapter.thread_has_modes()
