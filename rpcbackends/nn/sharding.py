"""A worker's share of a module that FSDP2, tensor parallelism or DDP has spread."""

import importlib
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from rpcbackends import _torch, rpc
from rpcbackends._torch import is_dtensor
from rpcbackends._wire.fingerprints import digest
from rpcbackends.autograd.replicas import copies


class MemberLayout(NamedTuple):
    """What one worker of a stage reports about its share of the module."""

    part: int  # of each batch
    parts: int
    ranks: list[int]  # that its collectives need, in torch.distributed's numbering
    rank: int
    whole_parameters: dict[str, bytes]  # the digests of those that are not sharded


def is_sharded(module: torch.nn.Module) -> bool:
    reshard(module)
    return any(map(is_dtensor, module.parameters()))


def reshard(module: torch.nn.Module) -> None:
    """Put FSDP's shards back: a forward leaves gathered copies, which never train."""
    if fsdp_module := _torch.loaded("torch.distributed.fsdp:FSDPModule"):
        for part in module.modules():
            if isinstance(part, fsdp_module):
                part.reshard()


def gathered(value: Any) -> Any:
    """Replace each DTensor by the whole tensor. Every member must do so at once."""
    kind = _torch.loaded("torch.distributed.tensor:DTensor")
    if kind is None:
        return value
    return _torch.map_only(kind, kind.full_tensor, value)


def distribute(module: torch.nn.Module, state: dict[str, Any]) -> None:
    """Cut the whole tensors of a state dict to this worker's shards."""
    if not is_sharded(module):
        return
    cut = importlib.import_module("torch.distributed.tensor").distribute_tensor
    own: Any
    for name, own in module.state_dict().items():
        given = state.get(name)
        if is_dtensor(own) and torch.is_tensor(given) and not is_dtensor(given):
            state[name] = cut(
                given, own.device_mesh, own.placements, src_data_rank=None
            )


def describe_member(rref: rpc.RRef[torch.nn.Module]) -> tuple[Any, ...]:
    module = rref.local_value()
    reshard(module)
    ranks, whole = set(), {}
    parameter: Any
    for name, parameter in module.named_parameters():
        if is_dtensor(parameter):
            ranks.update(parameter.device_mesh.mesh.flatten().tolist())
        else:
            whole[name] = digest(parameter.detach().cpu()).value
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else -1
    peers = _data_parallel_ranks(module)
    part, parts = (peers.index(rank), len(peers)) if peers else (0, 1)
    return tuple(MemberLayout(part, parts, sorted(ranks | set(peers)), rank, whole))


def mark_copies(rref: rpc.RRef[torch.nn.Module], first_rank: int) -> None:
    """Mark what the first member holds too, so that a norm counts it once."""
    parameter: Any
    for parameter in rref.local_value().parameters():
        if is_dtensor(parameter):
            is_copy = first_rank not in parameter.device_mesh.mesh
        else:
            is_copy = first_rank >= 0 and first_rank != torch.distributed.get_rank()
        if is_copy:
            copies[parameter] = True


def _data_parallel_ranks(module: torch.nn.Module) -> list[int]:
    """Return the ranks over which the module averages its gradients, if any."""
    groups_by_parameter: dict[torch.Tensor, list[int]] = {}
    for group in _torch.fsdp_groups(module.modules()):
        ranks = _torch.fsdp_mesh(group).mesh.flatten().tolist()
        groups_by_parameter |= dict.fromkeys(_torch.sharded_parameters(group), ranks)
    for part in module.modules():
        if isinstance(part, DistributedDataParallel):
            ranks = torch.distributed.get_process_group_ranks(part.process_group)
            groups_by_parameter |= dict.fromkeys(part.parameters(), ranks)
    averaged_over = next(iter(groups_by_parameter.values()), [])
    for name, parameter in module.named_parameters():
        if (
            parameter.requires_grad
            and groups_by_parameter.get(parameter, []) != averaged_over
        ):
            raise ValueError(
                f"The gradient of {name} is not averaged over ranks {averaged_over}, "
                "as those of other parameters are. Apply fully_shard to the whole "
                "module too"
            )
    return averaged_over
