"""Reads, from the arguments of a c10d operator, what the ranks must agree on."""

import math
from collections.abc import Mapping
from typing import Any

from rpctest.collectives.calls import RECEIVE, SEND, Signature

# For each operator: its public name, and the argument that is alike on all ranks.
OPERATORS = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce_coalesced", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "allgather_": ("all_gather", "output_tensors"),
    "_allgather_base_": ("all_gather_into_tensor", "input_tensor"),
    "allgather_coalesced_": ("all_gather_coalesced", "input_list"),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor_coalesced", "inputs"),
    "gather_": ("gather", "input_tensors"),
    "scatter_": ("scatter", "output_tensors"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor_coalesced", "outputs"),
    "alltoall_": ("all_to_all", "input_tensors"),
    "alltoall_base_": ("all_to_all_single", "input"),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("monitored_barrier", None),
    "send": (SEND, "tensors"),
    "recv_": (RECEIVE, "tensors"),
    "recv_any_source_": (RECEIVE, "tensors"),
}
_TAKE_RAW_MEMORY = "allreduce_", "broadcast_", "reduce_", "scatter_"


def signature_of(operator: str, arguments: Mapping[str, Any], size: int) -> Signature:
    """Describe a call in a group of `size`."""
    from torch.distributed import ReduceOp

    operation, alike = OPERATORS[operator]
    tensors = tensors_in(arguments[alike]) if alike else []
    reduction = arguments.get("reduce_op")
    if not hasattr(reduction, "op"):  # torch 2.7 does not say which it is
        reduction = None
    signature = Signature(
        operation,
        dtypes=tuple(dict.fromkeys(map(_dtype_of, tensors))),
        shapes=tuple(tuple(tensor.shape) for tensor in tensors),
        reduction=(
            None if reduction is None else ReduceOp.RedOpType(reduction.op()).name
        ),
        root=arguments.get("root_rank"),
        peer=arguments.get("dst", arguments.get("src")),
        tag=arguments.get("tag", 0),
        strides=(
            _strides_of(tensors[0]) if operator in _TAKE_RAW_MEMORY and tensors else ()
        ),
    )
    if operator == "alltoall_":
        sends, receives = (
            tuple(tensor.numel() for tensor in arguments[f"{side}_tensors"])
            for side in ("input", "output")
        )
    elif operator == "alltoall_base_":
        sends, receives = (
            _shares(arguments[side], arguments[f"{side}_split_sizes"], size)
            for side in ("input", "output")
        )
    else:
        return signature
    return signature._replace(shapes=(), sends=sends, receives=receives)


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [tensor for entry in value for tensor in tensors_in(entry)]
    return [value]


def _dtype_of(tensor: Any) -> str:
    return "sparse " * tensor.is_sparse + str(tensor.dtype).removeprefix("torch.")


def _strides_of(tensor: Any) -> tuple[int, ...]:
    if (
        str(tensor.layout) != "torch.strided"
        or tensor.is_nested
        or tensor.is_contiguous()
    ):
        return ()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple(stride for size, stride in steps if size != 1)


def _shares(tensor: Any, rows: list[int], size: int) -> tuple[int, ...]:
    if not rows:
        return (tensor.numel() // size,) * size
    return tuple(count * math.prod(tensor.shape[1:]) for count in rows)
