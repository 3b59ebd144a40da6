"""Activation checkpoints that get the random numbers of their forward.

torch rewinds the default generator for a recomputation, which is right only while no
other thread draws. A worker runs many forwards and backwards at once. So torch is told
to leave the generator alone, and the function runs on a tape.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from rpcbackends import _torch
from rpcbackends._scheduling import waiting
from rpcbackends._torch import generator_state
from rpcbackends.autograd import draws
from rpcbackends.autograd.running import active_run
from rpcbackends.autograd.scope import current_context
from rpcbackends.autograd.tapes import DrawRefuser, Player, Recorder, this_thread


class _Taped:
    """A checkpointed function. Each call repeats the draws made within `forward()`."""

    def __init__(self, function: Callable[..., Any], inputs: Any) -> None:
        self._function = function
        self._outer = this_thread.mode
        self._mode = self._outer or Recorder()
        self._start = self._mode.position()
        # An accelerator's extensions draw where no mode can see, so its generator is
        # still rewound.
        devices = {item.device for item in inputs if isinstance(item, torch.Tensor)}
        generators = {draws.default_generator(device) for device in devices}
        generators -= {None, torch.default_generator}
        self._device_states = {found: generator_state(found) for found in generators}

    def forward(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._outer else self._mode.active()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._mode, DrawRefuser):
            return self._function(*args, **kwargs)
        with contextlib.ExitStack() as undo:
            for generator, state in self._device_states.items():
                undo.callback(draws.restore, generator, generator_state(generator))
                draws.restore(generator, state)
            with Player(self._start).active():
                return self._function(*args, **kwargs)


def _needs_tape(preserve_rng_state: bool, inputs: Any) -> bool:
    return (
        preserve_rng_state
        and (this_thread.mode is not None or _is_distributed())
        # Only torch itself can reach this device's generator.
        and not any(isinstance(item, torch.Tensor) and item.is_mps for item in inputs)
    )


def _is_distributed() -> bool:
    """Whether this thread is in a context or a pass, or is one of the runtime's."""
    return (
        current_context() is not None
        or active_run.get() is not None
        or waiting.this_thread.pool is not None
    )


def _non_reentrant(
    original: Any,
    function: Any,
    preserve_rng_state: bool = True,
    /,
    *rest: Any,
    **kwargs: Any,
) -> Iterator[None]:
    """A generator, like torch's: the forward runs while it is suspended."""
    if not (torch.is_grad_enabled() and _needs_tape(preserve_rng_state, rest)):
        return original(function, preserve_rng_state, *rest, **kwargs)
    taped = _Taped(function, rest)
    return _around_forward(original(taped, False, *rest, **kwargs), taped)


def _around_forward(steps: Any, taped: _Taped) -> Iterator[None]:
    with contextlib.contextmanager(lambda: steps)(), taped.forward():
        yield


def _reentrant(
    original: Any, ctx: Any, function: Any, preserve_rng_state: bool, *inputs: Any
) -> Any:
    """Wraps `CheckpointFunction.forward`, which subclasses inherit or call."""
    if not (
        _needs_tape(preserve_rng_state, inputs)
        and ctx.next_functions  # it has none if autograd is not recording
        # A subclass's own backward expects to find what torch's forward saves.
        and _torch.function_of(ctx).backward is CheckpointFunction.backward
    ):
        return original(ctx, function, preserve_rng_state, *inputs)
    taped = _Taped(function, inputs)
    with taped.forward():
        outputs = original(ctx, function, False, *inputs)
    ctx.run_function = taped
    return outputs


# A compiled checkpoint keeps the generator's state for each of its random operations.


def _save_compiled(original: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_distributed():
        operation = draws.Operation(operator, args, kwargs)
        if operation.takes_generator and operation.shared is torch.default_generator:
            draw, result, _ = operation.record()
            return draw.before, result
    return original(operator, *args, **kwargs)


def _repeat_compiled(
    original: Any, state: torch.Tensor, operator: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if _is_distributed():
        operation = draws.Operation(operator, args, kwargs)
        if operation.takes_generator and operation.shared is torch.default_generator:
            return operation.repeat(draws.Draw(state, state))
    return original(state, operator, *args, **kwargs)


# For `_process.wrap_checkpoints`.
WRAPPERS = _non_reentrant, _reentrant, _save_compiled, _repeat_compiled
