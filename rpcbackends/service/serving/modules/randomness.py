"""torch's default generators, which the whole process shares."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import nn

from rpcbackends._torch import generator_state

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


def draws_numbers(layer: nn.Module) -> bool:
    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return layer.p > 0
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        return layer.dropout > 0
    return isinstance(layer, nn.RReLU)
