"""DistributedDataParallel in a distributed pass.

Its reducer averages what it finds in `.grad`. So for the length of one run, the
context's gradients are swapped into the `.grad` of the module's parameters.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from rpcbackends._scheduling.signals import finalize, shielded
from rpcbackends.autograd.gradients import (
    GradientStore,
    one_pass_at_a_time,
    swapped_into_grad,
)
from rpcbackends.autograd.scope import current_context
from rpcbackends.autograd.state import Context

_lock = threading.Lock()
_seen: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def watch_forward(
    forward: Callable[..., Any],
    module: DistributedDataParallel,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps DDP's forward, as nothing in a graph tells that a reducer is listening."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        _remember(module)
        if (context := current_context()) is not None:
            context.ddp_modules.add(module)
    return forward(module, *args, **kwargs)


@shielded
def _remember(module: DistributedDataParallel) -> None:
    with _lock:
        if module not in _seen:
            _seen.add(module)
            _free_group_last(module)


def _free_group_last(module: DistributedDataParallel) -> None:
    """Keep the module's group until its reducer, which the logger shares, has gone.

    A reducer that frees a gloo group holds the GIL while it joins gloo's threads, and
    they need the GIL to drop their tensors. The group's own object lets go of it.
    """
    for name in "reducer", "logger":
        if (holder := getattr(module, name, None)) is not None:
            keeper = finalize(holder, id, module.process_group)
            keeper.atexit = False


def modules_in(context: Context) -> list[DistributedDataParallel]:
    """Return the modules that ran in a context, or whose parameters it has reached."""
    if not _seen:
        return []
    with _lock:
        modules = list(_seen)
    leaves = context.graph.leaves
    return [
        module
        for module in modules
        if module in context.ddp_modules
        or any(p in leaves for p in module.parameters())
    ]


@contextlib.contextmanager
def reducing(
    modules: list[DistributedDataParallel], store: GradientStore
) -> Iterator[set[torch.Tensor]]:
    """Let the modules' reducers work on `store`. Gives the parameters concerned."""
    alone = one_pass_at_a_time(modules, "A DistributedDataParallel module")
    with alone, contextlib.ExitStack() as undo:
        parameters: set[torch.Tensor] = set()
        for module in modules:
            for parameter in set(module.parameters()) - parameters:
                parameters.add(parameter)
                in_bucket = module.gradient_as_bucket_view
                undo.enter_context(swapped_into_grad(parameter, store, in_bucket))
        yield parameters
