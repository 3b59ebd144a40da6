"""Device meshes, which DTensors carry.

A mesh holds its process's coordinates and the names of its groups. Elsewhere those
names mean other groups, or another member's place in them. So a mesh that is away from
home equals none that lives there, and its collectives fail with the reason.
"""

import copyreg
from typing import Any

from rpcbackends import _torch
from rpcbackends._wire import process

_AWAY = (
    ": this DTensor came in a call and is one worker's shard, so it cannot "
    "communicate here. Send its full_tensor() or to_local(). Its process is "
)


def reduce_mesh(mesh: Any) -> tuple[Any, ...]:
    state = dict(mesh.__getstate__())
    if not isinstance(_torch.mesh_owner(state), str):
        _torch.relabel_mesh(
            state, process.token, lambda name: name + _AWAY + process.token
        )
    return copyreg.__newobj__, (type(mesh),), state, None, None, _arrive  # type: ignore[attr-defined]


def _arrive(mesh: Any, state: dict[str, Any]) -> None:
    at_home = _torch.mesh_owner(state) == process.token
    if at_home:
        _torch.relabel_mesh(state, None, lambda name: name.partition(_AWAY)[0])
    _torch.restore_mesh(mesh, state, find_groups=at_home)
