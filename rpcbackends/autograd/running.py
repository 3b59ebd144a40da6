"""The backward run that this thread is in, as nodes and hooks see it."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch

from rpcbackends.autograd.ancestors import Ancestors


class Origin(NamedTuple):
    """Where the outputs of a Recv node came from."""

    context_id: int
    sender: int
    message: int  # the number of the message's first send; the others follow it
    ancestors: list[Ancestors]  # of each output, its own send included


class ActiveRun(Protocol):
    """What nodes and hooks need of `passes.EngineRun`, which imports them."""

    context_id: int
    gradients: Any  # the context's `GradientStore`
    arrived: dict[int, torch.Tensor | None]  # by the number of the send
    reduced: set[torch.Tensor]  # leaves that DDP looks after
    storages: set[int]  # of the gradients that leaves were offered

    def collect(self, leaf: torch.Tensor, gradient: torch.Tensor, keep: bool) -> None:
        """Add to a leaf's gradient in the context."""

    def send_back(self, origin: Origin, gradients: list[torch.Tensor | None]) -> None:
        """Return the gradients of a received message to its sender."""

    def recording(self) -> AbstractContextManager[Any]:
        """Return a scope in which calls are recorded in the run's context."""


active_run: ContextVar[ActiveRun | None] = ContextVar("run", default=None)
