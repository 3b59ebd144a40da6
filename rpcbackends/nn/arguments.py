"""Brings back what a remote module changed in its arguments, such as a KV cache.

The caller lists the parts of its arguments, and the list travels with them, so both
sides know each part by its place. The callee returns the new contents of those that
changed, and says which of the objects in its reply stand for the caller's own.
"""

import random
from typing import Any

import numpy
import torch

from rpcbackends._torch import version_of
from rpcbackends._wire.fingerprints import digest
from rpcbackends._wire.pickling import MessagePickler
from rpcbackends.nn.parts import (
    Contents,
    Sort,
    contents_of,
    fill,
    find_parts,
    sort_of,
    substitute,
)

# The result; by place, the new state of each changed part; and the parts in those two.
Reply = tuple[Any, dict[int, Any], dict[int, Any]]


def _snapshot(part: Any, sort: Sort) -> Any:
    if sort is Sort.TENSOR:
        return None if part.is_inference() else version_of(part)
    return contents_of(part) if sort is Sort.OPEN else None


def _has_changed(part: Any, sort: Sort, snapshot: Any) -> bool:
    now = _snapshot(part, sort)
    return not now.is_same(snapshot) if sort is Sort.OPEN else now != snapshot


class Watch:
    """The callee's side. Make it before the module runs."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts
        self._before = [(sort_of(part), self._look(part)) for part in parts]

    @staticmethod
    def _look(part: Any) -> Any:
        sort = sort_of(part)
        if sort is Sort.SEALED:
            return digest(part, MessagePickler.dispatch_table).value
        snapshot = _snapshot(part, sort)
        return (snapshot, part.grad_fn) if sort is Sort.TENSOR else snapshot

    def reply(self, result: Any) -> Reply:
        changes: dict[int, Any] = {}
        for place, (sort, before) in enumerate(self._before):
            part = self._parts[place]
            now = self._look(part)
            if sort is Sort.OPEN:
                if not now.is_same(before):
                    changes[place] = tuple(now)
            elif sort is Sort.SEALED:
                if now != before:
                    changes[place] = part
            elif now[0] != before[0]:
                changes[place] = part, now[1] is not before[1]
        places = {id(part): place for place, part in enumerate(self._parts)}
        reached = find_parts([result, *changes.values()], places)
        return result, changes, {places[id(p)]: p for p in reached if id(p) in places}


class Arguments:
    """The caller's side. Make it at the call."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.parts = find_parts([*args, *kwargs.values()])
        self._before = [_snapshot(part, sort_of(part)) for part in self.parts]

    def check_unchanged(self, places: Any = None) -> None:
        for place in range(len(self.parts)) if places is None else places:
            part = self.parts[place]
            if _has_changed(part, sort_of(part), self._before[place]):
                raise RuntimeError(
                    f"A {type(part).__name__} among the arguments of a remote module "
                    "was changed here while the call still needed it. Wait for that "
                    "call first, or give it a copy"
                )

    def describe(self, changes: dict[int, Any]) -> str:
        return ", ".join(
            sorted({type(self.parts[place]).__name__ for place in changes})
        )

    def write_back(self, reply: Reply) -> Any:
        """Apply the callee's changes to the arguments, and return its result."""
        result, changes, known = reply
        if not (changes or known):
            return result
        self.check_unchanged(changes)
        opened = {
            place: change
            for place, change in changes.items()
            if sort_of(self.parts[place]) is Sort.OPEN
        }
        for place in changes.keys() - opened.keys():
            _overwrite(self.parts[place], changes[place])
        originals = {
            id(copy): self.parts[place]
            for place, copy in known.items()
            # The callee may have hooks on the way of this one's gradient.
            if place in changes or getattr(copy, "grad_fn", None) is None
        }
        result, opened = substitute((result, opened), originals)
        for place, contents in opened.items():
            fill(self.parts[place], Contents(*contents))
        return result


def _overwrite(original: Any, changed: Any) -> None:
    if isinstance(original, torch.Tensor):
        if _overwrite_tensor(original, *changed):
            return
    elif isinstance(original, numpy.ndarray):
        if changed.shape == original.shape:
            original[...] = changed
            return
    elif isinstance(original, bytearray):
        original[:] = changed
        return
    elif isinstance(original, torch.Generator | numpy.random.RandomState):
        original.set_state(changed.get_state())
        return
    elif isinstance(original, numpy.random.Generator):
        original.bit_generator.state = changed.bit_generator.state
        return
    elif isinstance(original, random.Random):
        original.setstate(changed.getstate())
        return
    raise RuntimeError(
        f"A remote module changed a {type(original).__name__} among its arguments in "
        "place, in a way that cannot be repeated on the caller's own. Have the module "
        "return the new value"
    )


def _overwrite_tensor(
    original: torch.Tensor, changed: torch.Tensor, is_recorded: bool
) -> bool:
    is_dense = original.layout is torch.strided and not original.is_nested
    is_reshaped = changed.shape != original.shape
    if is_reshaped and not (is_dense and _long_sizes(changed) == _long_sizes(original)):
        return False
    with torch.set_grad_enabled(is_recorded):
        if is_reshaped:
            original.squeeze_()
            for dim, size in enumerate(changed.shape):
                if size == 1:
                    original.unsqueeze_(dim)
        # A tensor also counts as changed if it shares memory with one that changed.
        if is_recorded or not (is_dense and original.equal(changed.to(original))):
            original.copy_(changed)
    return True


def _long_sizes(tensor: torch.Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]
