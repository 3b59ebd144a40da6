"""The public functions of distributed autograd."""

from collections.abc import Sequence

import torch

from rpcbackends._scheduling.signals import shielded
from rpcbackends._torch import check_autograd
from rpcbackends.autograd.extension import current_autograd
from rpcbackends.autograd.state import Context


class context:
    """Record the calls made in a `with` block, which receives the context's id.

    It records the calls of this thread or asyncio task, and of their callees and `then`
    callbacks. To record on another thread, run that with
    `contextvars.copy_context().run`. A call under `torch.no_grad()` is not recorded,
    and its function runs under `no_grad` too.

    Gradients are kept per context, on the worker that holds each leaf, and not in
    `.grad`, so many contexts can share parameters. A parameter that is sent in a
    context, alone or in a module, arrives as a tensor whose gradient flows back to it.
    To give a worker a module of its own, send it outside any context.

    Leaving the block frees the graph and the gradients on every worker. They are also
    freed if the opener dies, or a worker in the middle of a chain of calls.
    """

    _context: Context | None = None

    def __enter__(self) -> int:
        check_autograd()
        earlier = self._context
        try:
            return self._open().id
        except BaseException:  # such as a Ctrl-C that waited for the opening to finish
            if self._context is not earlier:
                self.__exit__()
            raise

    @shielded
    def __exit__(self, *exception: object) -> None:
        if self._context is not None:
            self._table.release(self._context)

    @shielded
    def _open(self) -> Context:
        self._table = current_autograd().contexts
        self._context = self._table.open()
        return self._context


def backward(
    context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False
) -> None:
    """Run a backward pass, and wait for every worker's part in it.

    Any worker that the context has reached may call this. Gradients add up in the
    context over any number of passes. Those that reach one leaf in three or more
    messages are added in order of arrival, so their last bits can vary.

    A worker runs different passes side by side. It runs the microbatches of one pass
    one at a time and in a fixed order, from one thread for all its devices, so
    microbatches overlap across workers best when they share only leaves.

    An error in a backward function or hook, on any worker, is raised here with its type
    and the remote traceback. After any error, or Ctrl-C, the pass is aborted on every
    worker, and the gradients that it had added stay in the context.

    Args:
        context_id: What `context` gave to its block.
        roots: A list of scalar tensors, such as `[loss]`.
        retain_graph: Whether to keep the graph for another pass.

    Raises:
        WorkerLostError: The context's opener died, or a worker that the gradients pass
            through. The death of any other worker fails nothing.
        RpcTimeoutError: No worker was heard from for `rpc_timeout` seconds. It names
            those that have not finished.
        RuntimeError: The context was released, or the graph ends at the result of a
            call that was not recorded, for which compat only warns. To cut the graph
            there on purpose, use the result's `detach().requires_grad_()`.
    """
    if not isinstance(roots, Sequence) or not all(map(torch.is_tensor, roots)):
        raise TypeError(
            f"roots must be a list of tensors, such as [loss], not {roots!r:.80}"
        )
    autograd = current_autograd()
    found = autograd.contexts.find(context_id)
    _check_roots(roots)
    autograd.backward(found, list(roots), bool(retain_graph))


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """Map each of this worker's leaves that has a gradient in the context to it."""
    return current_autograd().contexts.find(context_id).gradients.snapshot()


def _check_roots(roots: Sequence[torch.Tensor]) -> None:
    if not roots:
        raise RuntimeError("No tensors provided for gradient computation")
    for index, root in enumerate(roots):
        if not root.requires_grad:
            raise RuntimeError(f"requires_grad not set on root {index}")
        if root.numel() != 1:
            raise RuntimeError(
                f"Root {index}, of shape {tuple(root.shape)}, is not a scalar, "
                "all roots need to be scalar"
            )
        if root.is_complex():
            raise RuntimeError(f"Root {index} is complex, but a loss must be real")
        if root.grad_fn is None:
            raise RuntimeError(
                f"Root {index} is a leaf: it does not have a valid gradient function"
            )
