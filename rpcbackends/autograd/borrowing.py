"""Lends a context's gradients to the wrappers that work on `.grad`."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from rpcbackends.autograd.gradients import GradientStore

_lock = threading.Lock()
_in_a_pass: set[Any] = set()


@contextlib.contextmanager
def one_pass_at_a_time(borrowers: list[Any], what: str) -> Iterator[None]:
    with _lock:
        if not _in_a_pass.isdisjoint(borrowers):
            raise RuntimeError(
                f"{what} cannot take part in two backward passes at once"
            )
        _in_a_pass.update(borrowers)
    try:
        yield
    finally:
        _in_a_pass.difference_update(borrowers)


@contextlib.contextmanager
def in_grad(
    parameter: torch.Tensor, store: GradientStore, in_bucket: bool = False
) -> Iterator[None]:
    """Swap a parameter's gradient in the store with its `.grad`, and back again."""
    earlier = parameter.grad
    # The reducer writes over a bucket, and over any `.grad` that is a view of it.
    backup = earlier.clone() if in_bucket and earlier is not None else None
    parameter.grad = store.take(parameter)
    try:
        yield
    finally:
        if parameter.grad is not None:
            store.add(parameter, parameter.grad, keep=not in_bucket)
        if earlier is not None and backup is not None:
            earlier.copy_(backup)
        parameter.grad = earlier
