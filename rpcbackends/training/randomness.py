"""The state of random generators: a trial's own, and the global ones."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rpcbackends._torch import generator_state

Generator = (
    torch.Generator
    | random.Random
    | np.random.Generator
    | np.random.BitGenerator
    | np.random.RandomState
)


def state_of(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator_state(generator)


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def capture_global() -> dict[str, Any]:
    on_cuda = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": generator_state(torch.default_generator),
        "cuda": list(map(generator_state, on_cuda)),
    }


def restore_global(saved: dict[str, Any]) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    if saved["cuda"]:
        torch.cuda.set_rng_state_all(saved["cuda"][: torch.cuda.device_count()])


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Undo whatever the block draws from the global generators."""
    before = capture_global()
    try:
        yield
    finally:
        restore_global(before)
