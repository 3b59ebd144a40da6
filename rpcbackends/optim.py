"""An optimizer for parameters that are spread over workers."""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from rpcbackends import autograd, rpc
from rpcbackends.autograd.extension import current_autograd
from rpcbackends.autograd.scope import Within
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT
from rpcbackends.wire.streams import catch_up_streams, publish_streams

__all__ = ["DistributedOptimizer", "DistributedScheduler"]

Group = dict[str, Any]

# Optimizers may share parameters, and a step borrows their `.grad`.
_step_lock = threading.RLock()


class DistributedOptimizer:
    """Runs one `optimizer_class` on each worker that owns some of the parameters.

    `params_rref` holds RRefs to tensors, or groups: dicts with such RRefs under
    "params", as in torch.optim. Other arguments go to the class. Steps on one worker
    run one at a time, each with the gradients of its own context alone.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        params_rref: Iterable[rpc.RRef[Any]] | Iterable[Group],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        _refuse_closures(optimizer_class)
        groups = _as_groups(params_rref)
        owners = [[_owner_of(rref) for rref in group["params"]] for group in groups]
        workers = {_owner_of(r): r for group in groups for r in group["params"]}
        # A parameter is known by its place among all, as in a local optimizer.
        self._group_places: list[list[int]] = []
        self._places: dict[int, list[int]] = {worker: [] for worker in workers}
        shares = {w: [{**group, "params": []} for group in groups] for w in workers}
        start = 0
        for index, (group, names) in enumerate(zip(groups, owners, strict=True)):
            places = list(range(start, start + len(names)))
            start += len(names)
            self._group_places.append(places)
            for place, rref, worker in zip(places, group["params"], names, strict=True):
                self._places[worker].append(place)
                shares[worker][index]["params"].append(rref)
        self._scheduler_count = 0
        made = _gather(
            (rref, _make_shard, (optimizer_class, shares[worker], args, kwargs))
            for worker, rref in workers.items()
        )
        self._shards: dict[int, rpc.RRef[_Shard]] = dict(
            zip(workers, made, strict=True)
        )

    def step(self, context_id: int) -> None:
        """Apply a context's gradients, and wait until every worker has done so."""
        with _reaching(context_id):
            self._on_every_shard("step", context_id)

    def clip_grad_norm_(
        self,
        context_id: int,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
    ) -> torch.Tensor:
        """Scale a context's gradients so that their norm, over all workers, is bounded.

        Returns the norm as it was, like `torch.nn.utils.clip_grad_norm_`.
        """
        if not max_norm >= 0:
            raise ValueError(f"max_norm must not be negative or NaN, not {max_norm}")
        if not norm_type > 0:
            raise ValueError(f"norm_type must be positive, not {norm_type}")
        with _reaching(context_id):
            parts = self._on_every_shard("measure", context_id, norm_type)
            norms = [norm for part in parts for norm in part] or [0.0]
            total = torch.tensor(norms, dtype=torch.float64).norm(norm_type)
            if error_if_nonfinite and not total.isfinite():
                raise RuntimeError(f"The gradients' norm is non-finite: {total.item()}")
            factor = (max_norm / (total + 1e-6)).clamp(max=1.0).item()
            if factor != 1.0:
                self._on_every_shard("scale", context_id, factor)
        return total.to(torch.get_default_dtype())

    def add_scheduler(
        self, scheduler_class: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> DistributedScheduler:
        """Run `scheduler_class(optimizer, *args, **kwargs)` on each worker.

        Any function that builds a scheduler from an optimizer will do. Its state
        becomes part of this optimizer's.
        """
        index = self._scheduler_count
        self._on_every_shard("add_scheduler", index, scheduler_class, args, kwargs)
        self._scheduler_count += 1
        return DistributedScheduler(self, index)

    def state_dict(self) -> dict[str, Any]:
        """Fetch the state, in the form of one local optimizer over all parameters.

        So it does not depend on where they live. It has one more key, "schedulers".
        """
        parts = self._on_every_shard("state_dict")
        state = {
            places[index]: entry
            for places, part in zip(self._places.values(), parts, strict=True)
            for index, entry in part["state"].items()
        }
        groups = zip(parts[0]["param_groups"], self._group_places, strict=True)
        return {
            "state": dict(sorted(state.items())),
            "param_groups": [{**group, "params": list(p)} for group, p in groups],
            "schedulers": parts[0]["schedulers"],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict`, or that of a like local optimizer, returned."""
        groups = state_dict["param_groups"]
        found = [len(group["params"]) for group in groups]
        expected = [len(places) for places in self._group_places]
        if found != expected:
            raise ValueError(
                f"The state has parameter groups of sizes {found}, but this optimizer "
                f"has {expected}"
            )
        schedulers = state_dict.get("schedulers", [])
        if len(schedulers) != self._scheduler_count:
            raise ValueError(
                f"The state has {len(schedulers)} schedulers, but this optimizer has "
                f"{self._scheduler_count}. Call add_scheduler before loading"
            )
        keys = [key for group in groups for key in group["params"]]
        entries = [state_dict["state"].get(key) for key in keys]
        settings = [
            {name: value for name, value in group.items() if name not in _PER_PARAMETER}
            for group in groups
        ]
        _gather(
            self._call(
                worker, "load", [entries[p] for p in places], settings, schedulers
            )
            for worker, places in self._places.items()
        )

    def _on_every_shard(self, method: str, *arguments: Any) -> list[Any]:
        return _gather(self._call(w, method, *arguments) for w in self._shards)

    def _call(self, worker: int, method: str, *arguments: Any) -> _Call:
        shard = self._shards[worker]
        return shard, _call_shard, (shard, method, arguments)


class DistributedScheduler:
    """A learning-rate scheduler on every worker. `add_scheduler` makes one."""

    def __init__(self, optimizer: DistributedOptimizer, index: int) -> None:
        self._optimizer = optimizer
        self._index = index

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Advance the schedule. Arguments, such as a metric, go to the scheduler."""
        self._optimizer._on_every_shard("step_scheduler", self._index, args, kwargs)

    def get_last_lr(self) -> list[float]:
        """Return the current learning rate of each parameter group."""
        return self._optimizer._on_every_shard("learning_rates")[0]


_PER_PARAMETER = ("params", "param_names")


class _Shard:
    """The local optimizer of one worker. It has every group, though some are empty."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, owned: list[torch.Tensor]
    ) -> None:
        self._optimizer = optimizer
        self._parameters = owned
        self._schedulers: list[Any] = []

    def step(self, context_id: int) -> None:
        gradients = autograd.get_gradients(context_id)
        earlier = [parameter.grad for parameter in self._parameters]
        try:
            for parameter in self._parameters:
                parameter.grad = gradients.get(parameter)
            self._optimizer.step()
        finally:
            for parameter, gradient in zip(self._parameters, earlier, strict=True):
                parameter.grad = gradient

    def measure(self, context_id: int, norm_type: float) -> list[float]:
        norms = []
        for gradient in self._gradients(context_id).values():
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            if values.numel():
                wide = torch.promote_types(values.dtype, torch.float32)
                norms.append(torch.linalg.vector_norm(values, norm_type, dtype=wide))
        return [norm.item() for norm in norms]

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
        return copy.deepcopy({**self._optimizer.state_dict(), "schedulers": schedulers})

    def load(
        self, entries: list[Any], settings: list[Group], schedulers: list[Any]
    ) -> None:
        own = self._optimizer.state_dict()["param_groups"]
        groups = [{**old, **new} for old, new in zip(own, settings, strict=True)]
        state = {i: entry for i, entry in enumerate(entries) if entry is not None}
        for scheduler, saved in zip(self._schedulers, schedulers, strict=False):
            scheduler.load_state_dict(saved)
        self._optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _gradients(self, context_id: int) -> dict[torch.Tensor, torch.Tensor]:
        gradients = autograd.get_gradients(context_id)
        return {p: gradients[p] for p in self._parameters if p in gradients}


def _make_shard(
    optimizer_class: Callable[..., Any], groups: list[Group], args: Any, kwargs: Any
) -> rpc.RRef[_Shard]:
    for group in groups:
        group["params"] = [rref.local_value() for rref in group["params"]]
    owned = [parameter for group in groups for parameter in group["params"]]
    plain = len(groups) == 1 and groups[0].keys() == {"params"}
    optimizer = optimizer_class(list(owned) if plain else groups, *args, **kwargs)
    return rpc.RRef(_Shard(optimizer, owned))


def _call_shard(
    shard: rpc.RRef[_Shard], method: str, arguments: tuple[Any, ...]
) -> Any:
    with _step_lock:
        return getattr(shard.local_value(), method)(*arguments)


# A function and its arguments, for the owner of the RRef.
_Call = tuple[rpc.RRef[Any], Callable[..., Any], tuple[Any, ...]]


def _owner_of(rref: rpc.RRef[Any]) -> int:
    """Return the owner's incarnation: a successor of its name has no such value."""
    return rref._handle.owner.incarnation


def _gather(calls: Iterable[_Call]) -> list[Any]:
    """Make the calls at once. Even if one fails, wait for all before raising."""
    futures = []
    publish_streams()
    try:
        for rref, function, arguments in calls:
            futures.append(rref._call(function, arguments, UNSET_RPC_TIMEOUT))
        return [future.wait() for future in futures]
    except Exception:
        for future in futures:
            with contextlib.suppress(Exception):  # the first error is on its way up
                future.wait()
        raise
    finally:
        catch_up_streams()


def _reaching(context_id: int) -> Within:
    """Carry a context to every owner, even from a thread that is not in it."""
    return Within(current_autograd().contexts.find(context_id))


def _as_groups(params_rref: Iterable[Any]) -> list[Group]:
    if isinstance(params_rref, rpc.RRef | torch.Tensor | dict):
        raise TypeError("params_rref must be a list of RRefs, or of parameter groups")
    items = list(params_rref)
    grouped = bool(items) and all(isinstance(item, dict) for item in items)
    groups = []
    for group in items if grouped else [{"params": items}]:
        members = group["params"]
        members = [members] if isinstance(members, rpc.RRef) else list(members)
        for member in members:
            if not isinstance(member, rpc.RRef):
                raise TypeError(
                    f"DistributedOptimizer takes RRefs, not {type(member).__name__}. "
                    "Wrap a local parameter as RRef(parameter)"
                )
        groups.append({**group, "params": members})
    if not any(group["params"] for group in groups):
        raise ValueError("DistributedOptimizer got an empty parameter list")
    return groups


def _refuse_closures(optimizer_class: Any) -> None:
    step = getattr(optimizer_class, "step", None)
    closure = inspect.signature(step).parameters.get("closure") if step else None
    if closure is not None and closure.default is closure.empty:
        raise TypeError(
            f"{optimizer_class.__name__} re-evaluates the loss through a closure, "
            "which a worker that holds only part of the model cannot do"
        )
