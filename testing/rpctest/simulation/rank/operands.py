"""Says, for each of torch's `c10d` operators, which tensors it reads and writes."""

import ctypes
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from rpctest.collectives.signatures import tensors_in
from rpctest.simulation.group_messages import EVERYWHERE, Flow


class Operands(NamedTuple):
    """Both lists are flat. Where they cover all members, they go member by member."""

    flow: Flow
    inputs: Sequence[torch.Tensor] = ()
    outputs: Sequence[torch.Tensor] = ()
    whole_inputs: Sequence[torch.Tensor] = ()  # if `inputs` are slices of these


def operands_of(
    operator: str, arguments: Mapping[str, Any], position: int, size: int
) -> Operands:
    """Raises `RuntimeError`, as a backend does, for tensors that cannot fit."""
    first, second, *_ = arguments.values()
    is_root = arguments.get("root_rank") == position
    # Through `data`, a write counts as no change in place, as gloo's does not.
    outputs = [tensor.data for tensor in tensors_in(first)]
    match operator:
        case "barrier" | "monitored_barrier_":
            return Operands(EVERYWHERE)
        case "allreduce_" if first[0].is_sparse:
            return Operands(EVERYWHERE, first, first)
        case "allreduce_" | "allreduce_coalesced_":
            return Operands(EVERYWHERE, outputs, outputs)
        case "reduce_":
            return Operands(Flow.TO_ROOT, outputs, outputs * is_root)
        case "broadcast_":
            return Operands(Flow.FROM_ROOT, outputs * is_root, outputs * (not is_root))
        case "send":
            return Operands(Flow.SEND, outputs)
        case "recv_" | "recv_any_source_":
            return Operands(Flow.RECEIVE, (), outputs)
    inputs = [tensor.data for tensor in tensors_in(second)]
    match operator:
        case "allgather_" | "allgather_coalesced_":
            _require(len(outputs) == size * len(inputs), "an output for each rank")
            return Operands(EVERYWHERE, inputs, outputs)
        case "_allgather_base_" | "allgather_into_tensor_coalesced_":
            return Operands(EVERYWHERE, inputs, _by_member(outputs, inputs, size))
        case "gather_":
            _require(len(outputs) == size * is_root, "an output for each rank")
            return Operands(Flow.TO_ROOT, inputs, outputs)
        case "scatter_":
            _require(len(inputs) == size * is_root, "an input for each rank")
            return Operands(Flow.FROM_ROOT | Flow.SPLIT, inputs, outputs)
        case "reduce_scatter_" | "alltoall_":
            _require(len(inputs) == size, "an input for each rank")
            return Operands(Flow.SPLIT, inputs, outputs)
        case "_reduce_scatter_base_" | "reduce_scatter_tensor_coalesced_":
            return Operands(
                Flow.SPLIT, _by_member(inputs, outputs, size), outputs, inputs
            )
    assert operator == "alltoall_base_"
    sent = _rows(inputs[0], arguments["input_split_sizes"], size)
    received = _rows(outputs[0], arguments["output_split_sizes"], size)
    return Operands(Flow.SPLIT, sent, received, inputs)


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise RuntimeError(f"this collective needs {what}")


def _by_member(
    wholes: Sequence[torch.Tensor], parts: Sequence[torch.Tensor], size: int
) -> list[torch.Tensor]:
    """Split each whole into parts, and return all first parts, then all second ones."""
    split = []
    for whole, part in zip(wholes, parts, strict=True):
        fits = whole.numel() == size * part.numel() and whole.dtype == part.dtype
        _require(fits, f"one tensor of {size} times the other's size, and of its dtype")
        flat = whole.view(-1) if whole.is_contiguous() else whole
        split.append(flat.tensor_split(size))
    return [part for member in zip(*split, strict=True) for part in member]


def _rows(tensor: torch.Tensor, counts: list[int], size: int) -> list[torch.Tensor]:
    counts = counts or [len(tensor) // size] * size
    fits = len(counts) == size and sum(counts) == len(tensor)
    _require(fits, "split sizes, one for each rank, that add up to the rows")
    return list(tensor.split(counts))


def read(tensor: torch.Tensor) -> bytes:
    if tensor.is_sparse:
        return pickle.dumps(tensor.detach().coalesce())
    _require_storage(tensor)
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes) if dense.nbytes else b""


def write(operands: Operands, pieces: Sequence[bytes]) -> None:
    if operands.outputs and operands.outputs[0].is_sparse:
        first, *others = map(pickle.loads, pieces)
        operands.outputs[0].copy_(sum(others, first).coalesce())
        return
    for tensor, piece in zip(operands.outputs, pieces, strict=False):
        # A receive's tensor may be larger than what was sent.
        is_roomy = operands.flow is Flow.RECEIVE and len(piece) < tensor.nbytes
        fits = len(piece) == tensor.nbytes or is_roomy
        _require(fits, f"a tensor of {len(piece)} bytes, not {tensor.nbytes}")
        _require_storage(tensor)
        dense = tensor.contiguous()
        if piece:
            ctypes.memmove(dense.data_ptr(), piece, len(piece))
        if dense is not tensor:
            tensor.copy_(dense)


def _require_storage(tensor: torch.Tensor) -> None:
    is_there = not tensor.numel() or tensor.untyped_storage().nbytes() > 0
    _require(is_there, "its tensors until it has ended, but one has been freed")
