"""The state of random generators: a trial's own, and the global ones."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from rpcbackends._torch import generator_state

_ACCELERATORS = "cuda", "xpu"  # with one generator for each device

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


def generators_of(thing: Any) -> dict[str, Generator]:
    attributes = getattr(thing, "__dict__", {}).items()
    return {name: value for name, value in attributes if isinstance(value, Generator)}


def datasets_in(dataset: Any) -> list[Any]:
    """Return a dataset, and those that it wraps as `Subset` does."""
    inner = getattr(dataset, "__dict__", {}).get("dataset")
    return [dataset, *(datasets_in(inner) if isinstance(inner, Dataset) else ())]


def fingerprint_of(generator: Generator) -> bytes:
    state = state_of(generator)
    return pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state)


def fingerprint(dataset: Any) -> list[Any]:
    """Return something that changes when a dataset draws on the CPU."""
    own = [g for part in datasets_in(dataset) for g in generators_of(part).values()]
    of_numpy = pickle.dumps(np.random.get_state(legacy=False))
    others = map(fingerprint_of, [torch.default_generator, *own])
    return [random.getstate(), of_numpy, *others]


def capture_global() -> dict[str, Any]:
    saved = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": generator_state(torch.default_generator),
    }
    for name in _ACCELERATORS:
        module = getattr(torch, name)
        generators = module.default_generators if module.is_initialized() else ()
        saved[name] = list(map(generator_state, generators))
    if torch.mps.is_available():
        saved["mps"] = torch.mps.get_rng_state()
    return saved


def restore_global(saved: dict[str, Any]) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    for name in _ACCELERATORS:
        if states := saved.get(name):
            module = getattr(torch, name)
            module.set_rng_state_all(states[: module.device_count()])
    if "mps" in saved and torch.mps.is_available():
        torch.mps.set_rng_state(saved["mps"])


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Undo whatever the block draws from the global generators."""
    before = capture_global()
    try:
        yield
    finally:
        restore_global(before)
