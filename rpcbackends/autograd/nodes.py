"""The three kinds of node that join the workers' graphs into one."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import Function

from rpcbackends import _torch
from rpcbackends._wire.tensor_writer import INLINE_BYTES
from rpcbackends.autograd.running import Origin, active_run

with torch.inference_mode(False):
    # An input that requires grad, for nodes that have no real one. It gets no gradient.
    ANCHOR = torch.zeros((), device="cpu", requires_grad=True)
    # What the engine is given for a token. The nodes ignore it.
    TOKEN_GRADIENT = torch.zeros((), dtype=torch.float32, device="cpu")


def _token() -> torch.Tensor:
    """Return a tensor that serves only as a handle on the node that made it."""
    return TOKEN_GRADIENT.detach()


class Send(Function):
    """Stands for one tensor that left this worker, and feeds in its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, number: int) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.number = number
        ctx.device = tensor.device
        if tensor.layout == torch.jagged:
            jagged: Any = tensor
            ragged = _torch.ragged_dimension(jagged)
            ctx.rows = jagged.offsets(), jagged.lengths(), ragged
        return _token()

    @staticmethod
    def backward(ctx: Any, *unused: Any) -> tuple[torch.Tensor | None, None]:
        run = active_run.get()
        assert run is not None, "only a pass holds the token of a Send node"
        gradient = run.arrived.pop(ctx.number)
        if gradient is None:
            return None, None
        if gradient.device != ctx.device:
            gradient = gradient.to(ctx.device)
        if gradient.layout == torch.jagged:
            # Jagged shapes are equal only if they come from the same offsets object.
            gradient = _torch.jagged_view(gradient.values(), *ctx.rows)
        return gradient, None


class Recv(Function):
    """Stands for the tensors of one message that arrived, and returns their gradients.

    They come in a list and leave detached, so that autograd takes them for new
    tensors, not views of its inputs, and lets the callee change them in place.
    Those that share memory leave as views, which autograd lets nobody change: it
    could not see that a change to one is a change to the other.
    """

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor], origin: Origin
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.origin = origin
        if len(tensors) == 1:
            return (tensors[0].detach(),)
        places = list(map(_memory_of, tensors))
        counts = collections.Counter(places)
        return tuple(
            t.detach()[...] if place and counts[place] > 1 else t.detach()
            for t, place in zip(tensors, places, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None, None]:
        run = active_run.get()
        context_id = ctx.origin.context_id
        if run is None or run.context_id != context_id:
            raise RuntimeError(
                "This backward pass reached a tensor that came from another worker in "
                f"autograd context {context_id}. Only the distributed backward() of "
                "that context can go through it; detach() it for any other use"
            )
        run.send_back(ctx.origin, list(map(_for_sending, gradients)))
        return None, None, None


def _memory_of(tensor: torch.Tensor) -> int | None:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return None
    return tensor.untyped_storage().data_ptr()


def _for_sending(gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None or gradient.is_meta:
        return gradient
    if _is_cheaper_contiguous(gradient):
        gradient = gradient.contiguous()
    # The Send node knows the device, so gradients need no device map.
    return gradient if gradient.is_cpu else gradient.cpu()


def _is_cheaper_contiguous(tensor: torch.Tensor) -> bool:
    """Whether its layout would cost more to rebuild on arrival than it is worth.

    That is so for a slice, as `cat` gives, and for a small expansion, as `sum` does.
    """
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return False
    if tensor.is_nested or tensor.is_contiguous():
        return False
    strides = list(tensor.stride())
    if not any(strides):
        return tensor.nbytes <= INLINE_BYTES
    return strides[-1] == 1 and strides == sorted(strides, reverse=True)


class Gate(Function):
    """Holds back the Send nodes of one message, and the next gate, until it arrives."""

    @staticmethod
    def forward(
        ctx: Any, wait: Callable[[], None], *tokens: torch.Tensor
    ) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.wait = wait
        return _token()

    @staticmethod
    def backward(ctx: Any, *unused: Any) -> tuple[None, ...]:
        ctx.wait()
        return (None,) * len(ctx.needs_input_grad)


def make_gate(wait: Callable[[], None], tokens: list[torch.Tensor]) -> torch.Tensor:
    """Return the token of a gate that runs only when no other node can."""
    gate = record(Gate, wait, *tokens)
    # The engine takes the ready node with the highest sequence number.
    _torch.set_sequence_number(gate.grad_fn, 0)
    return gate


def rank_above_gates(nodes: Iterable[_torch.Node]) -> None:
    """Each thread numbers its nodes from zero, and a tie with a gate could deadlock."""
    for node in nodes:
        if not _torch.sequence_number(node):
            _torch.set_sequence_number(node, 1)


def record(node: type[Function], *arguments: Any) -> Any:
    """Apply one of these nodes, whatever the grad mode of the thread at hand."""
    # Past the Python layer of `Function.apply`, which only torch.func needs.
    is_plain = not _torch.in_function_transform()
    apply = super(Function, node).apply if is_plain else node.apply  # type: ignore[misc]
    if torch.is_grad_enabled():
        return apply(*arguments)
    with torch.inference_mode(False), torch.enable_grad():
        return apply(*arguments)
