"""Reads and restores what a trial calls stateful, wherever it lives."""

from __future__ import annotations

import dataclasses
import functools
import operator
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from rpcbackends import _torch, rpc
from rpcbackends.training import encoding, loaders, plain, randomness, tensor_file
from rpcbackends.training.errors import CheckpointError
from rpcbackends.training.plain import AttributeLocator, Path, Setter
from rpcbackends.training.trial import Trial

# What each path held, which its saved state does not tell. Release 0.1.0 saved none.
Kinds = dict[Path, str]

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque}


def capture(trial: Trial) -> tuple[Any, Kinds]:
    kinds: Kinds = {}
    return _capture(trial.stateful(), (), kinds), kinds


def check(trial: Trial) -> None:
    """Raise unless the state can be saved and put back. Nothing is changed or sent."""
    with randomness.undisturbed():
        _check(trial.stateful(), (), AttributeLocator(trial), has_place=False)


def restore(trial: Trial, saved: Any, kinds: Kinds) -> None:
    _Restorer(kinds, AttributeLocator(trial)).restore(trial.stateful(), saved, (), None)


def restore_entries(trial: Trial, saved: dict[Any, Any], kinds: Kinds) -> None:
    """Like `restore`, but what `saved` lacks stays as it was built."""
    _Restorer(kinds, AttributeLocator(trial)).restore_parts(trial.stateful(), saved, ())


def _kind_of(thing: Any, path: Path) -> str:
    if isinstance(thing, rpc.RRef):
        return "remote"
    if isinstance(thing, torch.Tensor):
        return "tensor"
    if isinstance(thing, np.ndarray):
        return "array"
    if isinstance(thing, DataLoader) and loaders.can_follow(thing):
        return "loader"
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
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
    is_record = isinstance(thing, SimpleNamespace | Namespace)
    if (is_record or dataclasses.is_dataclass(thing)) and hasattr(thing, "__dict__"):
        return "record"
    hint = ". Name its DataLoader instead" if isinstance(thing, Iterator) else ""
    raise CheckpointError(
        f"Cannot restore {_name(path)!r} in place: a {type(thing).__name__} is not a "
        "tensor, a random generator or a plain value, and has no state_dict and "
        f"load_state_dict{hint}"
    )


def _name(path: Path) -> str:
    return "/".join(["stateful()", *map(str, path)])


def _capture(thing: Any, path: Path, kinds: Kinds) -> Any:
    kinds[path] = kind = _kind_of(thing, path)
    if kind == "remote":
        state, inner = _ask_owner(thing, _capture_owned, path)
        kinds.update(inner)
        return state
    if kind in ("tensor", "array", "plain"):
        return thing
    if kind == "loader":
        return loaders.capture(thing)
    if kind == "object":
        return thing.state_dict()
    if kind == "generator":
        return randomness.state_of(thing)
    parts = plain.parts_of(vars(thing) if kind == "record" else thing) or {}
    return {key: _capture(part, (*path, key), kinds) for key, part in parts.items()}


def _check(
    thing: Any, path: Path, locator: AttributeLocator | None, has_place: bool
) -> None:
    """Without `locator`, it is inside something that stays, so every container does."""
    kind = _kind_of(thing, path)
    if kind == "remote":
        return _ask_owner(thing, _check_owned, path)
    if kind == "record":
        return _check(vars(thing), path, None, has_place=True)
    is_held = plain.can_refill(thing) and (locator is None or locator.is_held(thing))
    parts = plain.parts_of(thing) if kind not in ("object", "loader") else None
    if kind == "plain" and not (has_place or is_held):
        has_place = bool(locator and locator.attribute_at(path, thing))
        if not has_place and parts is None:
            raise _no_place(thing, path)
    if parts is None or (kind == "plain" and (has_place or is_held)):
        encoding.encode_checked(_capture(thing, path, {}), _name(path))
        return
    encoding.encode_checked([*parts], _name(path))
    for key, part in parts.items():
        _check(part, (*path, key), locator, has_place=is_held)


def _no_place(thing: Any, path: Path) -> CheckpointError:
    return CheckpointError(
        f"Cannot restore {_name(path)!r} in place: this {type(thing).__name__} is not "
        "an attribute of the trial, nor in a dict or list that the trial keeps"
    )


class _Restorer:
    def __init__(self, kinds: Kinds, locator: AttributeLocator | None) -> None:
        self._kinds = kinds
        self._locator = locator

    def restore(self, thing: Any, saved: Any, path: Path, put: Setter | None) -> None:
        kind = _kind_of(thing, path)
        if kind == "remote":
            inner = {p: k for p, k in self._kinds.items() if p[: len(path)] == path}
            _ask_owner(thing, _restore_owned, path, saved, inner)
        elif kind in ("tensor", "array"):
            _copy_into(thing, saved, path)
        elif kind == "loader":
            is_ours = self._kinds.get(path) == "loader"
            loaders.restore(thing, saved if is_ours else {"own": saved})
        elif kind == "object":
            thing.load_state_dict(saved)
        elif kind == "generator":
            randomness.set_state(thing, saved)
        elif kind == "record":
            _Restorer(self._kinds, None)._restore_all(vars(thing), saved, path)
        elif kind == "plain" and self._kinds:
            self._replace(thing, saved, path, put)
        else:
            self._restore_all(thing, saved, path)

    def restore_parts(self, container: Any, saved: dict[Any, Any], path: Path) -> None:
        can_put = self._is_held(container)
        for key, state in saved.items():
            put = functools.partial(operator.setitem, container, key)
            self.restore(container[key], state, (*path, key), put if can_put else None)

    def _is_held(self, thing: Any) -> bool:
        is_own = self._locator is None or self._locator.is_held(thing)
        return is_own and plain.can_refill(thing)

    def _restore_all(self, container: Any, saved: Any, path: Path) -> None:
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
        self.restore_parts(container, {key: found[key] for key in parts}, path)

    def _replace(self, thing: Any, saved: Any, path: Path, put: Setter | None) -> None:
        is_held = self._is_held(thing)
        if put is None and self._locator is not None:
            put = self._locator.attribute_at(path, thing)
        if put is None and not is_held:
            if plain.parts_of(thing) is None:
                raise _no_place(thing, path)
            return self._restore_all(thing, saved, path)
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


def _copy_into(thing: Any, saved: Any, path: Path) -> None:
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
        saved.dtype == thing.dtype and thing.element_size() == 1 and not thing.is_sparse
    ):
        # torch has no copy for some of the narrow dtypes.
        tensor_file.as_integers(thing.detach()).copy_(tensor_file.as_integers(saved))
    else:
        with torch.no_grad():
            thing.copy_(saved)


def _ask_owner(rref: rpc.RRef[Any], function: Any, *arguments: Any) -> Any:
    return rpc.rpc_sync(rref.owner(), function, (rref, *arguments), timeout=0)


def _capture_owned(rref: rpc.RRef[Any], path: Path) -> tuple[Any, Kinds]:
    kinds: Kinds = {}
    state = _capture(rref.local_value(), path, kinds)
    on_host = _torch.map_only(torch.Tensor, lambda t: t.detach().cpu(), state)
    if hasattr(state, "_metadata"):
        on_host._metadata = state._metadata
    return on_host, kinds


def _check_owned(rref: rpc.RRef[Any], path: Path) -> None:
    _check(rref.local_value(), path, None, has_place=False)


def _restore_owned(rref: rpc.RRef[Any], path: Path, saved: Any, kinds: Kinds) -> None:
    _Restorer(kinds, None).restore(rref.local_value(), saved, path, None)
