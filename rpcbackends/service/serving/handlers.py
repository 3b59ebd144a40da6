"""The handler that serves a pair of callbacks, and what every handler does."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
import torch

from rpcbackends._arguments import check_positive
from rpcbackends.errors import SerializationError
from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.numerics import Gradients
from rpcbackends.service.schema import Mismatch, Schema, check_gradients
from rpcbackends.service.serializer import Packed, pack
from rpcbackends.service.serving.batching import Batcher, join_gradients
from rpcbackends.service.serving.padding import Padding
from rpcbackends.service.serving.receipts import Receipt, Sketch, unrepeatable
from rpcbackends.service.serving.request import Work, running_requests
from rpcbackends.service.structure import tensor_of


class BatchResult(NamedTuple):
    """A result for each request of a batch, and whether there is anything to undo."""

    results: list[Packed]
    has_effects: Callable[[], bool] = lambda: False


class Handler:
    """Serves a pair of callbacks.

    `forward(*args, **kwargs)` returns the output. `backward(*args, *gradients,
    **kwargs)` also gets one gradient, or None, for each tensor of that output. It
    returns one gradient or None for each tensor of the input, or just None.

    With `max_batch_size`, waiting requests are joined along dimension 0, up to that
    many rows, and each waits at most `batch_wait` seconds for company. `padding` joins
    those of different lengths. At most `concurrency` calls of the callbacks run at
    once.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        backward: Callable[..., Any] | None = None,
        *,
        schema: Schema | None = None,
        max_batch_size: int | None = None,
        batch_wait: float = 0.0,
        padding: Padding | None = None,
        concurrency: int = 1,
    ) -> None:
        if not callable(forward) or not (backward is None or callable(backward)):
            raise TypeError("forward and backward must be callable")
        if not isinstance(schema, Schema | None):
            raise TypeError(f"schema must be a Schema, not {type(schema).__name__}")
        if not isinstance(padding, Padding | None):
            raise TypeError(f"padding must be a Padding, not {type(padding).__name__}")
        check_positive(
            max_batch_size=max_batch_size,
            batch_wait=batch_wait or None,
            concurrency=concurrency,
        )
        if (batch_wait or padding) and max_batch_size is None:
            option = "batch_wait" if batch_wait else "padding"
            raise ValueError(f"{option} needs max_batch_size")
        self.schema = schema
        self.max_batch_size = max_batch_size
        self.batch_wait = batch_wait
        self.concurrency = concurrency
        self._forward = forward
        self._backward = backward
        self._batcher = Batcher(padding)
        self._id = secrets.token_bytes(8)

    @property
    def has_backward(self) -> bool:
        return self._backward is not None

    def _mark_for_batching(self, work: Work) -> None:
        if not work.is_backward:
            work.wanted = ()  # No graph is kept, so it need not keep requests apart.
        if self.max_batch_size is not None:
            self._batcher.mark(work)

    @contextlib.contextmanager
    def _serve(self, works: Sequence[Work]) -> Iterator[BatchResult]:
        """Run a batch. An exception in the block undoes what can be undone."""
        inputs = self._batcher.join(works)
        args, kwargs = inputs.value()
        if works[0].is_backward:
            assert self._backward is not None
            for work in works:
                self._require_same_forward(work)
            # A device has one autograd thread, and a client in this process may be
            # holding it while it waits for a server that waits for us.
            with torch.autograd.set_multithreading_enabled(False):
                returned = self._backward(*args, *join_gradients(works), **kwargs)
            output = pack_gradients(_as_gradients(returned, inputs), inputs)
        else:
            with torch.no_grad():
                output = pack_output(self._forward(*args, **kwargs))
        results = [part.of(output) for part in self._batcher.slices(works, output)]
        for work, result in zip(works, results, strict=True):
            if work.expects_backward and self.has_backward:
                work.receipt = Receipt(self._id, Sketch.of(result.tensors)).encode()
        yield BatchResult(results)

    def _require_same_forward(self, work: Work) -> None:
        """Refuse the Backward of another handler's Forward, if the outputs differ."""
        if not work.header.receipt:
            return
        if (receipt := Receipt.decode(work.header.receipt)).origin == self._id:
            return
        copies = [tensor.detach().clone() for tensor in work.inputs.tensors]
        args, kwargs = work.inputs.holding(copies).value()
        token = running_requests.set((replace(work.request, method="forward"),))
        try:
            with torch.no_grad():
                output = pack_output(self._forward(*args, **kwargs))
        finally:
            running_requests.reset(token)
        if not receipt.output.fits(output.tensors):
            raise unrepeatable("the handler gives another output")


def _as_gradients(returned: Any, inputs: Packed) -> Gradients:
    if returned is None:
        return [None] * len(inputs.tensors)
    listed = returned if isinstance(returned, list | tuple) else [returned]
    return [tensor_of(g) if isinstance(g, numpy.ndarray) else g for g in listed]


def pack_output(output: Any) -> Packed:
    if output is None:
        raise ServiceError(ReturnCode.EMPTY_RESPONSE, "the handler returned None")
    try:
        return pack(output, name="output")
    except SerializationError as error:
        raise ServiceError(ReturnCode.RESPONSE_SERIALIZATION, str(error)) from error


def pack_gradients(gradients: Gradients, inputs: Packed) -> Packed:
    try:
        check_gradients(gradients, inputs.tensors)
    except Mismatch as error:
        raise ServiceError(ReturnCode.RESPONSE_SHAPE, str(error)) from error
    return pack(
        [g.to_dense() if g is not None and g.is_sparse else g for g in gradients]
    )
