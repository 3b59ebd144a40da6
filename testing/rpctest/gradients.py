"""Checks distributed autograd against local autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from rpctest.cluster import current_cluster
from rpctest.modes import ExecMode

if TYPE_CHECKING:
    import torch


def assert_gradients_match(
    loss_of: Callable[[ExecMode], torch.Tensor],
    *leaves: torch.Tensor,
    mode: ExecMode = ExecMode.SYNC,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Check that a loss computed through RPC has the same gradients as a local one.

    The two losses are compared too, and no `.grad` is changed. For DDP and FSDP, use
    `assert_matches_one_process` instead.

    Args:
        loss_of: Computes the loss, and makes its calls with `mode.call`, as in
            `lambda mode: mode.call(peer, torch.sin, x).sum()`. It runs twice: with
            `ExecMode.LOCAL` under plain autograd, and then in a distributed context.
        *leaves: The tensors whose gradients are compared.
        mode: The mode of the second run.
        rtol: The relative tolerance, as in `torch.testing.assert_close`.
        atol: The absolute tolerance, likewise.
    """
    __tracebackhide__ = True
    import torch

    if not leaves:
        raise ValueError("name at least one leaf whose gradient to compare")
    local_loss = loss_of(ExecMode.LOCAL)
    expected = torch.autograd.grad(local_loss, leaves, allow_unused=True)
    if all(gradient is None for gradient in expected):
        raise ValueError("the loss depends on none of the leaves: nothing to compare")
    autograd = current_cluster().autograd
    with autograd.context() as context_id:
        loss = loss_of(mode)
        autograd.backward(context_id, [loss])
        found = autograd.get_gradients(context_id)

    def compare(what: str, actual: object, wanted: object) -> None:
        __tracebackhide__ = True
        heading = f"{what} in the mode {mode.value} differs from the local one"
        if (actual is None) != (wanted is None):
            raise AssertionError(f"{heading}: {actual} against {wanted}")
        torch.testing.assert_close(
            actual, wanted, rtol=rtol, atol=atol, msg=lambda text: f"{heading}\n{text}"
        )

    compare("the loss", loss.detach(), local_loss.detach())
    for number, (leaf, gradient) in enumerate(zip(leaves, expected, strict=True)):
        compare(f"the gradient of leaf {number}", found.get(leaf), gradient)
