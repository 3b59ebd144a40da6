"""Reads and restores what a trial calls stateful, wherever it lives."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from rpcbackends import rpc
from rpcbackends.training.errors import CheckpointError


def capture(thing: Any, name: str) -> Any:
    if isinstance(thing, rpc.RRef):
        return rpc.rpc_sync(thing.owner(), _capture_owned, (thing, name), timeout=0)
    if isinstance(thing, torch.Tensor):
        return thing.detach()
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return thing.state_dict()
    return {key: capture(part, f"{name}/{key}") for key, part in _parts(thing, name)}


def restore(thing: Any, saved: Any, name: str) -> None:
    if isinstance(thing, rpc.RRef):
        rpc.rpc_sync(thing.owner(), _restore_owned, (thing, saved, name), timeout=0)
    elif isinstance(thing, torch.Tensor):
        if not isinstance(saved, torch.Tensor) or saved.shape != thing.shape:
            raise CheckpointError(
                f"The checkpoint has no tensor of shape {tuple(thing.shape)} "
                f"for {name!r}"
            )
        thing.detach().copy_(saved)
    elif hasattr(thing, "load_state_dict"):
        thing.load_state_dict(saved)
    else:
        parts = dict(_parts(thing, name))
        found = list(saved) if isinstance(saved, dict) else []
        if parts.keys() != set(found):
            raise CheckpointError(
                f"The checkpoint has {found} in {name!r}, but the trial has {[*parts]}"
            )
        for key, part in parts.items():
            restore(part, saved[key], f"{name}/{key}")


def _parts(thing: Any, name: str) -> list[tuple[Any, Any]]:
    if isinstance(thing, Mapping):
        return list(thing.items())
    if isinstance(thing, list | tuple):
        return list(enumerate(thing))
    raise CheckpointError(
        f"Cannot restore {name!r} in place: a {type(thing).__name__} is not a tensor, "
        "and has no state_dict and load_state_dict"
    )


def _capture_owned(rref: rpc.RRef[Any], name: str) -> Any:
    state = capture(rref.local_value(), name)
    on_host = tree_map_only(torch.Tensor, torch.Tensor.cpu, state)
    if hasattr(state, "_metadata"):
        on_host._metadata = state._metadata
    return on_host


def _restore_owned(rref: rpc.RRef[Any], saved: Any, name: str) -> None:
    restore(rref.local_value(), saved, name)


def capture_random_state() -> dict[str, Any]:
    on_cuda = torch.cuda.is_initialized()
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if on_cuda else [],
    }


def restore_random_state(saved: dict[str, Any]) -> None:
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    torch.cuda.set_rng_state_all(saved["cuda"][: torch.cuda.device_count()])
