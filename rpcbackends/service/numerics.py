"""Checks and repairs on tensors of any dtype."""

import cmath
import math
from collections.abc import Sequence

import torch

Gradients = Sequence[torch.Tensor | None]

# It has no NaN or infinity, and no kernels. torch 2.7 lacks it.
_PACKED_FLOAT4 = getattr(torch, "float4_e2m1fn_x2", None)


def is_differentiable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def has_arithmetic(dtype: torch.dtype) -> bool:
    return is_differentiable(dtype) and dtype != _PACKED_FLOAT4


def is_finite(tensor: torch.Tensor) -> bool:
    """Say whether a tensor is free of NaN and infinity."""
    if not has_arithmetic(tensor.dtype):
        return True
    values = computable(tensor)
    if values.is_sparse:
        values = values.coalesce().values()
    # A sum is many times faster than isfinite(), and errs only by overflowing.
    return cmath.isfinite(values.sum().item()) or bool(values.isfinite().all())


def all_finite(tensors: Gradients) -> bool:
    return all(is_finite(tensor) for tensor in tensors if tensor is not None)


def rounding_of(dtype: torch.dtype) -> float:
    """Return the relative error that adding in another order can explain."""
    epsilon = torch.finfo(dtype).eps
    return epsilon * (4 if epsilon > 1e-4 else 1000)


def zero_non_finite(tensor: torch.Tensor) -> torch.Tensor:
    if is_finite(tensor):
        return tensor
    return computable(tensor).nan_to_num(0, 0, 0).to(tensor.dtype)


def clip(gradients: Gradients, max_norm: float) -> Gradients:
    """Scale gradients down so that their joint norm is at most `max_norm`."""
    present = [computable(g) for g in gradients if g is not None and g.numel()]
    # Dividing by the largest value first keeps huge ones from overflowing the norm.
    peak = max((values.abs().max().item() for values in present), default=0)
    if peak == 0:
        return gradients
    norm = math.hypot(*((values / peak).norm().item() for values in present))
    if norm * peak <= max_norm:
        return gradients
    return [
        None if g is None else (computable(g) / peak * (max_norm / norm)).to(g.dtype)
        for g in gradients
    ]


def computable(tensor: torch.Tensor) -> torch.Tensor:
    """Widen the narrow types, which lack range or kernels."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype == torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor
