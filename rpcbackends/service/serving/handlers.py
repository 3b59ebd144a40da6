"""The two kinds of handler: a pair of callbacks, and a module."""

import contextlib
import hashlib
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.numerics import Gradients, clip, is_finite
from rpcbackends.service.options import require_positive
from rpcbackends.service.schema import Schema
from rpcbackends.service.serializer import Packed, pack
from rpcbackends.service.serving.request import current_requests


class Handler:
    """Serves a pair of callbacks.

    `forward(*args, **kwargs)` returns the output. `backward(*args, *gradients,
    **kwargs)` also gets one gradient, or None, for each tensor of that output. It
    returns one gradient or None for each tensor of the input, or just None.

    With `max_batch_size`, waiting requests are joined along dimension 0, up to that
    many rows, and a lone one waits `batch_wait` seconds for company. At most
    `concurrency` calls of the callbacks run at once.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        backward: Callable[..., Any] | None = None,
        *,
        schema: Schema | None = None,
        max_batch_size: int | None = None,
        batch_wait: float = 0.0,
        concurrency: int = 1,
    ) -> None:
        if not callable(forward) or not (backward is None or callable(backward)):
            raise TypeError("forward and backward must be callable")
        if not isinstance(schema, Schema | None):
            raise TypeError(f"schema must be a Schema, not {type(schema).__name__}")
        require_positive(
            max_batch_size=max_batch_size,
            batch_wait=batch_wait or None,
            concurrency=concurrency,
        )
        if batch_wait and max_batch_size is None:
            raise ValueError("batch_wait needs max_batch_size")
        self.schema = schema
        self.max_batch_size = max_batch_size
        self.batch_wait = batch_wait
        self.concurrency = concurrency
        self._forward = forward
        self._backward = backward

    @property
    def has_backward(self) -> bool:
        return self._backward is not None

    def _may_batch(self) -> bool:
        return self.max_batch_size is not None

    def _run_forward(self, inputs: Packed) -> Any:
        args, kwargs = inputs.value()
        with torch.no_grad():
            return self._forward(*args, **kwargs)

    def _run_backward(self, inputs: Packed, gradients: Gradients) -> Gradients:
        assert self._backward is not None
        args, kwargs = inputs.value()
        result = self._backward(*args, *gradients, **kwargs)
        if result is None:
            return [None] * len(inputs.tensors)
        return result if isinstance(result, list | tuple) else [result]


# torch's default generators are shared by the whole process.
_random_lock = threading.Lock()


class ModuleHandler(Handler):
    """Serves a module. Backward runs it again on the same inputs.

    With an `optimizer`, each Backward takes one step, then one of the `scheduler`,
    after clipping to `max_gradient_norm`. With `accumulate_gradients` it adds to
    `.grad` instead, for the owner to apply. With neither, the weights stay as they
    are. Hold `lock` to use the module while it is being served.

    A `stochastic` module is given the same random numbers in Backward as in Forward,
    and is not batched. By default that is any with dropout, in training mode.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        max_gradient_norm: float | None = None,
        accumulate_gradients: bool = False,
        stochastic: bool | None = None,
        schema: Schema | None = None,
        max_batch_size: int | None = None,
        batch_wait: float = 0.0,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"expected an nn.Module, not {type(module).__name__}")
        if optimizer is not None and accumulate_gradients:
            raise ValueError("give an optimizer or accumulate_gradients, not both")
        if scheduler is not None and optimizer is None:
            raise ValueError("a scheduler needs an optimizer")
        require_positive(max_gradient_norm=max_gradient_norm)
        super().__init__(
            module, schema=schema, max_batch_size=max_batch_size, batch_wait=batch_wait
        )
        self.module = module
        self.lock = threading.RLock()
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._max_gradient_norm = max_gradient_norm
        self._accumulate_gradients = accumulate_gradients
        self._stochastic = stochastic
        self._random_layers = [m for m in module.modules() if _draws_numbers(m)]
        self._seed_key = secrets.token_bytes(16)

    @property
    def has_backward(self) -> bool:
        return True

    def _is_stochastic(self) -> bool:
        if self._stochastic is not None:
            return self._stochastic
        return any(layer.training for layer in self._random_layers)

    def _may_batch(self) -> bool:
        return super()._may_batch() and not self._is_stochastic()

    def _run_forward(self, inputs: Packed) -> Any:
        with self.lock, torch.no_grad():
            return self._call_module(inputs, copy=False)

    def _run_backward(self, inputs: Packed, gradients: Gradients) -> Gradients:
        with self.lock, torch.enable_grad(), _buffers_kept(self.module):
            outputs = pack(self._call_module(inputs, copy=True)).tensors
            wanted = [tensor for tensor in inputs.tensors if tensor.requires_grad]
            parameters = self._trained_parameters()
            found = _differentiate(outputs, gradients, wanted + parameters)
            self._learn(parameters, found[len(wanted) :])
        by_input = iter(found)
        return [next(by_input) if t.requires_grad else None for t in inputs.tensors]

    def _call_module(self, inputs: Packed, copy: bool) -> Any:
        device = self._device()
        # Autograd would refuse a first layer that changes a leaf in place.
        tensors = [t.to(device, copy=copy and t.requires_grad) for t in inputs.tensors]
        args, kwargs = inputs.around(tensors).value()
        if not self._is_stochastic():
            return self.module(*args, **kwargs)
        request = current_requests()[0]
        seed = hashlib.sha256(
            self._seed_key + request.caller.encode() + request.call_id
        )
        with _random_lock, _seeded(int.from_bytes(seed.digest()[:7]), device):
            return self.module(*args, **kwargs)

    def _device(self) -> torch.device:
        for tensors in (self.module.parameters(), self.module.buffers()):
            for tensor in tensors:
                return tensor.device
        return torch.device("cpu")

    def _trained_parameters(self) -> list[torch.Tensor]:
        parameters: list[torch.Tensor] = []
        if self._optimizer is not None:
            parameters += [p for g in self._optimizer.param_groups for p in g["params"]]
        elif self._accumulate_gradients:
            parameters += self.module.parameters()
        return [parameter for parameter in parameters if parameter.requires_grad]

    def _learn(self, parameters: list[torch.Tensor], gradients: Gradients) -> None:
        if not all(is_finite(g) for g in gradients if g is not None):
            raise ServiceError(
                ReturnCode.NON_FINITE,
                "the weights' gradients hold NaN or infinity, so they were not used",
            )
        if all(gradient is None for gradient in gradients):
            return
        if self._max_gradient_norm is not None:
            gradients = clip(gradients, self._max_gradient_norm)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if self._optimizer is not None:
                parameter.grad = None
            if gradient is not None:
                # autograd.grad may return one tensor for several of its inputs.
                old = parameter.grad
                parameter.grad = gradient.clone() if old is None else old + gradient
        if self._optimizer is not None:
            self._optimizer.step()
            self._optimizer.zero_grad()
            if self._scheduler is not None:
                self._scheduler.step()


def _differentiate(
    outputs: Sequence[torch.Tensor], gradients: Gradients, sources: list[torch.Tensor]
) -> Gradients:
    if len(gradients) != len(outputs):
        raise ServiceError(
            ReturnCode.REQUEST_SHAPE,
            f"{len(gradients)} gradients came for {len(outputs)} output tensors",
        )
    roots, seeds = [], []
    for output, gradient in zip(outputs, gradients, strict=True):
        if gradient is None:
            continue
        if (gradient.shape, gradient.dtype) != (output.shape, output.dtype):
            raise ServiceError(
                ReturnCode.REQUEST_SHAPE,
                f"a gradient is {gradient.dtype} {list(gradient.shape)}, "
                f"but its output is {output.dtype} {list(output.shape)}",
            )
        if output.requires_grad:
            roots.append(output)
            seeds.append(gradient.to(output.device))
    if not roots or not sources:
        return [None] * len(sources)
    return torch.autograd.grad(roots, sources, seeds, allow_unused=True)


@contextlib.contextmanager
def _buffers_kept(module: nn.Module) -> Iterator[None]:
    """Keep the second run from counting twice in, say, batch norm's averages."""
    saved = [(b, b.clone()) for b in module.buffers()] if module.training else []
    try:
        yield
    finally:
        with torch.no_grad():
            for buffer, before in saved:
                buffer.copy_(before)


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    generator = torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def _draws_numbers(layer: nn.Module) -> bool:
    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return layer.p > 0
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        return layer.dropout > 0
    return isinstance(layer, nn.RReLU)
