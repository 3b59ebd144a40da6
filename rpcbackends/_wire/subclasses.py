"""How subclasses of Tensor travel, and the device mesh that a DTensor carries."""

import copyreg
import functools
from typing import Any

import torch

from rpcbackends import _torch
from rpcbackends._wire import names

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


_FOREIGN_GROUP = (
    ": this DTensor came in a call and is one worker's shard, so it cannot "
    "communicate here. Send its full_tensor() or to_local(). Its process is "
)


def reduce_mesh(mesh: Any) -> tuple[Any, ...]:
    """Pickle a device mesh so that it works only in the process that made it.

    A mesh holds its process's coordinates and the names of its process groups.
    Elsewhere those names mean other groups, or another member's place in them. So in
    another process the mesh equals no local mesh, and its collectives fail with the
    reason.
    """
    state = dict(mesh.__getstate__())
    if not isinstance(_torch.mesh_owner(state), str):
        _torch.relabel_mesh(
            state,
            names.process_token,
            lambda name: name + _FOREIGN_GROUP + names.process_token,
        )
    return copyreg.__newobj__, (type(mesh),), state, None, None, _restore_mesh  # type: ignore[attr-defined]


def _restore_mesh(mesh: Any, state: dict[str, Any]) -> None:
    at_home = _torch.mesh_owner(state) == names.process_token
    if at_home:
        _torch.relabel_mesh(state, None, lambda name: name.partition(_FOREIGN_GROUP)[0])
    _torch.restore_mesh(mesh, state, find_groups=at_home)
