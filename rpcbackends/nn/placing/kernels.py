"""Runs an operator on a worker's device, though the driver chose it for a CPU."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from rpcbackends import _torch
from rpcbackends.autograd import draws

Kernel = Callable[..., Any]

_seeding = threading.Lock()


def find_operator(name: str, module: str | None) -> Any:
    find = attrgetter(name)
    with contextlib.suppress(AttributeError):
        return find(torch.ops)
    if module not in (None, "__main__"):
        importlib.import_module(str(module))
    try:
        return find(torch.ops)
    except AttributeError:
        raise RuntimeError("import the module that registers it there too") from None


def kernel_for(operator: Any, device: torch.device) -> Kernel:
    if operator.name() == "aten::_sparse_mm_reduce_impl":
        return functools.partial(_with_backward_in_mind, operator)
    if device.type == "cpu":
        return operator
    if (translated := TRANSLATIONS.get(operator.name())) is not None:
        return translated
    if _torch.has_kernel(operator, device):
        return operator
    return functools.partial(_by_way_of_the_cpu, operator, device)


def _with_backward_in_mind(operator: Any, sparse: Any, dense: Any, how: str) -> Any:
    """Its backward crashes unless the forward saw an operand that requires grad."""
    results = operator(sparse, dense.detach().requires_grad_(), how)
    return tuple(result.detach() for result in results)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Let the device choose. Only `_attention_backward` gets the second result."""
    grouped = query.size(1) != key.size(1)
    output = torch.nn.functional.scaled_dot_product_attention(
        *(query, key, value),
        dropout_p=dropout_p,
        is_causal=is_causal,
        enable_gqa=grouped,
        **options,
    )
    return output, query.new_empty(0)


def _attention_backward(
    gradient: torch.Tensor, *arguments: Any, **options: Any
) -> tuple[torch.Tensor, ...]:
    inputs = [tensor.detach().requires_grad_() for tensor in arguments[:3]]
    output, _ = _attention(*inputs, *arguments[5:], **options)
    return torch.autograd.grad(output, inputs, gradient)


TRANSLATIONS: dict[str, Kernel] = {
    "aten::_scaled_dot_product_flash_attention_for_cpu": _attention,
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}


def _by_way_of_the_cpu(
    operator: Any, device: torch.device, /, *args: Any, **kwargs: Any
) -> Any:
    if _torch.schema_of(operator).is_mutable:
        raise NotImplementedError(f"{operator} has no kernel for {device}")
    args, kwargs = _torch.map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    result = operator(*args, **kwargs)
    return _torch.map_only(torch.Tensor, lambda tensor: tensor.to(device), result)


def run_seeded(
    kernel: Kernel, args: Any, kwargs: Any, seed: int, device: torch.device
) -> Any:
    """Run it on numbers that depend on the seed alone."""
    if (seedable := draws.with_generator(kernel)) is not None:
        return seedable(torch.Generator(device).manual_seed(seed), args, kwargs)
    shared = draws.default_generator(device)
    with _seeding:
        state = _torch.generator_state(shared)
        shared.manual_seed(seed)
        try:
            return kernel(*args, **kwargs)
        finally:
            shared.set_state(state)
