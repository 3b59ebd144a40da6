"""Reads and restores a tree of stateful things, wherever each lives.

A path is the keys that lead to a thing from the root, a dict of entries. Each thing has
a kind, which says how its state is taken and put back. What is behind an RRef is
handled in the same way, on its owner.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from rpcbackends import _torch, rpc
from rpcbackends.optim import DistributedScheduler
from rpcbackends.rpc.actors import has_methods
from rpcbackends.training import (
    encoding,
    loaders,
    modules,
    plain,
    randomness,
    tensor_file,
)
from rpcbackends.training.errors import CheckpointError
from rpcbackends.training.plain import AttributeLocator, Path, Setter

# What each path held, which its saved state does not tell. Release 7c07df6 saved none.
Kinds = dict[Path, str]

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque}
# Not asked again, so that the loss of such an actor fails no checkpoint.
_stateless: weakref.WeakSet[rpc.ActorHandle] = weakref.WeakSet()
_TYPED = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler


def check(trial: Any, entries: dict[Any, Any]) -> None:
    """Raise unless the entries can be saved and put back. Nothing is changed."""
    with randomness.undisturbed():
        locator = None if trial is None else AttributeLocator(trial)
        is_held = locator is not None and locator.is_held(trial.stateful())
        encoding.encode([*entries], _name(()))
        for name, thing in entries.items():
            _check(thing, (name,), locator, has_place=is_held)


def restore(trial: Any, entries: Any, saved: Any, shard: Any, everything: Any) -> None:
    """Optimizers' parameters are looked for in `everything`."""
    notes = shard.get("kinds", {}), shard.get("details", {}), _parameters_in(everything)
    restorer = _Restorer(*notes, AttributeLocator(trial))
    restorer.root = trial.stateful()
    restorer.restore_all(entries, saved, ())


def subject_of(thing: Any) -> Any:
    """Return the thing whose state this one has."""
    is_scheduler = isinstance(thing, DistributedScheduler)
    return thing._optimizer if is_scheduler else modules.unwrapped(thing)


def is_object(thing: Any) -> bool:
    """Whether it is saved whole, and restored in place, when a trial holds it."""
    if isinstance(thing, torch.Tensor):
        return thing.is_leaf
    kinds = rpc.RRef | rpc.ActorHandle | DistributedScheduler | randomness.Generator
    return (
        isinstance(thing, kinds) or loaders.is_loader(thing) or _has_state_dict(thing)
    )


def _has_state_dict(thing: Any) -> bool:
    methods = "state_dict", "load_state_dict"
    return not isinstance(thing, type) and all(hasattr(thing, name) for name in methods)


def _walk(thing: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, thing
    if not is_object(thing):
        parts = plain.parts_of(vars(thing) if _is_record(thing) else thing) or {}
        for key, part in parts.items():
            yield from _walk(part, (*path, key))


def things_in(tree: Any) -> list[Any]:
    return [thing for _, thing in _walk(tree)]


def ids_in(tree: Any) -> set[int]:
    """Return the ids of what a tree holds, but for numbers, which have no identity."""
    things = (
        t for t in things_in(tree) if plain.can_refill(t) or not plain.is_plain(t)
    )
    return {id(subject_of(thing)) for thing in things}


def path_of(thing: Any, tree: Any) -> Path | None:
    return next((path for path, found in _walk(tree) if found is thing), None)


def thing_at(path: Path, tree: Any) -> Any:
    return dict(_walk(tree)).get(path)


def _parameters_in(tree: Any, root: Path = ()) -> dict[modules.Address, torch.Tensor]:
    return {
        (*path, name): parameter
        for path, thing in _walk(tree, root)
        for name, parameter in modules.parameters_of(thing).items()
    }


def _is_record(thing: Any) -> bool:
    is_namespace = isinstance(thing, SimpleNamespace | Namespace)
    is_record = is_namespace or dataclasses.is_dataclass(thing)
    return is_record and hasattr(thing, "__dict__")


def _kind_of(thing: Any, path: Path) -> str:
    if isinstance(thing, rpc.RRef):
        return "remote"
    if isinstance(thing, rpc.ActorHandle):
        return "actor"
    if isinstance(thing, torch.Tensor):
        return "tensor"
    if isinstance(thing, np.ndarray):
        return "array"
    if loaders.is_loader(thing):
        return "loader"
    if _has_state_dict(thing) or isinstance(thing, DistributedScheduler):
        return "object"
    if isinstance(thing, randomness.Generator):
        return "generator"
    if path and plain.is_plain(thing):
        return "plain"
    if isinstance(thing, Mapping):
        return "dict"
    for kind, sequence in _SEQUENCES.items():
        if isinstance(thing, sequence):
            return kind
    if _is_record(thing):
        return "record"
    hint = ". Name its DataLoader instead" if isinstance(thing, Iterator) else ""
    raise CheckpointError(
        f"Cannot restore {_name(path)!r} in place: a {type(thing).__name__} is not a "
        "tensor, a random generator or a plain value, and has no state_dict and "
        f"load_state_dict{hint}"
    )


def _name(path: Path) -> str:
    return "/".join(["stateful()", *map(str, path)])


class Capturer:
    """Takes the state of parts of a tree, and notes their kinds and details by path."""

    def __init__(self, tree: Any, root: Path = ()) -> None:
        self.kinds: Kinds = {}
        self.details: dict[Path, modules.Details] = {}
        self._parameters = functools.cache(lambda: _parameters_in(tree, root))

    def capture(self, thing: Any, path: Path) -> Any:
        self.kinds[path] = kind = _kind_of(thing, path)
        if kind == "remote":
            state, kinds, details = _ask_owner(thing, _capture_owned, path)
            self.kinds |= kinds
            self.details |= details
            return state
        if kind == "actor":
            return _ask_actor(thing, "state_dict", path)
        if kind in ("array", "plain"):
            return thing
        if kind == "loader":
            return loaders.capture(thing)
        if kind == "generator":
            return randomness.state_of(thing)
        if kind in ("tensor", "object"):
            owner = (
                subject_of(thing) if isinstance(thing, DistributedScheduler) else thing
            )
            state = modules.to_shards(owner if kind == "tensor" else owner.state_dict())
            self._note_details(thing, path)
            return state
        parts = plain.parts_of(vars(thing) if kind == "record" else thing) or {}
        return {key: self.capture(part, (*path, key)) for key, part in parts.items()}

    def _note_details(self, thing: Any, path: Path) -> None:
        if isinstance(thing, torch.nn.Module | torch.Tensor):
            self.details[path] = modules.capture_details(thing)
        elif isinstance(thing, _TYPED):
            self.details[path] = {"class": type(thing).__name__}
        if isinstance(thing, torch.optim.Optimizer):
            groups = modules.capture_groups(thing, self._parameters())
            self.details[path]["groups"] = groups


def _check(
    thing: Any, path: Path, locator: AttributeLocator | None, has_place: bool
) -> None:
    """`has_place` says that the thing's container can be assigned to.

    There is no `locator` inside a record or behind an RRef. Those outlive the call of
    `stateful()`, and so do all containers in them.
    """
    kind = _kind_of(thing, path)
    if kind == "remote":
        return _ask_owner(thing, _check_owned, path)
    if kind == "record":
        return _check(vars(thing), path, None, has_place=True)
    is_held = plain.can_refill(thing) and (locator is None or locator.is_held(thing))
    parts = plain.parts_of(thing) if kind not in ("object", "loader", "actor") else None
    if kind == "plain" and not (has_place or is_held):
        has_place = bool(locator and locator.attribute_at(path, thing))
        if not has_place and parts is None:
            raise _no_place(thing, path)
    if parts is None or (kind == "plain" and (has_place or is_held)):
        encoding.encode(Capturer(thing, path).capture(thing, path), _name(path))
        return
    encoding.encode([*parts], _name(path))
    for key, part in parts.items():
        _check(part, (*path, key), locator, has_place=is_held)


def _no_place(thing: Any, path: Path) -> CheckpointError:
    return CheckpointError(
        f"Cannot restore {_name(path)!r} in place: this {type(thing).__name__} is not "
        "an attribute of the trial, nor in a dict or list that the trial keeps"
    )


@dataclasses.dataclass
class _Restorer:
    """Puts saved state back into the things of a tree."""

    _kinds: Kinds
    _details: dict[Path, modules.Details]
    _parameters: dict[modules.Address, torch.Tensor]
    _locator: AttributeLocator | None
    root: Any = None  # what `stateful()` returned, from which the entries were copied

    def restore(self, thing: Any, saved: Any, path: Path, put: Setter | None) -> None:
        kind = _kind_of(thing, path)
        if kind == "remote":
            notes = (_below(by_path, path) for by_path in (self._kinds, self._details))
            _ask_owner(thing, _restore_owned, path, saved, *notes)
        elif kind == "actor":
            _ask_actor(thing, "load_state_dict", path, saved)
        elif kind in ("tensor", "array", "object"):
            self._restore_object(thing, saved, path, kind)
        elif kind == "loader":
            is_ours = self._kinds.get(path) == "loader"
            name = "/".join(map(str, path))
            loaders.restore(thing, saved if is_ours else {"own": saved}, name)
        elif kind == "generator":
            randomness.set_state(thing, saved)
        elif kind == "record":
            dataclasses.replace(self, _locator=None).restore_all(
                vars(thing), saved, path
            )
        elif kind == "plain" and self._kinds:
            self._replace(thing, saved, path, put)
        else:
            self.restore_all(thing, saved, path)

    def _restore_object(self, thing: Any, saved: Any, path: Path, kind: str) -> None:
        details = self._details.get(path, {})
        if details.get("class", own := type(thing).__name__) != own:
            raise CheckpointError(
                f"The checkpoint has the state of a {details['class']} in "
                f"{_name(path)!r}, but the trial has a {own}"
            )
        if "groups" in details:
            modules.restore_groups(
                thing, details["groups"], self._parameters, _name(path)
            )
        if kind != "object":
            copy_into(thing, modules.from_shards(saved, thing), path)
        elif isinstance(thing, DistributedScheduler):
            subject_of(thing).load_state_dict(saved)
        else:
            modules.load_state(thing, saved)
        if "gradients" in details:
            modules.restore_details(thing, details)

    def _restore_parts(self, container: Any, saved: dict[Any, Any], path: Path) -> None:
        holder = container if path else self.root
        can_put = self._is_held(holder)
        for key, state in saved.items():
            put = functools.partial(operator.setitem, holder, key)
            self.restore(container[key], state, (*path, key), put if can_put else None)

    def _is_held(self, thing: Any) -> bool:
        is_own = self._locator is None or self._locator.is_held(thing)
        return is_own and plain.can_refill(thing)

    def restore_all(self, container: Any, saved: Any, path: Path) -> None:
        found = plain.parts_of(saved) or {}
        if path and isinstance(container, dict) and self._is_held(container):
            for key in found:  # plain values that it has gained in training
                if self._kinds.get((*path, key)) == "plain":
                    container.setdefault(key, None)
        parts = plain.parts_of(container)
        if parts is None or parts.keys() != found.keys():
            has = repr(container) if parts is None else [*parts]
            raise CheckpointError(
                f"The checkpoint has {[*found]} in {_name(path)!r}, but the trial "
                f"has {has}"
            )
        self._restore_parts(container, {key: found[key] for key in parts}, path)

    def _replace(self, thing: Any, saved: Any, path: Path, put: Setter | None) -> None:
        is_held = self._is_held(thing)
        if put is None and self._locator is not None:
            put = self._locator.attribute_at(path, thing)
        if put is None and not is_held:
            if plain.parts_of(thing) is None:
                raise _no_place(thing, path)
            return self.restore_all(thing, saved, path)
        value = plain.refilled(thing, self._as_value(saved, path))
        if put is not None:
            put(value)
        elif value is not thing:
            raise _no_place(thing, path)

    def _as_value(self, saved: Any, path: Path) -> Any:
        """What began as None, or as an empty list, may have come to hold tensors."""
        kind = self._kinds.get(path, "plain")
        if kind in ("plain", "tensor", "array"):
            return saved
        if kind != "dict" and kind not in _SEQUENCES:
            raise CheckpointError(
                f"The checkpoint has the state of an object in {_name(path)!r}, and "
                "the trial has none to load it into. Build it in its constructor"
            )
        parts = {key: self._as_value(v, (*path, key)) for key, v in saved.items()}
        return parts if kind == "dict" else _SEQUENCES[kind](parts.values())


def copy_into(thing: Any, saved: Any, path: Path) -> None:
    is_array = isinstance(thing, np.ndarray)
    if not isinstance(saved, np.ndarray if is_array else torch.Tensor) or (
        saved.shape != thing.shape
    ):
        raise CheckpointError(
            f"The checkpoint has no {'array' if is_array else 'tensor'} of shape "
            f"{tuple(thing.shape)} for {_name(path)!r}"
        )
    if isinstance(saved, np.ndarray):
        np.copyto(thing, saved)
    elif (
        type(saved) is torch.Tensor
        and saved.dtype == thing.dtype
        and thing.element_size() == 1
        and not thing.is_sparse
    ):
        # torch has no copy for some of the narrow dtypes.
        tensor_file.as_integers(thing.detach()).copy_(tensor_file.as_integers(saved))
    else:
        with torch.no_grad():
            thing.copy_(saved)


def _ask_owner(rref: rpc.RRef[Any], function: Any, *arguments: Any) -> Any:
    return rpc.rpc_sync(rref.owner(), function, (rref, *arguments), timeout=0)


def _ask_actor(actor: rpc.ActorHandle, method: str, path: Path, *arguments: Any) -> Any:
    if not has_state(actor):
        raise CheckpointError(
            f"Cannot restore {_name(path)!r}: this actor has no state_dict and "
            "load_state_dict"
        )
    return getattr(actor, method).options(timeout=0)(*arguments).wait()


def has_state(thing: Any) -> bool:
    """Of an object, whether there is anything to save. Only an owner can tell."""
    if isinstance(thing, rpc.ActorHandle):
        methods = "state_dict", "load_state_dict"
        if thing not in _stateless and not has_methods(thing, *methods):
            _stateless.add(thing)
        return thing not in _stateless
    return not isinstance(thing, rpc.RRef) or _ask_owner(thing, _has_state_owned)


def _has_state_owned(rref: rpc.RRef[Any]) -> bool:
    """A tensor is data, unless it is trained or has been changed in place."""
    return any(
        is_object(thing)
        and (
            not isinstance(thing, torch.Tensor)
            or thing.requires_grad
            or any(_torch.tensor_versions(thing))
        )
        for thing in things_in(rref.local_value())
    )


def _below(by_path: dict[Path, Any], path: Path) -> dict[Path, Any]:
    return {p: value for p, value in by_path.items() if p[: len(path)] == path}


def _capture_owned(rref: rpc.RRef[Any], path: Path) -> tuple[Any, Kinds, Any]:
    capturer = Capturer(rref.local_value(), path)
    state = capturer.capture(rref.local_value(), path)
    return modules.on_host(state), capturer.kinds, modules.on_host(capturer.details)


def _check_owned(rref: rpc.RRef[Any], path: Path) -> None:
    _check(rref.local_value(), path, None, has_place=False)


def _restore_owned(rref: rpc.RRef[Any], path: Path, saved: Any, *notes: Any) -> None:
    thing = rref.local_value()
    restorer = _Restorer(notes[0], notes[1], _parameters_in(thing, path), None)
    restorer.restore(thing, saved, path, None)
