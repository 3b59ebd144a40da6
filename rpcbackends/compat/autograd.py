"""`torch.distributed.autograd`: its errors, its labels and its view of a context."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rpcbackends import _torch, autograd
from rpcbackends._runtime.current import current_agent
from rpcbackends.autograd import nodes, scope
from rpcbackends.autograd.contexts import RANK_SHIFT, Context
from rpcbackends.autograd.extension import current_autograd, failing_rank

_NAMESPACE = "torch::distributed::autograd::"


class SendFunction(NamedTuple):
    """One message that left, as the edges of its tensors. torch has a node for it."""

    next_functions: tuple[tuple[Any, int], ...]


class DistAutogradContext:
    def __init__(self, context: Context) -> None:
        self._context = context

    def _context_id(self) -> int:
        return self._context.id

    def _known_worker_ids(self) -> set[int]:
        agent = current_agent()
        return {
            agent.directory.peer(id).member.rank for id in self._context.callees.copy()
        }

    def _send_functions(self) -> dict[int, SendFunction]:
        messages = itertools.groupby(self._context.graph.sent, lambda s: s.message)
        return {
            message: SendFunction(tuple(_edge(sent.token) for sent in tensors))
            for message, tensors in messages
        }

    def _recv_functions(self) -> dict[int, Any]:
        return dict(enumerate(self._context.graph.received))


class context(autograd.context):
    """Record the calls made in a `with` block, which receives the context's id."""

    @property
    def autograd_context(self) -> DistAutogradContext:
        assert self._context is not None, "the context has not been entered"
        return DistAutogradContext(self._context)


def backward(
    contextId: int | None = None,
    roots: Sequence[torch.Tensor] | None = None,
    retain_graph: bool = False,
    *,
    context_id: int | None = None,
) -> None:
    """Run the distributed backward pass from scalar `roots`.

    torch documents the first argument as `context_id`, and names it `contextId`.
    """
    id = contextId if context_id is None else context_id
    if not (
        isinstance(id, int)
        and isinstance(roots, Sequence)
        and all(map(torch.is_tensor, roots))
    ):
        raise TypeError(
            "incompatible function arguments: backward takes a context's id and a "
            f"list of tensors, not {id!r:.80} and {roots!r:.80}"
        )
    try:
        with _torch.profiled_as(f"{_NAMESPACE}backward"):
            autograd.backward(id, roots, retain_graph)
    except RuntimeError:
        raise
    except Exception as error:
        rank = failing_rank(error, current_agent().me.rank)
        raise RuntimeError(f"Error on Node {rank}: {error}") from error


def new_context() -> DistAutogradContext:
    return DistAutogradContext(current_autograd().contexts.open())


def retrieve_context(context_id: int) -> DistAutogradContext:
    return DistAutogradContext(current_autograd().contexts.find(context_id))


def release_context(context_id: int) -> None:
    contexts = current_autograd().contexts
    contexts.release(contexts.find(context_id))


def current_context() -> DistAutogradContext:
    if (found := scope.current_context()) is None:
        raise RuntimeError("this thread is in no distributed autograd context")
    return DistAutogradContext(found)


def is_valid_context(context_id: int) -> None:
    """Raise unless the context is alive here."""
    retrieve_context(context_id)


def max_context_id() -> int:
    return (current_agent().me.rank + 1 << RANK_SHIFT) - 1


def debug_info() -> dict[str, int]:
    extension = current_autograd()
    return {
        "num_autograd_contexts": len(extension.contexts.all()),
        "num_current_backward_passes": extension.count_running_passes(),
    }


def label_nodes() -> None:
    """Show our nodes, in graphs and profiles, under the names of torch's like ones."""
    nodes.Send._backward_cls.__name__ = f"{_NAMESPACE}SendRpcBackward"
    nodes.Recv._backward_cls.__name__ = f"{_NAMESPACE}RecvRpcBackward"


def _edge(token: Any) -> tuple[Any, int]:
    return token.grad_fn.next_functions[0]
