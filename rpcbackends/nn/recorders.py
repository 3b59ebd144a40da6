"""Refuses to let a Hugging Face model report its layers' outputs with some left out.

It collects them by hooks on its own submodules, which see nothing of a remote one.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch


def _recorders(module: torch.nn.Module) -> Mapping[str, Any]:
    return getattr(module, "_can_record_outputs", None) or {}


def refuse_recording(model: torch.nn.Module, name: str) -> None:
    """Hook the model that records `name`. Call it before that submodule is moved."""
    moved = model.get_submodule(name)
    holder, path = moved, name
    while path and not _recorders(holder):
        path = path.rpartition(".")[0]
        holder = model.get_submodule(path)
    if holder is moved:  # it takes its recording along
        return
    for key, wanted in _recorders(holder).items():
        if _holds_any(moved, wanted if isinstance(wanted, list) else [wanted]):
            refuse = functools.partial(_refuse, f"output_{key}", name)
            holder.register_forward_pre_hook(refuse, with_kwargs=True)


def _holds_any(module: torch.nn.Module, recorders: list[Any]) -> bool:
    kinds = tuple(getattr(recorder, "target_class", recorder) for recorder in recorders)
    if not all(isinstance(kind, type) for kind in kinds):  # some go by name
        return True
    return any(isinstance(inner, kinds) for inner in module.modules())


def _refuse(flag: str, name: str, model: Any, args: Any, kwargs: Any) -> None:
    if (is_asked := kwargs.get(flag)) is None:
        is_asked = getattr(model.config, flag, False)
    if is_asked:
        raise RuntimeError(
            f"{flag} would leave out the layers of {name}, which is on another worker. "
            f"Place all of the {type(model).__name__} on one worker, or none of it"
        )
