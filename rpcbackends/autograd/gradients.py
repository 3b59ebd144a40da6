"""Takes the gradients of a pass from the leaves, and keeps them for the context.

Several contexts may share a parameter, so its `.grad` cannot hold their gradients. A
hook on each leaf's node moves the gradient into the context's `GradientStore`.

Later gradients are added in place, so the first must not be a buffer that anything else
holds. Copying it always would make a step of wide linear layers about 1.6 times as
slow. So, like torch's own accumulation, the hook keeps a gradient that only the engine
refers to. It tells that by reference counts, which it calibrates on a tiny backward.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from rpcbackends import _torch
from rpcbackends._scheduling.signals import shielded
from rpcbackends._warnings import as_torch
from rpcbackends.autograd.running import active_run

_DIVERTED = "rpcbackends.diverted"
_EXEMPT = "_rpcbackends_exempt"

Gradients = tuple[torch.Tensor | None, ...]


class GradientStore:
    """The gradients of one context on one worker, by leaf. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sums: dict[torch.Tensor, torch.Tensor] = {}

    def __contains__(self, leaf: torch.Tensor) -> bool:
        return leaf in self._sums

    @shielded
    def add(self, leaf: torch.Tensor, gradient: torch.Tensor, keep: bool) -> None:
        """Add to a leaf's gradient. With `keep`, the tensor need not be copied."""
        with self._lock:
            total = self._sums.get(leaf)
            if total is None:
                self._sums[leaf] = gradient if keep else _copy_for(leaf, gradient)
            elif total.layout == torch.strided:
                total.add_(gradient)
            else:
                self._sums[leaf] = gradient + total  # dense + sparse, not the reverse

    @shielded
    def scale(self, leaves: Iterable[torch.Tensor], factor: float) -> None:
        with self._lock:
            for leaf in leaves:
                total = self._sums[leaf]
                # Sparse values may be a view of something that others still hold.
                in_place = total.layout == torch.strided
                self._sums[leaf] = total.mul_(factor) if in_place else total * factor

    @shielded
    def take(self, leaf: torch.Tensor) -> torch.Tensor | None:
        with self._lock:
            return self._sums.pop(leaf, None)

    @shielded
    def snapshot(self) -> dict[torch.Tensor, torch.Tensor]:
        with self._lock:
            return dict(self._sums)


_wrappers_lock = threading.Lock()
_wrappers_in_a_pass: set[Any] = set()


@contextlib.contextmanager
def one_pass_at_a_time(wrappers: list[Any], what: str) -> Iterator[None]:
    """Reserve DDP or FSDP wrappers, which have only one `.grad` to work on."""
    with _wrappers_lock:
        if not _wrappers_in_a_pass.isdisjoint(wrappers):
            raise RuntimeError(
                f"{what} cannot take part in two backward passes at once"
            )
        _wrappers_in_a_pass.update(wrappers)
    try:
        yield
    finally:
        _wrappers_in_a_pass.difference_update(wrappers)


@contextlib.contextmanager
def swapped_into_grad(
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


def divert_to_context(node: Any, leaf: torch.Tensor) -> None:
    """Make a leaf's AccumulateGrad node serve whichever pass is running it.

    A full backward with this hook, unlike `autograd.grad`, runs the node's other
    hooks and allows reentrant checkpoints. Outside a pass the hook does nothing.
    """
    metadata = node.metadata
    if _DIVERTED not in metadata and not hasattr(leaf, _EXEMPT):
        # Should two threads both get here, the second hook finds nothing to take.
        node.register_prehook(functools.partial(_collect, leaf))
        metadata[_DIVERTED] = True


def divert_nested_backward(
    run_backward: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps torch's backward, by which a reentrant function reaches hidden parameters.

    Other leaves keep `.grad`: there the function reads the gradients of its inputs.
    """
    if kwargs.get("accumulate_grad") and active_run.get() is not None:
        waiting: list[Any] = [getattr(root, "grad_fn", None) for root in roots]
        seen = {None}
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            if type(node) is not _torch.LEAF_NODE:
                waiting += [child for child, _ in node.next_functions]
            elif isinstance(node.variable, torch.nn.Parameter):
                divert_to_context(node, node.variable)
    return run_backward(roots, *args, **kwargs)


def exempt_from_contexts(leaves: Iterable[torch.Tensor]) -> None:
    """Let these short-lived leaves have their gradients in `.grad`, even in a pass."""
    for leaf in leaves:
        setattr(leaf, _EXEMPT, True)


def _collect(leaf: torch.Tensor, gradients: Gradients) -> Gradients | None:
    run = active_run.get()
    if run is None:
        return None
    if hooks := _torch.post_accumulate_hooks(leaf):
        _WithContextGradient.wrap(hooks)
    if run.reduced and leaf in run.reduced:
        return None
    if gradients[0] is not None:
        keep = leaf not in run.gradients and _may_keep(
            leaf, _count_holders(gradients), gradients[0], run.storages
        )
        run.collect(leaf, gradients[0], keep)
        if hooks and not as_torch.is_set():
            for hook in list(hooks.values()):
                hook.run_on(leaf, run.gradients)
    return (None,)


class _WithContextGradient:
    """Wraps a post-accumulate hook, which looks for the gradient in `.grad`.

    A pass runs it by `run_on`, as older versions of torch skip the hooks of a node that
    is left with no gradient.
    """

    _lock = threading.RLock()  # passes of other contexts would swap the same `.grad`

    def __init__(self, hook: Callable[[torch.Tensor], None]) -> None:
        self._hook = hook

    @classmethod
    def wrap(cls, hooks: dict[int, Any]) -> None:
        for key, hook in list(hooks.items()):
            if not isinstance(hook, cls):
                hooks[key] = cls(hook)

    def __call__(self, leaf: torch.Tensor) -> None:
        run = active_run.get()
        if run is None or leaf in run.reduced:
            self._hook(leaf)

    def run_on(self, leaf: torch.Tensor, store: GradientStore) -> None:
        with self._lock, swapped_into_grad(leaf, store):
            self._hook(leaf)


def _copy_for(leaf: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    if leaf.layout == gradient.layout == torch.strided and not leaf.is_nested:
        return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
    return gradient.clone()


def _may_keep(
    leaf: torch.Tensor, holders: tuple[int, ...], gradient: torch.Tensor, seen: set[int]
) -> bool:
    """Whether a gradient is laid out like its leaf, and can be nobody else's buffer."""
    if not holders or _torch.is_zero_tensor(gradient):  # it has no memory
        return False
    if gradient.is_sparse:
        data = _torch.sparse_values(gradient)
        indices = _torch.sparse_indices(gradient)
        fits = data.is_contiguous() and indices.is_contiguous()
    else:
        data = gradient
        fits = leaf.layout == torch.strided and gradient.stride() == leaf.stride()
    storage = data.untyped_storage()
    address = storage.data_ptr()
    first = address not in seen
    seen.add(address)
    # Memory that torch cannot resize was lent to it, by NumPy for one.
    whole = storage.resizable() and storage.nbytes() == data.nbytes
    return first and fits and whole and holders in _unshared


def _count_holders(gradients: Any) -> tuple[int, ...]:
    """Count the references, from Python and C++, to a gradient and to its memory."""
    gradient: Any = gradients[0]
    if type(gradients[0]) is not torch.Tensor or gradient.is_nested:
        return ()
    if not _torch.COUNTS_USES:
        return ()
    counts = sys.getrefcount(gradient), _torch.tensor_use_count(gradient)
    if gradient.layout != torch.strided:
        return counts if gradient.is_sparse else ()
    memory = _torch.storage_use_count(gradient)
    base = _torch.view_base(gradient)
    if base is None:
        return *counts, memory
    return *counts, memory, sys.getrefcount(base), _torch.tensor_use_count(base)


# What `_count_holders` gives for gradients that only the engine holds.
_unshared: set[tuple[int, ...]] = set()


def measure_unshared_gradients() -> None:
    """Fill `_unshared`. The counts differ between versions of torch and Python."""
    if _unshared:
        return
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        weight = torch.ones(1, 1, requires_grad=True)
        row = torch.zeros(1, dtype=torch.long)
        dense, view = weight * 2, weight.t() * 2
        sparse = torch.nn.functional.embedding(row, weight, sparse=True)
        node: Any = torch.autograd.graph.get_gradient_edge(weight).node
        node.register_prehook(lambda found: _unshared.add(_count_holders(found)))
        with torch.autograd.set_multithreading_enabled(False):
            for output in (dense, view, sparse):
                output.sum().backward()
