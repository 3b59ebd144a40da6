"""The public functions of distributed autograd."""

from collections.abc import Sequence

import torch

from rpcbackends._scheduling.signals import shielded
from rpcbackends._torch import check_autograd
from rpcbackends.autograd.extension import current_autograd
from rpcbackends.autograd.state import Context


class context:
    """Record the calls made in a `with` block, which receives the context's id.

    Gradients are kept per context, on the worker that holds each leaf, and never in
    `.grad`. Leaving the block releases the context on every worker that it reached.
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
    """Run the backward pass from scalar `roots`, and wait for every worker's part.

    Gradients add up in the context, over any number of passes. An error on any worker
    is raised here: WorkerLostError if one that takes part dies, and RpcTimeoutError
    if none is heard from for `rpc_timeout` seconds.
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
