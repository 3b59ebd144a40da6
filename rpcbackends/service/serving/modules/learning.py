"""Applies the weights' gradients, wholly or not at all."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.numerics import Gradients, all_finite, clip, is_finite
from rpcbackends.service.serving.modules.weights import WeightHistory


@dataclass(frozen=True)
class WeightUpdater:
    """What a handler does with its weights' gradients: a step, a sum, or nothing."""

    module: nn.Module
    optimizer: torch.optim.Optimizer | None
    scheduler: torch.optim.lr_scheduler.LRScheduler | None
    max_gradient_norm: float | None
    accumulates: bool

    def parameters(self) -> list[torch.Tensor]:
        """Return those that are trained."""
        found: list[torch.Tensor] = []
        if self.optimizer is not None:
            found += [p for g in self.optimizer.param_groups for p in g["params"]]
        elif self.accumulates:
            found += self.module.parameters()
        return [parameter for parameter in found if parameter.requires_grad]

    @contextlib.contextmanager
    def applied(
        self,
        parameters: list[torch.Tensor],
        gradients: Gradients,
        history: WeightHistory,
    ) -> Iterator[None]:
        """Learn, and take it back if that or the block fails."""
        if not all_finite(gradients):
            raise ServiceError(
                ReturnCode.NON_FINITE,
                "the weights' gradients hold NaN or infinity, so they were not used",
            )
        if self.max_gradient_norm is not None:
            gradients = clip(gradients, self.max_gradient_norm)
        with contextlib.ExitStack() as undo:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                undo.callback(setattr, parameter, "grad", parameter.grad)
                # autograd.grad may return one tensor for several of its inputs.
                parameter.grad = added(
                    parameter.grad if self.accumulates else None,
                    None if gradient is None else gradient.clone(),
                )
            if self.optimizer is not None:
                self._step(self.optimizer, parameters, history, undo)
            elif not all_finite([parameter.grad for parameter in parameters]):
                raise _overflow()
            yield
            undo.pop_all()
        history.changes += 1

    def _step(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: list[torch.Tensor],
        history: WeightHistory,
        undo: contextlib.ExitStack,
    ) -> None:
        backups = [_Backup(parameter, optimizer) for parameter in parameters]
        for parameter, backup in zip(parameters, backups, strict=True):
            history.preserve(parameter, backup.whole_weight())
            undo.callback(backup.restore)
        for group in optimizer.param_groups:
            settings = {k: copy.copy(v) for k, v in group.items() if k != "params"}
            undo.callback(group.update, settings)
        optimizer.step()
        if any(backup.has_lost_finiteness() for backup in backups):
            raise _overflow()
        optimizer.zero_grad()
        if (scheduler := self.scheduler) is not None:
            undo.callback(scheduler.load_state_dict, scheduler.state_dict())
            scheduler.step()


def added(a: torch.Tensor | None, b: torch.Tensor | None) -> torch.Tensor | None:
    if a is None or b is None:
        return b if a is None else a
    return b + a if a.is_sparse else a + b


def _overflow() -> ServiceError:
    return ServiceError(
        ReturnCode.NON_FINITE,
        "the gradients would have left NaN or infinity in the weights or the "
        "optimizer, so they were not used",
    )


class _Backup:
    """A parameter and its optimizer's state: for a sparse gradient, the rows used."""

    def __init__(
        self, parameter: torch.Tensor, optimizer: torch.optim.Optimizer
    ) -> None:
        self._parameter = parameter
        self._states = optimizer.state
        self._state = dict(self._states.get(parameter, {}))
        tensors = self._tensors()
        self._rows: torch.Tensor | None = None
        if parameter.grad is not None and parameter.grad.is_sparse:
            # Momentum moves rows that this gradient does not name.
            sparse = [parameter.grad, *(t for t in tensors if t.is_sparse)]
            self._rows = torch.cat([t._indices()[0] for t in sparse]).unique()
        self._copies = [(t, self._used(t).clone()) for t in tensors]

    def whole_weight(self) -> torch.Tensor | None:
        return self._copies[0][1] if self._rows is None else None

    def has_lost_finiteness(self) -> bool:
        return not all(is_finite(self._used(t)) for t in self._tensors()) and all(
            is_finite(before) for _, before in self._copies
        )

    def restore(self) -> None:
        with torch.no_grad():
            for tensor, before in self._copies:
                if self._is_by_row(tensor):
                    tensor[self._rows] = before
                else:
                    tensor.copy_(before)
        self._states.pop(self._parameter, None)
        if self._state:
            self._states[self._parameter] = self._state

    def _tensors(self) -> list[torch.Tensor]:
        state = self._states.get(self._parameter, {}).values()
        return [self._parameter, *filter(torch.is_tensor, state)]

    def _is_by_row(self, tensor: torch.Tensor) -> bool:
        is_table = tensor.shape == self._parameter.shape and not tensor.is_sparse
        return self._rows is not None and is_table

    def _used(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        return tensor[self._rows] if self._is_by_row(tensor) else tensor
