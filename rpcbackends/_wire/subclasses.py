"""Sorts subclasses of Tensor by how they travel."""

import copyreg
import functools

import torch

from rpcbackends import _torch

_HOOKS = (
    "__reduce_ex__",
    "__reduce__",
    "__getstate__",
    "__setstate__",
    "__torch_dispatch__",
)


def holds_plain_data(kind: type) -> bool:
    """Whether an instance is no more than an ordinary tensor and a `__dict__`."""
    return kind not in copyreg.dispatch_table and _inherits_pickling(kind)


@functools.lru_cache(maxsize=256)
def _inherits_pickling(kind: type) -> bool:
    base = torch.nn.Parameter if issubclass(kind, torch.nn.Parameter) else torch.Tensor
    return not any(vars(c).get("__slots__") for c in kind.__mro__) and all(
        getattr(kind, hook) is getattr(base, hook) for hook in _HOOKS
    )


def pickles_itself(tensor: torch.Tensor) -> bool:
    """Whether the codec must leave it to its class, as for DTensor."""
    kind = type(tensor)
    return not (
        kind is torch.Tensor
        or holds_plain_data(kind)
        or _torch.is_pending(tensor)
        or tensor.is_nested
    )


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return an ordinary tensor with the same data, if there is one."""
    if holds_plain_data(type(tensor)):
        return _torch.without_subclass(tensor)
    if _torch.is_pending(tensor):
        return as_plain(_torch.wait_for(tensor))
    return tensor
