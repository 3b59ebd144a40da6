"""torch's modes, which belong to a thread: carrying them, and not leaking them."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from rpcbackends import _torch
from rpcbackends._thread_count import follow_thread_count

T = TypeVar("T")

_AUTOCAST_DEVICES = "cpu", "cuda", "xpu"


class Modes(NamedTuple):
    """The grad, inference and autocast modes of a thread, to be used on another."""

    grad: bool
    inference: bool
    autocast: dict[str, torch.dtype]  # by device type, where it is on

    @classmethod
    def of_this_thread(cls) -> "Modes":
        if not _torch.thread_has_modes():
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


class TaskModes:
    """The modes of a coroutine, which it takes off its thread while it is suspended.

    They start as those of the thread that makes this. Beside `Modes`, they include
    torch's stacks of modes and hooks, on which `with torch.device(...)` lies.
    """

    def __init__(self) -> None:
        self._modes = Modes.of_this_thread()
        self._stacks = _torch.get_mode_stacks()
        self._casts = 0  # how many `autocast` blocks it is inside
        self._outside_inference: Any = None  # a guard, while it is suspended in one

    def run(self, step: Callable[..., T], *args: Any) -> T:
        outer = Modes.of_this_thread()
        if (guard := self._outside_inference) is not None:
            self._outside_inference = None
            guard.__exit__(None, None, None)
        _switch(outer, self._modes)
        for _ in range(self._casts):
            torch.autocast_increment_nesting()
        outer_stacks = _torch.swap_mode_stacks(self._stacks)
        try:
            return step(*args)
        finally:
            self._stacks = _torch.swap_mode_stacks(outer_stacks)
            self._modes = own = Modes.of_this_thread()
            self._casts = 0 if outer.autocast or not own.autocast else _leave_casts()
            if own.inference and not outer.inference:
                # Only a guard can set this mode, and leaving the guard restores it.
                self._outside_inference = torch.inference_mode(False)
                self._outside_inference.__enter__()
            _switch(own, outer)


def _switch(old: Modes, new: Modes) -> None:
    torch.set_grad_enabled(new.grad)
    if old.autocast or new.autocast:
        for device in old.autocast.keys() | new.autocast.keys():
            torch.set_autocast_enabled(device, device in new.autocast)
        for device, dtype in new.autocast.items():
            torch.set_autocast_dtype(device, dtype)
        torch.clear_autocast_cache()  # weights may change before it goes on


def _leave_casts() -> int:
    """Set torch's count of open `autocast` blocks to zero, and return what it was."""
    count = torch.autocast_increment_nesting() - 1
    for _ in range(count + 1):
        torch.autocast_decrement_nesting()
    return count


def thread_defaults() -> Callable[[], None]:
    """Return a function that gives another thread this one's grad mode and GPU."""
    is_grad_enabled = torch.is_grad_enabled()
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def adopt() -> None:
        follow_thread_count()
        torch.set_grad_enabled(is_grad_enabled)
        if device is not None:
            torch.cuda.set_device(device)

    return adopt


def tidy_thread() -> bool:
    """Say whether a task has left its thread as a new one would be."""
    if not torch.is_grad_enabled():  # the usual leftover, and cheap to undo
        torch.set_grad_enabled(True)
    return not _torch.thread_has_modes()
