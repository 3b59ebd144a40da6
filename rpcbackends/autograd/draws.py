"""Random operations, run so that they can be repeated whatever other threads draw.

All threads share one default generator for each device. An operation therefore runs
on a private copy, whose state is kept, and the shared one is moved on afterwards. If
no other thread draws meanwhile, the numbers are exactly those of a plain run.
"""

import contextlib
import functools
import secrets
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rpcbackends import _torch
from rpcbackends._scheduling.signals import shielded
from rpcbackends._torch import generator_state
from rpcbackends._wire.dense import dense_bytes

Operator = Any
Kwargs = dict[str, Any]

_SAMPLE_SIZE = 1024
_CPU = torch.device("cpu")
# Operators of these libraries draw only if tagged as random. Any other might draw.
_TAGGED_LIBRARIES = ("aten", "prim", "c10d", "_c10d", "_dtensor", "fsdp", "profiler")

# In older versions of torch, these have no overload with a generator.
_FILLS = {"aten::rand_like": "uniform_", "aten::randn_like": "normal_"}

_lock = threading.RLock()  # makes our own changes to a shared generator single steps
_unlikely_to_draw: set[tuple[Operator, str]] = set()


class Draw(NamedTuple):
    """The states of a generator around one operation."""

    before: torch.Tensor
    after: torch.Tensor
    sample: torch.Tensor | None = None  # of the result, if it used the shared generator

    @property
    def is_empty(self) -> bool:
        return same_state(self.before, self.after)


class Operation:
    """One call of an operator that may use its device's default generator."""

    def __init__(self, operator: Operator, args: Any, kwargs: Kwargs) -> None:
        self._operator, self._args, self._kwargs = operator, args, kwargs
        self._seedable = with_generator(operator)
        self.is_tagged = is_tagged(operator)
        tensors = (arg for arg in args if isinstance(arg, torch.Tensor))
        device = kwargs.get("device") or next((t.device for t in tensors), _CPU)
        self.shared = default_generator(torch.device(device))

    def __str__(self) -> str:
        return str(self._operator)

    def is_random(self) -> bool:
        """Whether this call may draw. Only a tagged operator's arguments can tell."""
        if self.shared is None or not self.may_use_a_generator():
            return False
        # Not from the user's own generator, which a local checkpoint leaves alone too.
        given = self._arguments() if self.is_tagged else {}
        return given.get("generator") in (None, self.shared)

    def may_use_a_generator(self) -> bool:
        if not self.is_tagged:
            return True
        given = self._arguments()
        drops = given.get("dropout_p", given.get("dropout", 1))
        return bool(drops) and given.get("train", given.get("training")) is not False

    @property
    def takes_generator(self) -> bool:
        return self._seedable is not None

    def run(self) -> Any:
        return self._operator(*self._args, **self._kwargs)

    @shielded
    def record(self) -> tuple[Draw, Any, bool]:
        """Run it. Return its draw and result, and whether another thread drew too."""
        if not self.takes_generator:
            return *self._record_opaque(), False
        draw, result = self._run_from(generator_state(self.shared))
        with _lock:
            if same_state(generator_state(self.shared), draw.before):
                self.shared.set_state(draw.after)
                return draw, result, False
        # The other thread has used these very numbers. But a mode below ours may
        # count operations, and rrelu_ has already changed its input.
        if _torch.count_dispatch_modes() or "rrelu" in str(self._operator):
            return draw, result, True
        return *self.record_independent(), True

    def record_independent(self) -> tuple[Draw, Any]:
        """Run it on numbers that have nothing to do with the shared generator's."""
        fresh = torch.Generator(self.shared.device).manual_seed(secrets.randbits(63))
        return self._run_from(fresh.get_state())

    @shielded
    def repeat(self, draw: Draw) -> Any:
        if self.takes_generator:
            return self._run_from(draw.before)[1]
        if draw.is_empty:
            return self.run()
        with _lock:
            current = generator_state(self.shared)
            self.shared.set_state(draw.before)
            try:
                result = self.run()
                reached = generator_state(self.shared)
            finally:
                self.shared.set_state(current)
        # Equal states prove nothing, as another thread may have drawn both times.
        sample = _sample(result)
        if sample is None or draw.sample is None:  # the operator works in place
            is_repeated = same_state(reached, draw.after)
        else:
            is_repeated = same_state(sample.cpu(), draw.sample.cpu())
        if not (is_repeated or same_state(reached, draw.before)):
            raise RuntimeError(
                f"A checkpoint cannot repeat the random numbers of {self._operator}: "
                "it takes no generator, and another thread of this worker drew from "
                "the default one while it ran. Make such calls one at a time"
            )
        return result

    def _run_from(self, state: torch.Tensor) -> tuple[Draw, Any]:
        assert self._seedable is not None
        generator = torch.Generator(self.shared.device)
        generator.set_state(state)
        result = self._seedable(generator, self._args, self._kwargs)
        return Draw(state, generator.get_state()), result

    def _record_opaque(self) -> tuple[Draw, Any]:
        """Run an operator that takes no generator, and see whether it draws.

        Any argument may decide that, so every call is watched. What earlier calls did
        decides only whether other threads' checkpoints must wait for this one.
        """
        signature = self._signature()
        with contextlib.nullcontext() if signature in _unlikely_to_draw else _lock:
            before = generator_state(self.shared)
            result = self.run()
            after = generator_state(self.shared)
        if not same_state(before, after):
            _unlikely_to_draw.discard(signature)
            return Draw(before, after, _sample(result)), result
        if not self.is_tagged:
            _unlikely_to_draw.add(signature)
        return Draw(before, before), result

    def _signature(self) -> tuple[Operator, str]:
        """Return the operator with the arguments that most often turn draws on."""
        values = *self._args, *self._kwargs.values()
        deciding = [
            id(value) if callable(value) else value
            for value in values
            if callable(value) or isinstance(value, bool | float | str)
        ]
        return self._operator, repr(deciding)

    def _arguments(self) -> Kwargs:
        defaults = _defaults(self._operator)
        return defaults | dict(zip(defaults, self._args, strict=False)) | self._kwargs


@functools.cache
def _defaults(operator: Operator) -> Kwargs:
    return {a.name: a.default_value for a in _torch.schema_of(operator).arguments}


def default_generator(device: torch.device) -> Any:
    """Return None for a device whose generator torch does not expose."""
    if device.type == "cpu":
        return torch.default_generator
    module = getattr(torch, device.type, None)
    if not (generators := getattr(module, "default_generators", None)):
        return None
    assert module is not None
    return generators[module.current_device() if device.index is None else device.index]


def same_state(first: torch.Tensor, second: torch.Tensor) -> bool:
    # Not torch.equal, which other modes would take for an operation of the model.
    return first is second or bytes(dense_bytes(first)) == bytes(dense_bytes(second))


def _sample(result: Any) -> torch.Tensor | None:
    first = next(filter(torch.is_tensor, _torch.flatten(result)[0]), None)
    return None if first is None else first.detach().flatten()[:_SAMPLE_SIZE].clone()


@shielded
def restore(generator: torch.Generator, state: torch.Tensor) -> None:
    with _lock:
        generator.set_state(state)


@functools.cache
def is_tagged(operator: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


@functools.cache
def may_draw(operator: Operator) -> bool:
    if is_tagged(operator):
        return operator.name() != "aten::_fused_sdp_choice"
    if operator.name().startswith("flex_attention"):
        return False
    return not operator.namespace.startswith(_TAGGED_LIBRARIES)


_Seedable = Callable[[torch.Generator, Any, Kwargs], Any]


@functools.cache
def with_generator(operator: Operator) -> _Seedable | None:
    """Return a way to run the operator on a given generator, if there is one."""
    if not is_tagged(operator):
        return None
    if operator is torch.ops.aten.native_dropout.default:
        return _dropout
    wanted = _parameters(operator)
    family = operator.overloadpacket
    for overload in operator, *(getattr(family, name) for name in family.overloads()):
        declared = _torch.schema_of(overload).arguments
        names = [argument.name for argument in declared]
        if "generator" in names and _parameters(overload) == wanted:
            return functools.partial(_call, overload, names.index("generator"))
    if fill := _FILLS.get(operator.name()):
        return functools.partial(_filled, fill)
    return None


def _parameters(operator: Operator) -> list[tuple[str, str]]:
    declared = _torch.schema_of(operator).arguments
    return [(a.name, str(a.type)) for a in declared if a.name != "generator"]


def _call(
    operator: Operator, place: int, generator: Any, args: Any, kwargs: Kwargs
) -> Any:
    if place < len(args):
        return operator(*args[:place], generator, *args[place + 1 :], **kwargs)
    return operator(*args, **{**kwargs, "generator": generator})


def _filled(fill: str, generator: Any, args: Any, kwargs: Kwargs) -> Any:
    return getattr(torch.empty_like(*args, **kwargs), fill)(generator=generator)


def _dropout(generator: Any, args: Any, kwargs: Kwargs) -> Any:
    """The fused dropout takes no generator, so here it is in steps that do."""
    tensor, rate = args[:2]
    kept = torch.empty_like(tensor, dtype=torch.bool)
    kept.bernoulli_(1 - rate, generator=generator)
    return (tensor * kept).mul_(1 / (1 - rate) if rate < 1 else 0), kept
