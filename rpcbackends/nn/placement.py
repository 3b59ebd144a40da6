"""Spreads a model's tensors over workers. See docs/placing.md."""

import fnmatch
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.nn import Module

from rpcbackends import _process, _torch, rpc
from rpcbackends._runtime.current import current_agent
from rpcbackends._wire.sharing import find_groups
from rpcbackends.nn.handle import Handle
from rpcbackends.nn.hosting import list_parameters
from rpcbackends.nn.placing import hooks
from rpcbackends.nn.placing.channel import channel_to
from rpcbackends.nn.placing.instructions import PUT, READ, is_dense
from rpcbackends.nn.placing.tensor import (
    Home,
    PlacedTensor,
    can_take_data,
    home_of,
    move,
    wrap,
)
from rpcbackends.nn.placing.weights import Stored, compute_buffers, find_weights
from rpcbackends.nn.remote_module import parse_remote_device

M = TypeVar("M", bound=Module)
Destination = str | Sequence[str] | None
Names = dict[torch.Tensor, list[str]]

_patched_agents: weakref.WeakSet[Any] = weakref.WeakSet()


def place(
    model: M,
    placement: Mapping[str, Destination],
    *,
    weights: str | os.PathLike[str] | None = None,
) -> M:
    """Move the tensors of a model's submodules to workers, and return the model.

    The modules and their Python stay in this process, the driver, and each operator on
    a placed tensor runs on the worker that holds it. Parameters keep their identity, so
    ties, hooks and existing optimizers go on working. A parameter that is added to a
    placed module later, such as an adapter, moves at the module's next call.

    **Placed tensors.** Whatever is computed from a placed tensor is placed too, and
    goes straight from one worker to the next. Placed and local tensors mix in any
    operator. A factory such as `torch.zeros(n, device=x.device)` makes a local tensor,
    which is sent to each operator that needs it, whereas `x.new_zeros(n)` is beside
    `x`. So transformers' static cache is right but slow; use its default one.

    - `.device` is always `cpu`. `.cpu()` gives an ordinary copy on the driver, through
      which gradients flow, but `.to("cpu")` and a module's `.cpu()` move nothing.
    - `.item()`, `.tolist()`, printing, pickling and use in a call wait for the worker
      and fetch the values. `torch.save` writes ordinary tensors.
    - `state_dict()` and `copy.deepcopy` give placed tensors, which end with their
      workers.
    - `.numpy()` and `.data_ptr()` give a copy for reading. The array refuses writes,
      and writes to the address never reach the worker.
    - `placed.data = x` and writes through `.data` work. `local.data = placed`, `set_`
      between places, DLPack and `share_memory_` raise `RuntimeError`. So does C++ that
      reads memory without an operator, as `tensor_split` does for its indices; pass it
      `.cpu()`.
    - A sparse or nested result, such as a sparse gradient, comes to the driver.
    - Each random operator takes a seed from the driver's generator. So `manual_seed`,
      checkpoints and resumed runs repeat, but with other numbers than one process
      draws.
    - A custom operator runs on the worker, which imports the module of a
      `torch.library.custom_op`, and must have loaded any other.
    - `torch.compile` runs, but compiles nothing that is placed. `torch.jit.trace` and
      `torch.export` raise.

    **Errors.** The driver does not wait for an operator that it has run before on the
    same shapes. So an error that depends on values is raised when the same thread next
    waits. Whatever needed the failed result is skipped, writes in place too, and
    everything else runs. A skipped result raises the error again whenever it is used.
    An optimizer's `step` waits before it starts and before it returns. A wait has no
    timeout; Ctrl-C ends it, and what was already called still runs.

    **GPUs.** A worker runs each operator with its own device's kernel. Attention
    reaches it as one operator, whose backward computes the forward again, or with
    dropout as matrix products. An operator that exists only for CPUs, as an LSTM's
    does, runs on the worker's CPU. Tensors pass between workers through host memory.
    None of this has been run on a GPU.

    Args:
        model: The model, which is changed in place.
        placement: A dict from submodules to places. A key is a submodule's name, or
            `""` for the whole model, or a pattern in which `*`, `?` and `[01]` match
            within one part of a name. A place is `"worker0"`, `"worker0/cuda:1"` or
            `"rank:2/cpu"`, or None for the driver. A list of places spreads a pattern's
            matches in runs of about equal size. The entry of an inner module wins over
            that of an outer one, and what no entry covers stays where it is.
            `{"": None}` brings everything back, with its optimizer state.
        weights: A folder of safetensors, or one file, at a path that the driver and the
            workers all see. Each worker reads its own tensors, by the model's own
            names, and casts them to the model's dtypes. Meta buffers that are never
            saved are computed by the model's `_init_weights`; if it has none, assign
            them first. Without `weights`, a meta model raises until
            `load_state_dict(..., assign=True)`.

    Raises:
        ValueError: A key matches nothing, tied tensors are given different places, or
            the model has a scripted module or a subclass of `Parameter`, for which
            there is `RemoteModule`. After any error, no tensor has moved.
        AuthenticationError: A worker has an allowlist, which would be void if a driver
            could have it run any operator.
    """
    if not isinstance(model, Module) or not isinstance(placement, Mapping):
        raise TypeError("place takes an nn.Module, and a dict from names to workers")
    homes = _assign_homes(model, placement)
    names = _names_of_tensors(model)
    groups = _group_by_memory(names, homes)
    stored = {} if weights is None else find_weights(model, names, weights)
    _patch_torch()
    with torch.inference_mode(False), torch.no_grad():
        if weights is not None:
            compute_buffers(model, stored)
        moves = [m for group, home in groups for m in _copy(group, home, stored)]
        for tensor, new in moves:
            hooks.become(tensor, new)
    for optimizer in list(hooks.optimizers):
        if any(parameter in names for parameter in optimizer.state):
            hooks.move_state(optimizer)
    for module in model.modules():
        _torch.remove_forward_hooks(module, _is_our_hook)
    _hook_edges(model, "", homes)
    return model


def placed_on(tensor: torch.Tensor) -> str | None:
    """Return where a tensor is, such as `"worker1/cpu"`, or None if it is local."""
    return None if (home := home_of(tensor)) is None else home.name


def named_remote_parameters(model: Module) -> list[tuple[str, rpc.RRef[Any]]]:
    """List each of a model's parameters once, as a pair of its name and an RRef.

    It covers those that are local, placed or inside a remote module.
    `DistributedOptimizer` takes the list, or parameter groups made from it.
    """
    return [(name, rref) for name, rref, _ in list_parameters(model)]


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _assign_homes(
    model: Module, placement: Mapping[str, Destination]
) -> dict[str, Home]:
    """Return every module's home, by each of its names."""
    modules = dict(model.named_modules(remove_duplicate=False))
    chosen: dict[str, Home] = {}
    for pattern, destination in placement.items():
        matches = [name for name in modules if _matches(name, pattern)]
        if not matches:
            raise ValueError(f"The model has no submodule {pattern!r}")
        targets = _resolve(pattern, destination)
        if len(targets) > 1 and matches == [pattern]:
            raise ValueError(
                f"{pattern!r} names one module, which cannot be spread over a list. "
                f"For its children, write {_join(pattern, '*')!r}"
            )
        sizes = [sum(t.nbytes for t in _names_of_tensors(modules[n])) for n in matches]
        for name, share in zip(matches, _spread(sizes, len(targets)), strict=True):
            _check_movable(name, modules[name])
            chosen[name] = targets[share]
    homes: dict[str, Home] = {}
    covered = set()
    for name, module in modules.items():
        parent = name.rpartition(".")[0]
        if name in chosen or parent in covered:
            covered.add(name)
        earlier = [] if name in covered else _torch.forward_pre_hooks(module)
        edges = (hook.home for hook in earlier if isinstance(hook, hooks.Edge))
        homes[name] = chosen.get(name, next(edges, homes.get(parent)))
    return homes


def _matches(name: str, pattern: str) -> bool:
    if not isinstance(pattern, str):
        raise TypeError(f"A submodule is named by a string, not by {pattern!r}")
    parts, wanted = name.split("."), pattern.split(".")
    same_depth = len(parts) == len(wanted) and bool(name) == bool(pattern)
    return same_depth and all(map(fnmatch.fnmatchcase, parts, wanted))


def _resolve(pattern: str, destination: Destination) -> list[Home]:
    places: Any = (
        destination if isinstance(destination, list | tuple) else [destination]
    )
    if not places:
        raise ValueError(f"The list of workers for {pattern!r} is empty")
    try:
        return [p if p is None else channel_to(*parse_remote_device(p)) for p in places]
    except Exception as error:
        error.add_note(
            f"{pattern!r} was to go to {destination!r}. A place is a worker's name, "
            "with a device after a slash if you like, or None for this process"
        )
        raise


def _spread(sizes: list[int], count: int) -> list[int]:
    """Cut into runs of about equal size: each item goes to where its middle falls."""
    sizes = sizes if any(sizes) else [1] * len(sizes)
    total, before, shares = sum(sizes), 0, []
    for size in sizes:
        shares.append(min(count - 1, (2 * before + size) * count // (2 * total)))
        before += size
    return shares


def _check_movable(name: str, module: Module) -> None:
    if isinstance(module, Handle):
        raise ValueError(f"{name} is a {type(module).__name__}, on its worker already")
    if any(isinstance(inner, torch.jit.ScriptModule) for inner in module.modules()):
        raise ValueError(f"{name} is or holds a scripted module. Use a RemoteModule")


def _names_of_tensors(model: Module) -> Names:
    """A lazy parameter is left out. It is placed once its first call has made it."""
    names: Names = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Handle):
            continue
        for members in module.named_parameters, module.named_buffers:
            for name, tensor in members(prefix, False, False):
                if not torch.nn.parameter.is_lazy(tensor):
                    names.setdefault(tensor, []).append(name)
    return names


def _group_by_memory(
    names: Names, homes: dict[str, Home]
) -> list[tuple[list[torch.Tensor], Home]]:
    """Return the sets of tensors that share memory, each with its one home."""
    tensors = list(names)
    overlapping = find_groups([tensor.detach() for tensor in tensors])
    leaders = {span.place: group[0].place for group in overlapping for span in group}
    groups: dict[Any, list[torch.Tensor]] = {}
    for index, tensor in enumerate(tensors):
        is_placed = type(tensor) is PlacedTensor
        key = tensor._placed.memory if is_placed else leaders.get(index, index)  # type: ignore[attr-defined]
        groups.setdefault(key, []).append(tensor)
    settled = []
    for group in groups.values():
        wanted = {homes[n.rpartition(".")[0]]: n for t in group for n in names[t]}
        if len(wanted) > 1:
            apart = " and ".join(
                f"{name} ({f'on {home}' if home else 'here'})"
                for home, name in wanted.items()
            )
            raise ValueError(f"{apart} are tied. Give them one place, or untie them")
        ((home, name),) = wanted.items()
        if home_of(group[0]) is not home:
            _check_placeable(name, group)
        settled.append((group, home))
    return settled


def _check_placeable(name: str, group: list[torch.Tensor]) -> None:
    for tensor in group:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter, PlacedTensor):
            raise ValueError(
                f"{name} is a {type(tensor).__name__}, and a subclass cannot be "
                "placed. Use a RemoteModule"
            )
        if not tensor.is_leaf:
            raise ValueError(f"{name} is part of a graph. Detach it first")
    if len(group) > 1 and type(group[0]) is PlacedTensor:
        raise ValueError(f"{name} overlaps another tensor, so it cannot move again")


def _copy(
    group: list[torch.Tensor], home: Home, stored: dict[torch.Tensor, Stored]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return the tensors that must change, each with its new contents."""
    first = group[0]
    if first in stored:
        if len(group) > 1:
            raise ValueError(f"{stored[first].key} overlaps another, so cannot be read")
        if home is None:
            return [(first, stored[first].read(first.dtype))]
        return [(first, wrap(home.keep(READ, 1, *stored[first][:2], first.dtype)[0]))]
    if home_of(first) is home or first.is_meta or not is_dense(first):
        return []
    if home is None or type(first) is PlacedTensor:
        return [(first, move(first, home))]
    values = home.keep(PUT, len(group), [tensor.detach().cpu() for tensor in group])
    return list(zip(group, map(wrap, values), strict=True))


def _is_our_hook(hook: Any) -> bool:
    return isinstance(hook, hooks.Edge) or hook is hooks.write_back


def _hook_edges(module: Module, name: str, homes: dict[str, Home]) -> None:
    """Hook the largest modules that can be called, and are each in one place."""
    if isinstance(module, Handle | torch.jit.ScriptModule):
        return
    inside = {homes[inner] for inner, _ in module.named_modules(None, name, False)}
    if len(inside) > 1 or type(module).forward is Module.forward:
        for child_name, child in module.named_children():
            _hook_edges(child, _join(name, child_name), homes)
    elif homes[name] or (name and _torch.parameters_within(module)):
        edge = hooks.Edge(homes[name])
        module.register_forward_pre_hook(edge, prepend=True, with_kwargs=True)
        module.register_forward_hook(hooks.write_back, with_kwargs=True)


def _patch_torch() -> None:
    if (agent := current_agent()) not in _patched_agents:
        patches = _process.Patches()
        agent.on_stop.append(patches.undo)
        patches.add(_process.hook_optimizers, hooks.before_step, hooks.after_step)
        patches.add(_process.wrap_data_check, can_take_data)
        _patched_agents.add(agent)
