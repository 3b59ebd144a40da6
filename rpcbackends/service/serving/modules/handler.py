"""`ModuleHandler`: its options, and the course of a Forward and of a Backward."""

import contextlib
import copy
import hashlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from rpcbackends._arguments import check_positive
from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.numerics import Gradients, all_finite
from rpcbackends.service.schema import Schema
from rpcbackends.service.serializer import Packed, cloned
from rpcbackends.service.serving.batching import BatchSlice, Unbatchable
from rpcbackends.service.serving.handlers import BatchResult, Handler, pack_gradients
from rpcbackends.service.serving.modes import (
    drawing_from,
    evaluating,
    generator_of,
    seeded_state,
)
from rpcbackends.service.serving.modules.forwards import (
    RecordedForward,
    call,
    device_of,
)
from rpcbackends.service.serving.modules.kept_forwards import (
    DEFAULT_MAX_KEPT_BYTES,
    KeptForwards,
)
from rpcbackends.service.serving.modules.learning import WeightUpdater, added
from rpcbackends.service.serving.modules.state import ModuleState, draws_numbers
from rpcbackends.service.serving.modules.weights import (
    OwnerLock,
    checksum,
    history_of,
    weights_of,
)
from rpcbackends.service.serving.padding import Padding
from rpcbackends.service.serving.receipts import Receipt, Sketch, unrepeatable
from rpcbackends.service.serving.request import Work


class ModuleHandler(Handler):
    """Serves a module, and lets callers train it if it has an optimizer.

    Without `optimizer` or `accumulate_gradients`, a Backward leaves the weights alone.
    If no input needs a gradient either, it does not run the module.

    **A Backward gives the gradient of the Forward that ran, or fails.** The server
    keeps the Forward's graph, so any randomness is the same. It lets go after the
    Backward, or when the caller drops its own graph, and a call under `no_grad` keeps
    nothing. Between the two calls, any of these may happen:

    - Callers take steps, or the owner updates trained weights under `lock`, or changes
      the mode or the buffers. The Backward uses the weights of its Forward, and its own
      step applies to the latest.
    - The weights get other values in any other way. The Backward fails with `STALE`.
      But a write through `.data` without the lock is noticed only if it touches one of
      32 sampled elements of the weight.
    - The graph is dropped to save memory. The module runs again, with torch's random
      numbers as they were, and the Backward is `STALE` unless the output is the same
      bit for bit.
    - The server restarts, the handler is replaced, or the Forward is forgotten to save
      memory. The module runs again, and the Backward is `STALE` unless that matches the
      Forward's receipt. A receipt travels with the reply and comes back with the
      Backward. It holds a digest of the layers, weights and unchanged buffers, the seed
      of any dropout layers, and a sample of the output, which must agree up to
      rounding. So a deterministic module with the same weights carries on across a
      restart.

    A module that uses `torch.func.grad` or its relatives fails a Backward after any
    step. Each Backward of a batched Forward goes through the whole batch's graph,
    unless they arrive together.

    **A request that fails changes nothing.** Buffers, weights, the optimizer and the
    scheduler are put back if the module or the step raises, the reply cannot be sent or
    does not fit the schema, or the deadline passes first. The same holds if NaN or
    infinity would enter them, or is in a reply to a caller with `non_finite="raise"`.
    For this, each step copies the trained weights and the optimizer's state, or with a
    sparse gradient only the rows used. The server cannot take back a call whose reply
    is lost on the way, or that only the caller's own schema refuses. Nor does it
    restore parameters that your own `forward` writes, or anything over 16 MiB that is a
    `max_norm` embedding or a buffer of a layer in evaluation mode.

    Args:
        module: The module to serve.
        optimizer: Takes one step for each Backward. A batch takes one step, on the sum
            of its gradients.
        scheduler: Takes one step after each of the optimizer's.
        max_gradient_norm: The norm to which the weights' gradients are clipped.
        accumulate_gradients: In place of a step, add to `.grad`, for the owner to
            apply.
        stochastic: Whether the module draws from a seed of its own, and leaves the
            process's generator alone. By default, one with dropout layers does so in
            training mode. True also turns batching off.
        schema: As for `Handler`.
        max_batch_size: As for `Handler`.
        batch_wait: As for `Handler`.
        padding: As for `Handler`.
        check_batches: As for `Handler`.
        max_kept_bytes: The memory for Forwards that await a Backward, by default 1 GiB.
            Half is for their graphs. The other half is for what can rebuild a graph:
            buffers, a batch's inputs, and any earlier copies of the trained weights
            beyond the first eight. The oldest Forward goes first, and the newest always
            stays.

    Attributes:
        module: The module that is served.
        lock: Hold it, in a `with` block, to read or change the module while it is
            served. Handlers that share weights share the lock. `state_dict` and
            `load_state_dict` take it themselves.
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
        padding: Padding | None = None,
        check_batches: bool = True,
        max_kept_bytes: int = DEFAULT_MAX_KEPT_BYTES,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"expected an nn.Module, not {type(module).__name__}")
        if optimizer is not None and accumulate_gradients:
            raise ValueError("give an optimizer or accumulate_gradients, not both")
        if scheduler is not None and optimizer is None:
            raise ValueError("a scheduler needs an optimizer")
        check_positive(
            max_gradient_norm=max_gradient_norm, max_kept_bytes=max_kept_bytes
        )
        super().__init__(
            module,
            schema=schema,
            max_batch_size=max_batch_size,
            batch_wait=batch_wait,
            padding=padding,
            check_batches=check_batches,
        )
        self.module = module
        self._updater = WeightUpdater(
            module, optimizer, scheduler, max_gradient_norm, accumulate_gradients
        )
        self._history = history_of(module)
        self.lock = OwnerLock(self._history, self._updater.parameters)
        self._kept = KeptForwards(max_kept_bytes)
        self._stochastic = stochastic
        self._random_layers = list(filter(draws_numbers, module.modules()))

    @property
    def has_backward(self) -> bool:
        return True

    @property
    def is_trained(self) -> bool:
        """Whether a Backward changes the weights, or their `.grad`."""
        return self._updater.optimizer is not None or self._updater.accumulates

    def _may_learn(self) -> bool:
        return self.is_trained or any(
            layer.training and getattr(layer, "track_running_stats", False)
            for layer in self.module.modules()
        )

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the module's, optimizer's and scheduler's states."""
        with self._history.lock:
            state = {name: part.state_dict() for name, part in self._parts().items()}
            if outside := self._parameters_outside():
                state["outside"] = [parameter.detach() for parameter in outside]
            if self._updater.accumulates:
                state["gradients"] = [p.grad for p in self.module.parameters()]
            return copy.deepcopy(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. A part that one side lacks is skipped."""
        with self.lock, torch.no_grad():
            for name, part in self._parts().items():
                if name in state:
                    part.load_state_dict(state[name])
            if "outside" in state and (outside := self._parameters_outside()):
                for parameter, value in zip(outside, state["outside"], strict=True):
                    parameter.copy_(value)
            if "gradients" in state and self._updater.accumulates:
                parameters = self.module.parameters()
                for p, gradient in zip(parameters, state["gradients"], strict=True):
                    p.grad = None if gradient is None else gradient.to(p)

    def _parts(self) -> dict[str, Any]:
        parts = {
            "module": self.module,
            "optimizer": self._updater.optimizer,
            "scheduler": self._updater.scheduler,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def _parameters_outside(self) -> list[torch.Tensor]:
        inside = set(map(id, self.module.parameters()))
        return [p for p in self._updater.parameters() if id(p) not in inside]

    def _mark_for_batching(self, work: Work) -> None:
        if self.max_batch_size is None or self._stochastic:
            return
        if work.is_backward:
            # Each Backward has its own graph, so their shapes need not agree.
            rows = (len(tensor) for tensor in work.inputs.tensors if tensor.ndim)
            work.batch_key, work.rows = "backward", max(next(rows, 1), 1)
        else:
            self._batcher.mark(work)

    @contextlib.contextmanager
    def _serve(self, works: Sequence[Work]) -> Iterator[BatchResult]:
        serve = self._serve_backward if works[0].is_backward else self._serve_forward
        # A Backward runs in the mode of its own Forward, which `_forward_of` finds.
        is_evaluation = works[0].request.evaluation and not works[0].is_backward
        with self._history.lock, evaluating(self.module, is_evaluation):
            for work in works:
                self._kept.forget_finished(work)
            with serve(works) as run:
                yield run

    def _run_aside(self, inputs: Packed, is_evaluation: bool) -> Packed:
        state = ModuleState(self.module)
        try:
            return cloned(call(self.module, inputs))
        finally:
            state.restore()

    def _has_gradients(self, work: Work) -> bool:
        return any(work.wanted) or bool(self._updater.parameters())

    def _awaits_backward(self, work: Work) -> bool:
        return work.expects_backward and self._has_gradients(work)

    def _new_seed(self) -> int | None:
        is_stochastic = self._stochastic
        if is_stochastic is None:
            is_stochastic = any(layer.training for layer in self._random_layers)
        return secrets.randbits(56) if is_stochastic else None

    def _generator(self) -> torch.Generator:
        return generator_of(device_of(self.module))

    def _run(
        self, works: Sequence[Work], state: ModuleState, seed: int | None
    ) -> tuple[Packed, RecordedForward | None]:
        if any(map(self._awaits_backward, works)):
            try:
                return self._record(works, state, seed)
            except RuntimeError as error:
                if "grad" not in str(error):
                    raise
                # The module needs no_grad, as for `x.numpy()`. A Backward will fail.
                state.restore()
        generator = self._generator()
        random_state = seeded_state(seed, generator)
        with torch.no_grad(), drawing_from(random_state, generator):
            return call(self.module, self._batcher.join(works)), None

    def _record(
        self, works: Sequence[Work], state: ModuleState, seed: int | None
    ) -> tuple[Packed, RecordedForward]:
        forward = RecordedForward(
            self.module,
            self._history,
            state,
            self._batcher.join(works),
            works[0].wanted,
            seeded_state(seed, self._generator()),
            is_batch=len(works) > 1,
        )
        assert forward.graph is not None
        return forward.graph.output, forward

    def _origin(self, state: ModuleState, forward: RecordedForward | None) -> bytes:
        """Digest the layers, weights and constant buffers of the latest run."""
        layers = [type(layer).__name__ for layer in self.module.modules()]
        weights = weights_of(self.module)
        versions = forward.versions if forward else self._history.versions(weights)
        checksums = [v.checksum for v in versions] + [*map(checksum, state.constants())]
        return hashlib.sha256(repr(layers).encode() + b"".join(checksums)).digest()

    @contextlib.contextmanager
    def _serve_forward(self, works: Sequence[Work]) -> Iterator[BatchResult]:
        seed = self._new_seed()
        if len(works) > 1:
            # Dropout hides some differences from the check, so it also runs without.
            for is_evaluation in {False, seed is not None}:
                with evaluating(self.module, is_evaluation):
                    self._check_batch(
                        works, [m.training for m in self.module.modules()]
                    )
        state = ModuleState(self.module)
        awaited = [self._awaits_backward(work) for work in works]
        try:
            output, forward = self._run(works, state, seed)
            slices = self._batcher.slices(works, output)
            results = [part.of(output) for part in slices]
            if any(work.expects_backward for work in works):
                origin = self._origin(state, forward)
                # A batch's seed would give one request other numbers.
                own_seed = seed if len(works) == 1 else None
                for work, result in zip(works, results, strict=True):
                    sketch = Sketch.of(result.tensors)
                    work.receipt = Receipt(origin, sketch, own_seed).encode()
            if forward is not None or state.copies:
                _contain_non_finite(works, output, state, has_graph=bool(forward))
            yield BatchResult(results, state.has_changed)
        except BaseException:
            state.restore()
            raise
        self._history.changes += bool(state.copies) and state.has_changed()
        if forward is not None:
            requests = zip(works, slices, awaited, strict=True)
            kept = [(work, part) for work, part, is_awaited in requests if is_awaited]
            trained_bytes = sum(p.nbytes for p in self._updater.parameters())
            self._kept.add(forward, kept, trained_bytes)

    @contextlib.contextmanager
    def _serve_backward(self, works: Sequence[Work]) -> Iterator[BatchResult]:
        parameters = self._updater.parameters()
        by_work, total = self._differentiate(works, parameters)
        results = list(map(pack_gradients, by_work, (work.inputs for work in works)))
        trains = any(gradient is not None for gradient in total)
        with contextlib.ExitStack() as stack:
            if trains:
                _require_finite(works, by_work)
                applied = self._updater.applied(parameters, total, self._history)
                stack.enter_context(applied)
            yield BatchResult(results, lambda: trains)
        for work in works:
            self._kept.after_backward(work)

    def _differentiate(
        self, works: Sequence[Work], parameters: list[torch.Tensor]
    ) -> tuple[list[Gradients], Gradients]:
        """Return each request's input gradients, and the sum of the weights'."""
        by_work: list[Gradients] = [[None] * len(work.wanted) for work in works]
        total: Gradients = [None] * len(parameters)
        passes: dict[RecordedForward, dict[int, BatchSlice]] = {}
        for index, work in enumerate(works):
            if self._has_gradients(work):
                forward, part = self._forward_of(work)
                if part in passes.setdefault(forward, {}).values():
                    raise Unbatchable("two Backwards of one Forward")
                passes[forward][index] = part
        for forward, slices in passes.items():
            requests = [(works[index], part) for index, part in slices.items()]
            found, of_weights = forward.differentiate(requests, parameters)
            total = list(map(added, total, of_weights))
            for index, gradients in zip(slices, found, strict=True):
                by_work[index] = gradients
        return by_work, total

    def _forward_of(self, work: Work) -> tuple[RecordedForward, BatchSlice]:
        if (kept := self._kept.find(work)) is not None:
            return kept
        receipt = Receipt.decode(work.header.receipt) if work.header.receipt else None
        if receipt is None and work.request.call_id:
            raise unrepeatable("the caller did not bring its receipt")
        with evaluating(self.module, work.request.evaluation):
            return self._repeat_forward(work, receipt)

    def _repeat_forward(
        self, work: Work, receipt: Receipt | None
    ) -> tuple[RecordedForward, BatchSlice]:
        state = ModuleState(self.module)
        seed = self._new_seed() if receipt is None else receipt.seed
        try:
            output, forward = self._record([work], state, seed)
            if receipt is not None:
                if receipt.origin != self._origin(state, forward):
                    raise unrepeatable("the module's layers or weights differ")
                if receipt.seed is None and forward.has_drawn:
                    raise unrepeatable("the module draws other random numbers")
                if not receipt.output.fits(output.tensors):
                    raise unrepeatable("the module gives another output")
        finally:
            state.restore()
        return forward, self._batcher.slices([work], output)[0]


def _contain_non_finite(
    works: Sequence[Work], output: Packed, state: ModuleState, has_graph: bool
) -> None:
    """Keep one request's NaN out of the buffers, and out of others' gradients."""
    if all_finite(output.tensors):
        if state.has_lost_finiteness():
            raise ServiceError(
                ReturnCode.NON_FINITE,
                "the inputs would have left NaN or infinity in the module's buffers",
            )
    elif len(works) > 1 and (has_graph or state.has_changed()):
        raise Unbatchable("the output holds NaN or infinity")
    elif not works[0].header.accepts_non_finite or state.has_lost_finiteness():
        # The reply still goes out, as its fate is for the caller's policy to decide.
        state.restore()


def _require_finite(works: Sequence[Work], by_work: list[Gradients]) -> None:
    for work, gradients in zip(works, by_work, strict=True):
        if not work.header.accepts_non_finite and not all_finite(gradients):
            raise ServiceError(
                ReturnCode.NON_FINITE,
                "the inputs' gradients hold NaN or infinity, so nothing was learnt",
            )
