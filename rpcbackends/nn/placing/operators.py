"""What the driver must know of an operator before it has seen a result."""

from collections.abc import Sequence
from typing import Any

import torch

from rpcbackends import _torch
from rpcbackends.autograd import draws

# Their schemas do not say that they update the running statistics.
_UPDATES_STATISTICS = (
    "native_batch_norm",
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
)
# The shapes of their results depend on data, and they lack the tag for that.
_UNTAGGED_DYNAMIC = (
    "_ctc_loss",
    "_embedding_bag",
    "_embedding_bag_forward_only",
    "_pack_padded_sequence",
    "_unique",
    "linalg_lstsq",
    "unique_dim_consecutive",
)
_ELEMENTWISE_ON_LISTS = "_foreach_", "_fused_ada", "_fused_sgd", "_amp_foreach_"


class Operator:
    def __init__(self, overload: Any) -> None:
        self.overload, self.name = overload, str(overload)
        self.module = _torch.defining_module(overload)
        declared = _torch.schema_of(overload).arguments
        library, _, name = _torch.schema_of(overload).name.partition("::")
        self.names = [argument.name for argument in declared]
        self.written = {
            argument.name
            for argument in declared
            if argument.alias_info is not None and argument.alias_info.is_write
        }
        if name in _UPDATES_STATISTICS:
            self.written |= {"running_mean", "running_var"}
        # Autograd takes these apart, except in inference mode.
        self.is_composite = _torch.is_composite(overload)
        self.may_draw = draws.may_draw(overload)
        self.is_on_lists = name.startswith(_ELEMENTWISE_ON_LISTS)
        # An optimizer has new floats in each step, which must not need new plans.
        self.floats_vary = self.is_on_lists or torch.Tag.pointwise in overload.tags
        self._is_custom = library != "aten"
        self._is_index = name == "index"
        self._is_dynamic = name in _UNTAGGED_DYNAMIC or any(
            tag in overload.tags
            for tag in (torch.Tag.dynamic_output_shape, torch.Tag.inplace_view)
        )

    def is_predictable(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether operands of the same forms always give results of the same forms."""
        if self._is_index:
            masks = torch.bool, torch.uint8
            return not any(i is not None and i.dtype in masks for i in args[1])
        if not self._is_custom:
            return not self._is_dynamic
        args, kwargs = _torch.map_only(torch.Tensor, _on_meta, (args, kwargs))
        try:
            self.overload(*args, **kwargs)
        except Exception:
            return False
        return True

    def draw_seed(self, args: Sequence[Any], kwargs: dict[str, Any]) -> float | None:
        """Return a seed from the call's generator, or None if the call draws nothing.

        So `manual_seed`, a checkpoint and a resumed run all repeat a worker's numbers.
        """
        if not draws.Operation(self.overload, args, kwargs).may_use_a_generator():
            return None
        generator = dict(zip(self.names, args, strict=False), **kwargs).get("generator")
        device = "cpu" if generator is None else generator.device
        return float(torch.randint(2**53, (), generator=generator, device=device))


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    shape, strides = tensor.shape, tensor.stride()
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")
