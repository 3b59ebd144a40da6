"""The context that the running thread, or asyncio task, is in."""

from contextvars import ContextVar

import torch

from rpcbackends.autograd.state import Context

active_context: ContextVar[Context | None] = ContextVar("context", default=None)


def current_context() -> Context | None:
    """Return the context that records this thread's calls, unless it was released."""
    context = active_context.get()
    return None if context is None or context.released else context


class Within:
    """Make a context, or none, the current one; and set grad mode, if it is given."""

    def __init__(self, context: Context | None, grad_mode: bool | None = None) -> None:
        self._context = context
        self._grad_mode = grad_mode

    def __enter__(self) -> None:
        self._token = active_context.set(self._context)
        if self._grad_mode is not None:
            self._outer_grad_mode = torch.is_grad_enabled()
            torch.set_grad_enabled(self._grad_mode)

    def __exit__(self, *exception: object) -> None:
        if self._grad_mode is not None:
            torch.set_grad_enabled(self._outer_grad_mode)
        active_context.reset(self._token)
