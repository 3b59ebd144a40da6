"""The one module through which the private parts of torch are reached.

Each name is looked up once, at import. One that this torch lacks becomes a function
that raises `UnsupportedTorchError`, so only the feature that needs it fails.
"""

import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

OLDEST_TORCH = "2.7"

Node = Any  # of an autograd graph; torch has no common base class for them


class UnsupportedTorchError(RuntimeError):
    """The installed torch lacks a private part that a feature is built on."""


def lookup(name: str) -> Any:
    """Return torch's "module:dotted.path", or None if this version has none."""
    module, _, path = name.partition(":")
    try:
        return operator.attrgetter(path)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def require(name: str, feature: str) -> Any:
    """Return what `lookup` finds, or raise an error that says what is missing."""
    found = lookup(name)
    return _refuse(name, feature) if found is None else found


def function(name: str, feature: str) -> Callable[..., Any]:
    """Like `require`, but the error waits until the function is called."""
    return lookup(name) or functools.partial(_refuse, name, feature)


def _refuse(name: str, feature: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedTorchError(
        f"{feature} needs {name.replace(':', '.')}, which torch {torch.__version__} "
        f"does not have. rpcbackends works with torch from {OLDEST_TORCH}: if yours "
        "is newer than rpcbackends, upgrade rpcbackends"
    )


# Tensors

_VALUES = "Sending this tensor"

is_zero_tensor = function("torch:Tensor._is_zerotensor", "Sending a tensor")
sparse_indices = function("torch:Tensor._indices", _VALUES)  # coalesced or not
sparse_values = function("torch:Tensor._values", _VALUES)
per_tensor_quantized = function("torch:_make_per_tensor_quantized_tensor", _VALUES)
per_channel_quantized = function("torch:_make_per_channel_quantized_tensor", _VALUES)
map_only = function("torch.utils._pytree:tree_map_only", "Moving nested tensors")

OPERATOR_TYPES = tuple(
    filter(None, map(lookup, ["torch._ops:OpOverloadPacket", "torch._ops:OpOverload"]))
)


def _attribute(name: str, feature: str) -> Callable[[Any], Any]:
    if lookup(name) is None:
        return functools.partial(_refuse, name, feature)
    return operator.attrgetter(name.rpartition(".")[2])


def ragged_dimension(jagged: Any) -> int:
    return jagged._ragged_idx


# Autograd

_AUTOGRAD = "Distributed autograd"

LEAF_NODE = lookup("torch:_C._functions.AccumulateGrad")
view_base = _attribute("torch:Tensor._base", _AUTOGRAD)
tensor_hooks = _attribute("torch:Tensor._backward_hooks", _AUTOGRAD)
post_accumulate_hooks = _attribute(
    "torch:Tensor._post_accumulate_grad_hooks", _AUTOGRAD
)
in_function_transform = function("torch:_C._are_functorch_transforms_active", _AUTOGRAD)
_run_backward = function(
    "torch.autograd:Variable._execution_engine.run_backward", _AUTOGRAD
)

# Both only save a copy. Builds of torch 2.7 without CUDA lack the second.
tensor_use_count = lookup("torch:Tensor._use_count")
_storage_use_count = lookup("torch:_C._storage_Use_Count")
COUNTS_USES = tensor_use_count is not None and _storage_use_count is not None


@functools.cache
def check_autograd() -> None:
    """Raise unless this torch has what a context needs before its first call."""
    require("torch:_C._functions.AccumulateGrad", _AUTOGRAD)
    require("torch:_C._FunctionBase._sequence_nr", _AUTOGRAD)
    require("torch:_C._FunctionBase._set_sequence_nr", _AUTOGRAD)


def storage_use_count(tensor: torch.Tensor) -> int:
    return _storage_use_count(tensor.untyped_storage()._cdata)


def node_class(function: type[torch.autograd.Function]) -> type:
    """Return the class of the nodes that a custom function makes."""
    return function._backward_cls


# Of the nodes that are ready, the engine runs the one with the highest number.
sequence_number = operator.methodcaller("_sequence_nr")


def set_sequence_number(node: Node, number: int) -> None:
    node._set_sequence_nr(number)


def run_backward(
    roots: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor], retain_graph: bool
) -> None:
    """Like `torch.autograd.backward`, whose checks cost as much as a small run."""
    _run_backward(
        roots,
        seeds,
        keep_graph=retain_graph,
        create_graph=False,
        allow_unreachable=True,
        accumulate_grad=True,
    )
