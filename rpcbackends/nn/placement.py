"""Spreads an existing model over workers."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from rpcbackends import rpc
from rpcbackends._runtime.current import current_agent
from rpcbackends._wire.sharing import find_groups
from rpcbackends.autograd.replicas import replaced
from rpcbackends.autograd.scope import Within
from rpcbackends.nn import hosting
from rpcbackends.nn.handle import Handle
from rpcbackends.nn.recorders import refuse_recording
from rpcbackends.nn.remote_module import RemoteModule, parse_remote_device
from rpcbackends.rpc.workers import find_peer

M = TypeVar("M", bound=torch.nn.Module)
Place = tuple[str, str]  # a worker's name, and a device


def place(model: M, placement: Mapping[str, str]) -> M:
    """Move submodules to workers, put RemoteModules in their stead, and return `model`.

    `placement` maps names of submodules to remote devices. Tensors that submodules
    share stay shared if they go to one place, and are refused otherwise. After an
    error the model is as it was.
    """
    places = {name: _resolve(where) for name, where in placement.items()}
    modules = {name: _movable(model, name, places) for name in places}
    _check_ties(model, places)
    handles = {}
    for worker, device in dict.fromkeys(places.values()):
        names = [name for name in places if places[name] == (worker, device)]
        with Within(None):  # in one message, which keeps their ties
            request = [modules[name] for name in names], device
            rrefs = rpc.rpc_sync(worker, hosting.adopt, request)
        for name, rref in zip(names, rrefs, strict=True):
            handles[name] = RemoteModule.init_from_module_rref(placement[name], rref)
            handles[name].training = modules[name].training
    for name, module in modules.items():
        refuse_recording(model, name)
        replaced.update(dict.fromkeys(module.parameters(), name))
    for name, handle in handles.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, handle)
    return model


def named_remote_parameters(model: torch.nn.Module) -> list[tuple[str, rpc.RRef[Any]]]:
    """Return each parameter, local or remote, once: as a name and an RRef."""
    found: dict[tuple[str, int], tuple[str, rpc.RRef[Any]]] = {}
    for prefix, module in model.named_modules():
        if isinstance(module, Handle):
            entries = module._list_parameters()
        else:
            own = module.named_parameters(recurse=False)
            entries = [(name, rpc.RRef(tensor), id(tensor)) for name, tensor in own]
        for name, rref, address in entries:
            full_name = f"{prefix}.{name}" if prefix else name
            found.setdefault((rref.owner_name(), address), (full_name, rref))
    return list(found.values())


def _resolve(remote_device: str) -> Place:
    worker, device = parse_remote_device(remote_device)
    return find_peer(current_agent(), worker).member.name, device


def _is_inside(name: str, submodule: str) -> bool:
    return name.startswith(f"{submodule}.")


def _movable(
    model: torch.nn.Module, name: str, places: dict[str, Place]
) -> torch.nn.Module:
    if not name:
        raise ValueError(
            "To place a whole model, use RemoteModule(remote_device, model)"
        )
    try:
        module = model.get_submodule(name)
    except AttributeError as error:
        raise ValueError(f"The model has no submodule {name!r}: {error}") from None
    if outer := [other for other in places if _is_inside(name, other)]:
        raise ValueError(f"{name} is inside {outer[0]}, which is placed as a whole")
    if isinstance(module, Handle):
        raise ValueError(f"{name} is on another worker already")
    if module.forward == torch.nn.Module.forward.__get__(module):
        raise ValueError(
            f"{name} is a {type(module).__name__}, which cannot be called. Place its "
            "members one by one"
        )
    return module


def _check_ties(model: torch.nn.Module, places: dict[str, Place]) -> None:
    named = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    same: dict[int, list[int]] = {}
    for index, (_, tensor) in enumerate(named):
        same.setdefault(id(tensor), []).append(index)
    is_lazy = torch.nn.parameter.is_lazy
    data = [torch.empty(0) if is_lazy(t) else t.detach() for _, t in named]
    overlapping = [[span.place for span in group] for group in find_groups(data)]
    for group in *same.values(), *overlapping:
        homes = {}
        for name, _ in map(named.__getitem__, group):
            home = (
                f"on {'/'.join(p)}" for m, p in places.items() if _is_inside(name, m)
            )
            homes[next(home, "here")] = name
        if len(homes) > 1:
            apart = " and ".join(f"{name} ({home})" for home, name in homes.items())
            raise ValueError(
                f"{apart} are tied, and would drift apart in training. Give them one "
                "place, or untie them first"
            )
