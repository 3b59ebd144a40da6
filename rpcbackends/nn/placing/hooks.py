"""Keeps each tensor where it is used: at a module's edge, and in an optimizer's step.

Operators are right wherever their operands are. These hooks only save traffic, and
make errors arrive before a step instead of after it.
"""

import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from rpcbackends import _torch
from rpcbackends._wire.dense import dense_bytes
from rpcbackends.nn.placing.channel import anchor_at, wait_for
from rpcbackends.nn.placing.instructions import PUT, is_dense
from rpcbackends.nn.placing.tensor import (
    Home,
    PlacedTensor,
    attributes_of,
    home_of,
    move,
    wrap,
)

_ORIGIN = "_placed_origin"

# Those that have stepped a placed parameter.
optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def become(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Give a tensor another's data and home, so that ties and optimizers see it."""
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    gradient = None if tensor.grad is None else _beside(tensor.grad, new)
    attributes = {**attributes_of(tensor), **vars(new)}
    attributes.pop(_torch.PARAMETER_FLAG, None)
    kind = type(new)
    if is_parameter and kind is PlacedTensor:
        attributes[_torch.PARAMETER_FLAG] = True
    elif is_parameter:
        kind = torch.nn.Parameter
    _torch.swap_contents(tensor, new.requires_grad_(tensor.requires_grad))
    tensor.__class__, tensor.__dict__, tensor.grad = kind, attributes, gradient


def _beside(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return move(tensor, home_of(other)) if is_dense(tensor) else tensor


class Edge:
    """The hook before a module that is all in one place. It brings the inputs there."""

    def __init__(self, home: Home = None) -> None:
        self.home = home

    def __deepcopy__(self, memo: Any) -> "Edge":
        return self

    def __reduce__(self) -> Any:
        return Edge, ()  # its module's tensors are pickled as local ones

    @_torch.never_compiled
    def __call__(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            if self.home is None:
                return None
            raise RuntimeError(
                "A placed model cannot be traced or exported. Bring it back first, "
                "with place(model, {'': None})"
            )
        if _torch.in_transform():
            return None
        anchor_at(sys._getframe(1))
        if self.home is not None:
            self._adopt(module)
        moved: dict[int, torch.Tensor] = {}
        args = self._bring(args, moved)
        return args, {name: self._bring(v, moved) for name, v in kwargs.items()}

    def _adopt(self, module: torch.nn.Module) -> None:
        """Place the parameters that are new, such as adapters or assigned weights."""
        assert self.home is not None
        for parameter in _torch.parameters_within(module):
            if type(parameter) is not torch.nn.Parameter or not is_dense(parameter):
                continue
            if parameter.is_meta:
                name = next(n for n, p in module.named_parameters() if p is parameter)
                raise RuntimeError(
                    f"{name} of a {type(module).__name__} placed on {self.home} is on "
                    "the meta device. Give place the weights, or load them with "
                    "assign=True"
                )
            with torch.inference_mode(False):
                (value,) = self.home.keep(PUT, 1, [parameter.detach().cpu()])
                become(parameter, wrap(value))

    def _bring(self, value: Any, moved: dict[int, torch.Tensor]) -> Any:
        # Other containers stay the caller's own objects, since the module may add to
        # them. A local tensor with no gradient is sent only by operators that need it.
        if type(value) is tuple:
            return tuple([self._bring(item, moved) for item in value])
        if type(value) is not PlacedTensor and not (
            type(value) is torch.Tensor and value.requires_grad and is_dense(value)
        ):
            return value
        if home_of(value) is self.home:
            return value
        if id(value) not in moved:
            copy = moved[id(value)] = move(value, self.home)
            vars(copy)[_ORIGIN] = value, _State.of(copy)
        return moved[id(value)]


class _State(NamedTuple):
    node: Any
    version: int | None
    contents: int | bytes  # which also shows writes through `.data` or NumPy

    @classmethod
    def of(cls, tensor: Any) -> "_State":
        version = None if tensor.is_inference() else _torch.version_of(tensor)
        if type(tensor) is PlacedTensor:
            return cls(tensor.grad_fn, version, tensor._placed.memory.writes)
        with _torch.without_dispatch():
            return cls(tensor.grad_fn, version, bytes(dense_bytes(tensor)))


@_torch.never_compiled
def write_back(module: torch.nn.Module, args: Any, kwargs: Any, result: Any) -> None:
    """Repeat on the caller's tensors what the module did in place to their copies."""
    anchor_at(None)
    for copy in _tensors_in((*args, *kwargs.values())):
        original, before = vars(copy).pop(_ORIGIN, (None, None))
        if original is None or (now := _State.of(copy)) == before:
            continue
        if now.node is not before.node:
            original.copy_(move(copy, home_of(original)))
        else:  # autograd did not record it
            target = (
                original.data if now.version == before.version else original.detach()
            )
            target.copy_(copy.detach())


def _tensors_in(values: tuple[Any, ...]) -> Iterator[torch.Tensor]:
    for value in values:
        if type(value) is tuple:
            yield from _tensors_in(value)
        elif isinstance(value, torch.Tensor):
            yield value


def move_state(optimizer: torch.optim.Optimizer) -> None:
    """Bring each parameter's state to where the parameter now is."""
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and name != "step":
                is_like = value.shape == parameter.shape
                if is_like or type(value) is PlacedTensor:
                    state[name] = _beside(value, parameter)


def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Raise what went wrong before any weight changes, and place loaded state."""
    if channels := _channels_of(optimizer):
        optimizers.add(optimizer)
        move_state(optimizer)
        wait_for(channels)


def after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if channels := _channels_of(optimizer):
        wait_for(channels)


def _channels_of(optimizer: torch.optim.Optimizer) -> set[Any]:
    groups = optimizer.param_groups
    return {home_of(p) for group in groups for p in group["params"]} - {None}
