"""The handler that serves a pair of callbacks, and what every handler does."""

import contextlib
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
import torch

from rpcbackends._arguments import check_positive
from rpcbackends.errors import SerializationError
from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.numerics import Gradients
from rpcbackends.service.schema import Mismatch, Schema, check_gradients
from rpcbackends.service.serializer import Packed, cloned, pack
from rpcbackends.service.serving.batching import Batcher, join_gradients
from rpcbackends.service.serving.independence import IndependenceCheck
from rpcbackends.service.serving.modes import RefusingTraining
from rpcbackends.service.serving.padding import Padding
from rpcbackends.service.serving.receipts import Receipt, Sketch, unrepeatable
from rpcbackends.service.serving.request import Work, running_requests
from rpcbackends.service.structure import tensor_of


class BatchResult(NamedTuple):
    """A result for each request of a batch, and whether there is anything to undo."""

    results: list[Packed]
    has_effects: Callable[[], bool] = lambda: False


class Handler:
    """Serves a forward function, and optionally a backward function.

    The caller sees the type and text of an exception, but no traceback. Raise a
    `ServiceError` to choose the code. If the handler was replaced since a Backward's
    Forward, or the server restarted, `forward` runs again first, and the Backward fails
    with `STALE` if the output differs.

    `Request.evaluation` says that the caller is in evaluation mode. If `forward` then
    runs torch's dropout, attention dropout or batch normalization in training mode, the
    call fails with `NOT_IMPLEMENTED`. Scripted code escapes that check, so serve a
    scripted module itself.

    Args:
        forward: Called as `forward(*args, **kwargs)`, and returns the output.
        backward: Called as `backward(*args, *gradients, **kwargs)`, with a gradient or
            None for each tensor of the output. It returns a gradient or None for each
            tensor of the input, or just None.
        schema: What the handler takes and returns.
        max_batch_size: Join waiting requests that differ only in dimension 0, up to
            this many rows. A batch that fails is halved and run again, so that a bad
            request fails alone. The functions must therefore be safe to repeat.
        batch_wait: The most seconds that a request waits for others, from its arrival.
            It never waits for more than half of its timeout.
        padding: Join Forwards of different lengths too. Without it, each length has
            batches of its own, and all wait at the same time.
        check_batches: Check that each request in a batch gets what it would get alone.
            Before the first batch of each shape and mode, and every hundredth,
            `forward` runs 5 to 8 more times, or a few more with dropout: on the batch,
            with other callers' rows overwritten, and on single requests. If the outputs
            differ, as with batch normalization in training mode, such requests run one
            by one from then on, and a warning is logged. The check tries the inputs at
            hand, so mixing that only rare inputs cause can pass. Turn it off for a
            `forward` that has side effects, or draws from NumPy's generator.
        concurrency: How many calls of the functions may run at once.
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
        check_batches: bool = True,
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
        self._independence = IndependenceCheck(self._batcher) if check_batches else None
        self._id = secrets.token_bytes(8)

    @property
    def has_backward(self) -> bool:
        """Whether the handler answers Backwards."""
        return self._backward is not None

    def _may_learn(self) -> bool:
        """Say whether one caller's request may change what later ones get."""
        return self.has_backward

    def _mark_for_batching(self, work: Work) -> None:
        if not work.is_backward:
            work.wanted = ()  # No graph is kept, so this must not split batches.
        if self.max_batch_size is not None:
            self._batcher.mark(work)

    @contextlib.contextmanager
    def _serve(self, works: Sequence[Work]) -> Iterator[BatchResult]:
        """Run a batch. An exception in the block undoes what can be undone."""
        self._check_batch(works)
        inputs = self._batcher.join(works)
        if works[0].is_backward:
            assert self._backward is not None
            args, kwargs = inputs.value()
            for work in works:
                self._require_same_forward(work)
            # A device has one autograd thread, and a client in this process may be
            # holding it while it waits for a server that waits for us.
            with torch.autograd.set_multithreading_enabled(False):
                returned = self._backward(*args, *join_gradients(works), **kwargs)
            output = pack_gradients(_as_gradients(returned, inputs), inputs)
        else:
            output = self._call_forward(inputs, works[0].request.evaluation)
        results = [part.of(output) for part in self._batcher.slices(works, output)]
        for work, result in zip(works, results, strict=True):
            if work.expects_backward and self.has_backward:
                work.receipt = Receipt(self._id, Sketch.of(result.tensors)).encode()
        yield BatchResult(results)

    def _call_forward(self, inputs: Packed, is_evaluation: bool) -> Packed:
        args, kwargs = inputs.value()
        mode = RefusingTraining() if is_evaluation else contextlib.nullcontext()
        with torch.no_grad(), mode:
            output = self._forward(*args, **kwargs)
        return pack_output(output)

    def _check_batch(self, works: Sequence[Work], modes: Iterable[bool] = ()) -> None:
        """Raise Unbatchable if these requests would affect each other."""
        if len(works) > 1 and self._independence is not None:
            self._independence.require(works, tuple(modes), self._rehearse)

    def _rehearse(self, works: Sequence[Work], inputs: Packed) -> Packed:
        """Run a Forward whose output goes to nobody, and leave `inputs` as they are."""
        requests = tuple(replace(work.request, method="forward") for work in works)
        token = running_requests.set(requests)
        try:
            with torch.no_grad():
                return self._run_aside(cloned(inputs), requests[0].evaluation)
        finally:
            running_requests.reset(token)

    def _run_aside(self, inputs: Packed, is_evaluation: bool) -> Packed:
        """Return an output of its own, and undo what can be undone."""
        return cloned(self._call_forward(inputs, is_evaluation))

    def _require_same_forward(self, work: Work) -> None:
        """Refuse the Backward of another handler's Forward, if the outputs differ."""
        if not work.header.receipt:
            return
        if (receipt := Receipt.decode(work.header.receipt)).origin == self._id:
            return
        if not receipt.output.fits(self._rehearse([work], work.inputs).tensors):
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
