"""What a run depends on besides its inputs and weights: its mode, and its generator."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rpcbackends._torch import generator_state
from rpcbackends.service.codes import ReturnCode, ServiceError

_lock = threading.RLock()


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def seeded_state(seed: int | None, generator: torch.Generator) -> torch.Tensor | None:
    if seed is None:
        return None
    return torch.Generator(generator.device).manual_seed(seed).get_state()


@contextlib.contextmanager
def drawing_from(
    state: torch.Tensor | None, generator: torch.Generator
) -> Iterator[None]:
    """Lend the generator `state`, if there is one, and leave it as it was."""
    if state is None:
        yield
        return
    with _lock:
        before = generator_state(generator)
        generator.set_state(state)
        try:
            yield
        finally:
            generator.set_state(before)


@contextlib.contextmanager
def evaluating(module: nn.Module, is_asked: bool) -> Iterator[None]:
    """Put every layer in evaluation mode for one run. Hold the module's lock."""
    # Not by `eval()`, which a module may override to do what flags cannot undo.
    layers = [layer for layer in module.modules() if layer.training] if is_asked else []
    try:
        for layer in layers:
            layer.training = False
        yield
    finally:
        for layer in layers:
            layer.training = True


class RefusingTraining(TorchFunctionMode):
    """On this thread, fails a callback that ignores its caller's evaluation mode.

    The server cannot reach the modules that a callback uses, but sees what they call.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _trains(func, args, kwargs):
            raise ServiceError(
                ReturnCode.NOT_IMPLEMENTED,
                f"the caller is in eval mode, but the handler runs {func.__name__} in "
                "training mode: serve the module itself, or have the handler follow "
                "`Request.evaluation`",
            )
        return func(*args, **kwargs)


def _trains(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    if (
        func in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
        and len(args) > 8
    ):
        # A packed sequence has one more argument before these.
        layers, dropout, trains = args[4:7] if type(args[3]) is bool else args[5:8]
        return trains and dropout > 0 and layers > 1
    if not kwargs.get("training"):
        return bool(kwargs.get("dropout_p"))  # of scaled_dot_product_attention
    if func is nn.functional.batch_norm:
        # Without running statistics it says `training` in either mode.
        return args[1] is not None
    if func is nn.functional.multi_head_attention_forward:
        return args[10] > 0  # the probability of dropout
    return kwargs.get("p", 1) > 0
