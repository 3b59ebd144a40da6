"""What training changes in modules and optimizers, beyond their `state_dict`.

These *details* are which parameters are frozen, their accumulated gradients, the modes
of submodules, and which parameters each group of an optimizer has. A module is the same
one with or without torch.compile or DDP around it, and a DTensor is saved as its shard.
A placed tensor is saved as an ordinary one, and goes back to wherever it is placed now.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rpcbackends import _torch, rpc
from rpcbackends.nn.handle import Handle
from rpcbackends.nn.placing.tensor import home_of, move
from rpcbackends.training.encoding import LocalShard
from rpcbackends.training.errors import CheckpointError

Details = dict[str, Any]
Address = tuple[Any, ...]  # of a parameter: the path of its entry, then its name

_WRAPPER_KEYS = "_orig_mod", "module"


def unwrapped(thing: Any) -> Any:
    compiled = _torch.loaded("torch._dynamo.eval_frame:OptimizedModule") or ()
    while isinstance(thing, (compiled, DistributedDataParallel, nn.DataParallel)):
        thing = next(thing.children())
    return thing


def submodules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield prefix, (module := unwrapped(module))
    if not isinstance(module, Handle):
        for name, child in module.named_children():
            yield from submodules(child, f"{prefix}{name}.")


def parameters_of(thing: Any) -> dict[str, torch.Tensor]:
    """Return the local parameters of a module, or a leaf tensor itself, by name."""
    if isinstance(thing, torch.Tensor):
        return {"": thing} if thing.is_leaf else {}
    return {
        prefix + name: parameter
        for prefix, module in (
            submodules(thing) if isinstance(thing, nn.Module) else ()
        )
        if not isinstance(module, Handle)
        for name, parameter in module.named_parameters(recurse=False)
    }


def capture_details(thing: nn.Module | torch.Tensor) -> Details:
    parameters = parameters_of(thing)
    modules = dict(submodules(thing)) if isinstance(thing, nn.Module) else {}
    gradients = {n: p.grad for n, p in parameters.items() if p.grad is not None}
    return {
        "requires_grad": {name: p.requires_grad for name, p in parameters.items()},
        "gradients": to_shards(gradients),
        "training": {name: module.training for name, module in modules.items()},
        "remote": {
            name: module._on_all_workers(_capture_remote)
            for name, module in modules.items()
            if isinstance(module, Handle)
        },
    }


def restore_details(thing: nn.Module | torch.Tensor, details: Details) -> None:
    for name, parameter in parameters_of(thing).items():
        if name in details["requires_grad"]:
            parameter.requires_grad_(details["requires_grad"][name])
            gradient = from_shards(details["gradients"].get(name), parameter)
            if gradient is not None:
                gradient = gradient.to(parameter.device, parameter.dtype, copy=True)
                gradient = move(gradient, home_of(parameter))
            parameter.grad = gradient
    for name, module in submodules(thing) if isinstance(thing, nn.Module) else ():
        module.training = details["training"].get(name, module.training)
        if isinstance(module, Handle) and name in details["remote"]:
            module._on_all_workers(_restore_remote, details["remote"][name][0])


def _capture_remote(rref: rpc.RRef[nn.Module]) -> Details:
    # A remote module's gradients are those of a context, which has ended.
    return capture_details(rref.local_value()) | {"gradients": {}}


def _restore_remote(rref: rpc.RRef[nn.Module], details: Details) -> None:
    restore_details(rref.local_value(), details)


def capture_groups(
    optimizer: torch.optim.Optimizer, parameters: dict[Address, torch.Tensor]
) -> list[list[Address | None]]:
    addresses = {id(parameter): at for at, parameter in reversed(parameters.items())}
    groups = optimizer.param_groups
    return [[addresses.get(id(p)) for p in group["params"]] for group in groups]


def restore_groups(
    optimizer: torch.optim.Optimizer,
    saved: list[list[Address | None]],
    parameters: Mapping[Any, torch.Tensor],
    name: str,
) -> None:
    """Give the optimizer the groups and parameters that training had added."""
    for index, addresses in enumerate(saved):
        groups = optimizer.param_groups
        if index < len(groups) and len(groups[index]["params"]) == len(addresses):
            if not all(address in parameters for address in addresses):
                continue
        elif not all(address in parameters for address in addresses):
            raise CheckpointError(
                f"Group {index} of {name!r} had parameters that the trial does not "
                "hold. Build that group in its constructor"
            )
        members = [parameters[address] for address in addresses]
        if index < len(groups):
            groups[index]["params"][:] = members
        else:
            groups.append(optimizer.defaults | {"params": members})


def load_state(thing: Any, saved: Any) -> None:
    """`load_state_dict`, for a state that may have shards, or other wrappers' keys."""
    if isinstance(thing, nn.Module) and isinstance(saved, Mapping):
        is_wrapped = any(unwrapped(module) is not module for module in thing.modules())
        if is_wrapped or any(_without_wrappers(key) != key for key in saved):
            saved = _renamed(saved, thing.state_dict())
    if has_shards(saved) or _holds_dtensors(thing):
        saved = from_shards(saved, _layout_of(thing))
    thing.load_state_dict(saved)
    if isinstance(thing, torch.optim.Optimizer):
        for parameter, state in thing.state.items():
            if (home := home_of(parameter)) is not None:
                for key, part in state.items():
                    if isinstance(part, torch.Tensor) and key != "step":
                        state[key] = move(part, home)


def _without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_KEYS)


def _renamed(saved: Any, own: Any) -> Any:
    def rename(old: Mapping[str, Any], new: Mapping[str, Any]) -> Any:
        names = {_without_wrappers(key): key for key in new}
        return collections.OrderedDict(
            (names.get(_without_wrappers(key), key), v) for key, v in old.items()
        )

    if saved.keys() == own.keys() or len(renamed := rename(saved, own)) != len(saved):
        return saved
    if hasattr(saved, "_metadata"):
        renamed._metadata = rename(saved._metadata, own._metadata)
    return renamed


# DTensors


def _holds_dtensors(thing: Any) -> bool:
    return isinstance(thing, nn.Module) and any(
        map(_torch.is_dtensor, parameters_of(thing).values())
    )


def _layout_of(thing: Any) -> Any:
    """Return a state with DTensors wherever `thing` expects them."""
    if not isinstance(thing, torch.optim.Optimizer):
        return thing.state_dict()
    # A new optimizer has no state yet. It will be sharded as its parameters are.
    members = (p for group in thing.param_groups for p in group["params"])
    return {"state": dict(enumerate(members))}


def _mapped(function: Any, tree: Any, *others: Any) -> Any:
    """Apply a function to each leaf of a tree, and to what others have in its place."""

    def at(key: Any) -> list[Any]:
        return [_item(other, key) for other in others]

    if isinstance(tree, Mapping):
        new = {key: _mapped(function, part, *at(key)) for key, part in tree.items()}
        if all(new[key] is part for key, part in tree.items()):
            return tree
        vars(mapping := collections.OrderedDict(new)).update(
            getattr(tree, "__dict__", {})
        )
        return mapping
    if type(tree) in (list, tuple):
        parts = [_mapped(function, part, *at(i)) for i, part in enumerate(tree)]
        return type(tree)(parts)
    return function(tree, *others)


def _item(tree: Any, key: Any) -> Any:
    if isinstance(tree, Mapping):
        return tree.get(key)
    if type(tree) in (list, tuple):
        return tree[key] if isinstance(key, int) and key < len(tree) else None
    return tree  # a parameter stands for all of an optimizer's state for it


def on_host(tree: Any) -> Any:
    def to_host(leaf: Any) -> Any:
        if isinstance(leaf, LocalShard):
            return leaf._replace(tensor=leaf.tensor.cpu())
        return leaf.detach().cpu() if isinstance(leaf, torch.Tensor) else leaf

    return _mapped(to_host, tree)


def has_shards(tree: Any) -> bool:
    found: list[bool] = []
    _mapped(lambda leaf: found.append(isinstance(leaf, LocalShard)), tree)
    return any(found)


def to_shards(tree: Any) -> Any:
    def to_shard(leaf: Any) -> Any:
        if not _torch.is_dtensor(leaf):
            return leaf if home_of(leaf) is None else leaf.detach().cpu()
        offset = _torch.shard_bounds(leaf)[1]
        return LocalShard(leaf.detach().to_local(), [*leaf.shape], [*offset])

    return _mapped(to_shard, tree)


def without_contents(tree: Any) -> Any:
    """Return what is the same on every rank of a job whose DTensors are sharded."""
    return _mapped(lambda x: x.shape if isinstance(x, LocalShard) else x, tree)


def joined(trees: list[Any]) -> Any:
    """Put each DTensor together from all its shards, to be cut another way."""

    def join(first: Any, *others: Any) -> Any:
        if not isinstance(first, LocalShard):
            return first
        whole = first.tensor.new_empty(first.shape)
        for shard in first, *others:
            _window(whole, shard.offset, shard.tensor.shape).copy_(shard.tensor)
        return LocalShard(whole, first.shape, [0] * whole.dim())

    return _mapped(join, *trees)


def from_shards(tree: Any, layout: Any) -> Any:
    """Make DTensors of the saved tensors, wherever `layout` has one."""

    def from_shard(leaf: Any, like: Any) -> Any:
        is_sharded_now = type(leaf) is torch.Tensor and _torch.is_dtensor(like)
        if is_sharded_now and leaf.shape == like.shape:
            leaf = LocalShard(leaf, [*leaf.shape], [0] * leaf.dim())
        if not isinstance(leaf, LocalShard):
            return leaf
        is_whole = [*leaf.tensor.shape] == leaf.shape
        if is_whole and not _torch.is_dtensor(like):
            return leaf.tensor
        if _torch.is_dtensor(like) and [*like.shape] == leaf.shape:
            shape, offset = _torch.shard_bounds(like)
            if is_whole or (leaf.tensor.shape, leaf.offset) == (shape, [*offset]):
                local = _window(leaf.tensor, offset, shape) if is_whole else leaf.tensor
                local = local.to(like.device, copy=True)
                form = {"shape": like.shape, "stride": like.stride()}
                mesh, placements = like.device_mesh, like.placements
                return type(like).from_local(local, mesh, placements, **form)
        raise CheckpointError(
            f"The checkpoint has a shard of a DTensor of shape {leaf.shape}, which the "
            "trial does not shard in the same way"
        )

    return _mapped(from_shard, tree, layout)


def _window(whole: torch.Tensor, offset: Any, shape: Any) -> torch.Tensor:
    return whole[tuple(slice(o, o + n) for o, n in zip(offset, shape, strict=True))]
