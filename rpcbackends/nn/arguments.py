"""Brings back what a remote module changed in its arguments, such as a KV cache.

The caller lists the changeable parts of its arguments, and the list travels with them,
so both sides know each part by its index. The callee returns the new contents of those
that changed, and says which objects in its reply stand for the caller's own.
"""

import random
from typing import Any

import numpy
import torch

from rpcbackends._torch import version_of
from rpcbackends._wire.fingerprints import digest
from rpcbackends._wire.pickling import reducers
from rpcbackends.nn.parts import (
    Contents,
    Mutability,
    contents_of,
    fill,
    find_parts,
    mutability_of,
    substitute,
)

# The result; by index, the new state of each changed part; and the parts in those two.
Reply = tuple[Any, dict[int, Any], dict[int, Any]]


def _snapshot(part: Any, mutability: Mutability) -> Any:
    if mutability is Mutability.TENSOR:
        return None if part.is_inference() else version_of(part)
    return contents_of(part) if mutability is Mutability.BY_FIELDS else None


def _has_changed(part: Any, mutability: Mutability, snapshot: Any) -> bool:
    now = _snapshot(part, mutability)
    return (
        not now.is_same(snapshot)
        if mutability is Mutability.BY_FIELDS
        else now != snapshot
    )


def _is_plain_tensor(part: Any) -> bool:
    return (
        type(part) in (torch.Tensor, torch.nn.Parameter)
        and part.layout is torch.strided
        and not (part.is_nested or part.is_quantized or part.is_meta)
    )


def _bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike values, bits are equal to themselves even if they are NaN."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


class ChangeDetector:
    """On the callee, finds what the module changed. Make it before that runs."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts
        self._before = [(mutability_of(part), self._observe(part)) for part in parts]
        # A write through `.data` or NumPy leaves a tensor's version as it was.
        self._bits = {
            index: _bits_of(part).clone()
            for index, part in enumerate(parts)
            if _is_plain_tensor(part)
        }

    @staticmethod
    def _observe(part: Any) -> Any:
        mutability = mutability_of(part)
        if mutability is Mutability.OPAQUE:
            return digest(part, reducers).value
        snapshot = _snapshot(part, mutability)
        return (snapshot, part.grad_fn) if mutability is Mutability.TENSOR else snapshot

    def reply(self, result: Any) -> Reply:
        changes: dict[int, Any] = {}
        for index, (mutability, before) in enumerate(self._before):
            part = self._parts[index]
            now = self._observe(part)
            if mutability is Mutability.BY_FIELDS:
                if not now.is_same(before):
                    changes[index] = tuple(now)
            elif mutability is Mutability.OPAQUE:
                if now != before:
                    changes[index] = part
            elif now[0] != before[0]:
                changes[index] = part, now[1] is not before[1], False
            elif index in self._bits and not self._bits[index].equal(_bits_of(part)):
                changes[index] = part, False, True
        indices = {id(part): index for index, part in enumerate(self._parts)}
        reached = find_parts([result, *changes.values()], indices)
        return result, changes, {indices[id(p)]: p for p in reached if id(p) in indices}


class Arguments:
    """On the caller, a call's arguments as they were when it was made."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.parts = find_parts([*args, *kwargs.values()])
        self._before = [_snapshot(part, mutability_of(part)) for part in self.parts]

    def check_unchanged(self, indices: Any = None) -> None:
        for index in range(len(self.parts)) if indices is None else indices:
            part = self.parts[index]
            if _has_changed(part, mutability_of(part), self._before[index]):
                raise RuntimeError(
                    f"A {type(part).__name__} among the arguments of a remote module "
                    "was changed here while the call still needed it. Wait for that "
                    "call first, or give it a copy"
                )

    def describe(self, changes: dict[int, Any]) -> str:
        return ", ".join(
            sorted({type(self.parts[index]).__name__ for index in changes})
        )

    def write_back(self, reply: Reply) -> Any:
        """Apply the callee's changes to the arguments, and return its result."""
        result, changes, known = reply
        if not (changes or known):
            return result
        self.check_unchanged(changes)
        by_fields = {
            index: change
            for index, change in changes.items()
            if mutability_of(self.parts[index]) is Mutability.BY_FIELDS
        }
        for index in changes.keys() - by_fields.keys():
            _overwrite(self.parts[index], changes[index])
        originals = {
            id(copy): self.parts[index]
            for index, copy in known.items()
            # An unchanged copy with a graph stays, as the callee may have hooked it.
            if index in changes or getattr(copy, "grad_fn", None) is None
        }
        result, by_fields = substitute((result, by_fields), originals)
        for index, contents in by_fields.items():
            fill(self.parts[index], Contents(*contents))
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
        "index, in a way that cannot be repeated on the caller's own. Have the module "
        "return the new value"
    )


def _overwrite_tensor(
    original: torch.Tensor,
    changed: torch.Tensor,
    is_recorded: bool,
    is_unversioned: bool,
) -> bool:
    if is_unversioned:  # A graph that saved the tensor must stay valid here too.
        if changed.shape != original.shape or changed.dtype != original.dtype:
            return False
        original = original.data
    is_dense = original.layout is torch.strided and not original.is_nested
    is_reshaped = changed.shape != original.shape
    if is_reshaped and not (
        is_dense and _sizes_other_than_one(changed) == _sizes_other_than_one(original)
    ):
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


def _sizes_other_than_one(tensor: torch.Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]
