"""Keeps each tensor where it is used: at a module's edge, and in an optimizer's step.

Operators are right wherever their operands are. These hooks only save traffic, and
make errors arrive before a step instead of after it.
"""

from collections.abc import Iterator
from typing import Any

import torch

from rpcbackends import _torch
from rpcbackends.nn.placing.channel import wait_for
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
        if _torch.in_transform():
            return None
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
            copy = move(value, self.home)
            if self.home is None and copy.is_inference():  # which counts no writes
                with torch.inference_mode(False):
                    copy = copy.clone()
            vars(copy)[_ORIGIN] = value, _count_writes(copy)
            moved[id(value)] = copy
        return moved[id(value)]


def _count_writes(tensor: Any) -> int:
    if type(tensor) is PlacedTensor:
        return tensor._placed.memory.writes
    return _torch.version_of(tensor)


@_torch.never_compiled
def write_back(module: torch.nn.Module, args: Any, kwargs: Any, result: Any) -> None:
    """Repeat on the caller's tensors what the module did in place to their copies."""
    for copy in _tensors_in((*args, *kwargs.values())):
        original, writes = vars(copy).pop(_ORIGIN, (None, 0))
        if original is not None and writes != _count_writes(copy):
            original.copy_(move(copy, home_of(original)))


def _tensors_in(values: tuple[Any, ...]) -> Iterator[torch.Tensor]:
    for value in values:
        if type(value) is tuple:
            yield from _tensors_in(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _placed_parameters(optimizer: torch.optim.Optimizer) -> list[PlacedTensor]:
    groups = optimizer.param_groups
    return [p for group in groups for p in group["params"] if type(p) is PlacedTensor]


def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Raise what went wrong before any weight changes, and place loaded state."""
    parameters = _placed_parameters(optimizer)
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            is_like = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if is_like and name != "step":
                state[name] = _beside(value, parameter)
    after_step(optimizer, args, kwargs)


def after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if parameters := _placed_parameters(optimizer):
        wait_for({parameter._placed.channel for parameter in parameters})
