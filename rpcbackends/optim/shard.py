"""The part of a distributed optimizer that runs on one worker."""

import collections
import copy
import threading
from collections.abc import Callable
from typing import Any

import torch

from rpcbackends import autograd, rpc
from rpcbackends._torch import is_dtensor
from rpcbackends.autograd.extension import current_autograd
from rpcbackends.autograd.replicas import copies

Group = dict[str, Any]

# Optimizers may share parameters, and a step borrows their `.grad`.
_step_lock = threading.RLock()


class Shard:
    """The local optimizer of one worker. It has every group, though some are empty.

    Pool threads call it through `call_shard`, one at a time in the whole process.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, owned: list[torch.Tensor]
    ) -> None:
        self._optimizer = optimizer
        self._parameters = owned
        self._schedulers: list[Any] = []

    def step(self, context_id: int) -> tuple[bool, bool]:
        """Return whether any parameter had a gradient there, and any in `.grad`."""
        gradients = autograd.get_gradients(context_id)
        earlier = [parameter.grad for parameter in self._parameters]
        try:
            for parameter in self._parameters:
                parameter.grad = gradients.get(parameter)
            self._optimizer.step()
        finally:
            for parameter, gradient in zip(self._parameters, earlier, strict=True):
                parameter.grad = gradient
        in_context = any(parameter in gradients for parameter in self._parameters)
        return in_context, any(gradient is not None for gradient in earlier)

    def measure(self, context_id: int, norm_type: float) -> list[tuple[Any, float]]:
        """Return the gradients' norms, keyed if other workers report them too."""
        norms, counts = [], collections.Counter[tuple[int, ...]]()
        gradient: Any
        for parameter, gradient in self._gradients(context_id).items():
            values = _values(gradient)
            if not values.numel() or parameter in copies:
                continue
            wide = torch.promote_types(values.dtype, torch.float32)
            key, norm = None, torch.linalg.vector_norm(values, norm_type, dtype=wide)
            if is_dtensor(norm):
                ranks = tuple(gradient.device_mesh.mesh.flatten().tolist())
                counts[ranks] += 1
                key, norm = (ranks, counts[ranks]), norm.full_tensor()
            norms.append((key, norm))
        # Read together, since each read of a placed tensor waits for its worker.
        scalars = [norm.to("cpu", torch.float64) for _, norm in norms]
        numbers = torch.stack(scalars).tolist() if scalars else []
        return [(key, number) for (key, _), number in zip(norms, numbers, strict=True)]

    def is_finite(self, context_id: int) -> bool:
        gradients = self._gradients(context_id).values()
        return all(_values(_local(gradient)).isfinite().all() for gradient in gradients)

    def scale(self, context_id: int, factor: float) -> None:
        store = current_autograd().contexts.find(context_id).gradients
        store.scale(self._gradients(context_id), factor)

    def add_scheduler(
        self, index: int, make: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        # Replaces what an attempt that failed on another worker left here.
        self._schedulers[index:] = [make(self._optimizer, *args, **kwargs)]

    def step_scheduler(self, index: int, args: Any, kwargs: Any) -> None:
        self._schedulers[index].step(*args, **kwargs)

    def learning_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        schedulers = [scheduler.state_dict() for scheduler in self._schedulers]
        # The reply is encoded after the lock is let go, when a step may be running.
        whole = {**self._optimizer.state_dict(), "schedulers": schedulers}
        whole["state"] = {
            index: {name: _local(value) for name, value in entry.items()}
            for index, entry in whole["state"].items()
        }
        return copy.deepcopy(whole)

    def load(
        self, entries: list[Any], settings: list[Group], schedulers: list[Any]
    ) -> None:
        own = self._optimizer.state_dict()["param_groups"]
        groups = [{**old, **new} for old, new in zip(own, settings, strict=True)]
        state = {
            index: {
                name: _like(self._parameters[index], v) for name, v in entry.items()
            }
            for index, entry in enumerate(entries)
            if entry is not None
        }
        for scheduler, saved in zip(self._schedulers, schedulers, strict=False):
            scheduler.load_state_dict(saved)
        self._optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _gradients(self, context_id: int) -> dict[torch.Tensor, torch.Tensor]:
        gradients = autograd.get_gradients(context_id)
        return {p: gradients[p] for p in self._parameters if p in gradients}


def _local(value: Any) -> Any:
    return value.to_local() if is_dtensor(value) else value


def _like(parameter: Any, value: Any) -> Any:
    """Undo `_local` for the state of a sharded parameter."""
    if not (is_dtensor(parameter) and type(value) is torch.Tensor and value.dim()):
        return value
    if value.shape != parameter.to_local().shape:
        raise ValueError(
            f"The state has a tensor of shape {tuple(value.shape)} for a shard of "
            f"{tuple(parameter.to_local().shape)}: it needs the sharding that saved it"
        )
    layout = {"shape": parameter.shape, "stride": parameter.stride()}
    mesh, placements = parameter.device_mesh, parameter.placements
    return type(parameter).from_local(value, mesh, placements, **layout)


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def make_shard(
    optimizer_class: Callable[..., Any], groups: list[Group], args: Any, kwargs: Any
) -> rpc.RRef[Shard]:
    for group in groups:
        group["params"] = [rref.local_value() for rref in group["params"]]
    owned = [parameter for group in groups for parameter in group["params"]]
    names = [group.pop("param_names", None) for group in groups]
    plain = len(groups) == 1 and groups[0].keys() == {"params"}
    optimizer = optimizer_class(list(owned) if plain else groups, *args, **kwargs)
    # Afterwards, since torch takes a group that is empty here for one without names.
    for group, own in zip(optimizer.param_groups, names, strict=False):
        if own is not None:
            group["param_names"] = own
    return rpc.RRef(Shard(optimizer, owned))


def call_shard(shard: rpc.RRef[Shard], method: str, *arguments: Any) -> Any:
    with _step_lock:
        return getattr(shard.local_value(), method)(*arguments)
