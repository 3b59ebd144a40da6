"""An optimizer for parameters that are spread over workers.

Each owner runs an ordinary optimizer, a `Shard`. This side keeps the position of each
parameter among all, so that the state looks like that of one local optimizer.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from rpcbackends import rpc
from rpcbackends._cuda_sync import catch_up_streams, publish_streams
from rpcbackends._warnings import refuse_natively, warn_once
from rpcbackends.autograd.extension import current_autograd
from rpcbackends.autograd.scope import Within
from rpcbackends.optim.shard import Group, Shard, call_shard, make_shard
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT


class DistributedOptimizer:
    """Runs one ordinary optimizer on each worker that owns some of the parameters.

    It applies the gradients of a distributed autograd context. Steps on one worker run
    one at a time, each with the gradients of its own context alone, and leave `.grad`
    as it was. After an owner restarts, the optimizer raises `WorkerLostError`.

    Args:
        optimizer_class: A class such as `torch.optim.Adam`. One that needs a closure,
            such as `LBFGS`, is refused.
        params_rref: RRefs to parameters, or pairs of a name and such an RRef, or
            parameter groups: dicts with either under `"params"`. Wrap a local parameter
            as `RRef(parameter)`.
        *args: Further arguments for `optimizer_class`.
        **kwargs: Its keyword arguments, such as `lr`.
    """

    # With this, `scaler.step(optimizer, context_id)` hands the scaler to `step`.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        params_rref: Iterable[rpc.RRef[Any] | tuple[str, rpc.RRef[Any]] | Group],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        _refuse_closures(optimizer_class)
        groups = _as_groups(params_rref)
        owners = [[_owner_of(rref) for rref in group["params"]] for group in groups]
        workers = {_owner_of(r): r for group in groups for r in group["params"]}
        # A parameter is known by its position among all, as in a local optimizer.
        self._group_positions: list[list[int]] = []
        self._positions: dict[int, list[int]] = {worker: [] for worker in workers}
        shares = {w: [{**group, "params": []} for group in groups] for w in workers}
        start = 0
        for index, (group, names) in enumerate(zip(groups, owners, strict=True)):
            positions = list(range(start, start + len(names)))
            start += len(names)
            self._group_positions.append(positions)
            for position, rref, worker in zip(
                positions, group["params"], names, strict=True
            ):
                self._positions[worker].append(position)
                shares[worker][index]["params"].append(rref)
        self._names = [group.get("param_names") for group in groups]
        for worker, share in shares.items():
            for group, own in zip(share, owners, strict=True):
                if "param_names" in group:
                    named = zip(group["param_names"], own, strict=True)
                    group["param_names"] = [name for name, w in named if w == worker]
        self._unscaled: dict[int, ScalerProxy] = {}  # by context
        self._scheduler_count = 0
        made = _gather(
            (rref, make_shard, (optimizer_class, shares[worker], args, kwargs))
            for worker, rref in workers.items()
        )
        self._shards: dict[int, rpc.RRef[Shard]] = dict(zip(workers, made, strict=True))

    def step(self, context_id: int, grad_scaler: Any = None) -> None:
        """Apply a context's gradients, and wait until every worker has done so.

        It warns if there is no gradient at all, and raises if the gradients are in
        `.grad`, where a plain `backward()` leaves them.

        With a `GradScaler`, run the backward pass from `grad_scaler.scale(loss)`, and
        call its `update` after this. The gradients are unscaled first, unless
        `unscale_` has done that. If any of them is not finite, no worker steps.
        """
        if grad_scaler is None or not grad_scaler.is_enabled():
            if context_id in self._unscaled:
                raise RuntimeError("After unscale_, pass the GradScaler to step too")
            return self._step(context_id)
        if context_id not in self._unscaled:
            self.unscale_(context_id, grad_scaler)
        proxy = self._unscaled.pop(context_id)
        self._last_proxy = proxy  # the scaler knows it by its address, until `update`
        grad_scaler.step(proxy, lambda: self._step(context_id))

    def unscale_(self, context_id: int, grad_scaler: Any) -> None:
        """Divide a context's gradients by the scale, as is needed before clipping."""
        if not grad_scaler.is_enabled():
            return
        if context_id in self._unscaled:
            raise RuntimeError("unscale_ has already been called for this context")
        with _within_context(context_id):
            is_finite = all(self._on_every_shard("is_finite", context_id))
            proxy = ScalerProxy(is_finite)
            factor = proxy.unscale(grad_scaler)
            if is_finite:
                self._on_every_shard("scale", context_id, factor)
        self._unscaled[context_id] = proxy
        forget = functools.partial(self._unscaled.pop, context_id, None)
        current_autograd().contexts.find(context_id).when_released(forget)

    def _step(self, context_id: int) -> None:
        with _within_context(context_id):
            found = self._on_every_shard("step", context_id)
        if any(in_context for in_context, _ in found):
            return
        if any(in_grad for _, in_grad in found):
            refuse_natively(
                "DistributedOptimizer.step found gradients in .grad, where a plain "
                "backward() leaves them, and none in the context. Use "
                "autograd.backward(context_id, [loss])"
            )
        else:
            warn_once(
                "DistributedOptimizer.step found no gradient for any of its parameters "
                "in this context. Was the forward made in the context and on its "
                "thread, and followed by autograd.backward? Were the parameters "
                "replaced, as by load_state_dict(assign=True)?"
            )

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
        with _within_context(context_id):
            parts = self._on_every_shard("measure", context_id, norm_type)
            found = [entry for part in parts for entry in part]
            shared = {key: norm for key, norm in found if key is not None}
            norms = [norm for key, norm in found if key is None]
            norms = [*norms, *shared.values()] or [0.0]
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

        It has one more key, `"schedulers"`, and loads into any placement of the
        parameters. The state of a sharded parameter is each member's shard, however,
        and needs the same sharding.
        """
        parts = self._on_every_shard("state_dict")
        state = {
            positions[index]: entry
            for positions, part in zip(self._positions.values(), parts, strict=True)
            for index, entry in part["state"].items()
        }
        groups = parts[0]["param_groups"]
        for group, own, names in zip(
            groups, self._group_positions, self._names, strict=True
        ):
            group["params"] = list(own)
            if names is not None:
                group["param_names"] = list(names)
        return {
            "state": dict(sorted(state.items())),
            "param_groups": groups,
            "schedulers": parts[0]["schedulers"],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict`, or that of a like local optimizer, returned."""
        groups = state_dict["param_groups"]
        found = [len(group["params"]) for group in groups]
        expected = [len(positions) for positions in self._group_positions]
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
                worker, "load", [entries[p] for p in positions], settings, schedulers
            )
            for worker, positions in self._positions.items()
        )

    def _on_every_shard(self, method: str, *arguments: Any) -> list[Any]:
        return _gather(self._call(w, method, *arguments) for w in self._shards)

    def _call(self, worker: int, method: str, *arguments: Any) -> _Call:
        shard = self._shards[worker]
        return shard, call_shard, (shard, method, *arguments)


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


# A function and its arguments, for the owner of the RRef.
_Call = tuple[rpc.RRef[Any], Callable[..., Any], tuple[Any, ...]]


def _owner_of(rref: rpc.RRef[Any]) -> int:
    """Return the owner's incarnation: a later worker of its name lacks the value."""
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


def _within_context(context_id: int) -> Within:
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
        if members and all(isinstance(member, tuple) for member in members):
            group = {**group, "param_names": [name for name, _ in members]}
            members = [member for _, member in members]
        for member in members:
            if not isinstance(member, rpc.RRef):
                raise TypeError(
                    f"DistributedOptimizer takes RRefs, not {type(member).__name__}. "
                    "Wrap a local parameter as RRef(parameter), or list all of a "
                    "model's, local or remote, with nn.named_remote_parameters"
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


class ScalerProxy:
    """Stands for an optimizer before a GradScaler, which cannot see remote gradients.

    Its one gradient is infinite if any of the context's is not finite, and otherwise 1.
    So the scaler learns whether to skip the step, and leaves there the factor that
    unscales.
    """

    def __init__(self, is_finite: bool) -> None:
        self._parameter = torch.zeros(1, dtype=torch.float32, device="cpu")
        self.param_groups = [{"params": [self._parameter]}]
        value = 1.0 if is_finite else torch.inf
        self._gradient = self._parameter.grad = torch.full_like(self._parameter, value)

    def unscale(self, scaler: Any) -> float:
        scaler.unscale_(self)
        return self._gradient.item()

    def step(self, real_step: Callable[[], None]) -> None:
        real_step()
