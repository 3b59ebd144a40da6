"""Checks that a handler gives a request in a batch what it would get alone.

Batch normalization, a mean over dimension 0, or a layer that takes that dimension for
the sequence all let one caller's rows into another's output. No list of layers could
name every such handler, so this tries: it runs a waiting batch for nobody, and compares
some requests' outputs with two more runs.

1. The same batch with the others' rows overwritten. Shapes and random numbers stay, so
   only rounding may differ. This finds a dependence on others' values.
2. The request alone, unless the handler draws random numbers. Other kernels may run, so
   this comparison is loose. It finds a dependence on the batch's size, on the request's
   place in it, or on padding.

A pass is evidence and no proof, and training changes the handler. So the check is
repeated now and then, and one failure is final.
"""

import contextlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

import torch

from rpcbackends._torch import generator_state
from rpcbackends.service.numerics import computable, has_arithmetic, rounding_of
from rpcbackends.service.serializer import Packed, cloned
from rpcbackends.service.serving.batching import (
    Batcher,
    BatchSlice,
    Unbatchable,
    differ_in_length,
    form_of,
)
from rpcbackends.service.serving.modes import drawing_from
from rpcbackends.service.serving.request import Work

logger = logging.getLogger(__name__)

_CHECK_EVERY = 100
_REMEMBERED_KINDS = 4096
# Under autocast, a float32 output has the rounding of a far narrower type.
_SLACK_WITHOUT_PADDING = 0.1

Rehearse = Callable[[Sequence[Work], Packed], Packed]


class IndependenceCheck:
    """One handler's verdicts. Worker threads that race here only repeat a check."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        # For each kind of batch, how many have run; None once it has failed the check.
        self._counts: OrderedDict[Hashable, int | None] = OrderedDict()
        self._has_warned = False

    def require(
        self, works: Sequence[Work], modes: Hashable, rehearse: Rehearse
    ) -> None:
        """Raise Unbatchable unless batches of this kind keep their requests apart."""
        # Rows that are all alike hide any mixing, so they vouch for no other batch.
        kind = form_of(works[0]), modes, differ_in_length(works), _are_alike(works)
        count = self._counts.get(kind, 0)
        if count is not None:
            is_due = count % _CHECK_EVERY == 0
            count = None if is_due and self._mixes(works, rehearse) else count + 1
            if count is None or self._counts.get(kind, 0) is not None:
                self._counts[kind] = count
            if len(self._counts) > _REMEMBERED_KINDS:
                self._counts.popitem(last=False)
        if count is None:
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "Some requests to %r run one by one, since a batch gave them other "
                    "outputs. If that is harmless, pass check_batches=False.",
                    works[0].request.handler,
                )
            raise Unbatchable("the handler does not keep the rows of a batch apart")

    def _mixes(self, works: Sequence[Work], rehearse: Rehearse) -> bool:
        joined = self._batcher.join(works)
        generators = torch.default_generator, *torch.cuda.default_generators
        states = list(map(generator_state, generators))
        output = rehearse(works, joined)
        is_random = not all(map(torch.equal, states, map(generator_state, generators)))

        def run_with_same_draws(inputs: Packed) -> Packed:
            with contextlib.ExitStack() as lent:
                for state, generator in zip(states, generators, strict=True):
                    lent.enter_context(
                        drawing_from(state if is_random else None, generator)
                    )
                return rehearse(works, inputs)

        if is_random:
            output = run_with_same_draws(joined)
        slices = self._batcher.slices(works, output)
        slack = 0 if differ_in_length(works) else _SLACK_WITHOUT_PADDING
        shortest = min(range(len(works)), key=lambda index: works[index].length or 0)
        for index in sorted({0, shortest, len(works) - 1}):
            work, part = works[index], slices[index]
            among_copies = run_with_same_draws(_without_others(joined, part, work.rows))
            if not _agree(part.of(output), part.of(among_copies), 1, 0):
                return True
            if not is_random:
                alone = rehearse([work], work.inputs)
                if not _agree(part.of(output), alone, 10, slack):
                    return True
        return False


def _are_alike(works: Sequence[Work]) -> bool:
    first = works[0].inputs.tensors
    return all(all(map(torch.equal, first, work.inputs.tensors)) for work in works[1:])


def _without_others(joined: Packed, part: BatchSlice, rows: int) -> Packed:
    """Overwrite every row that is not this request's with its own first."""
    assert part.start is not None
    changed = cloned(joined)
    for tensor in changed.tensors:
        tensor[: part.start] = tensor[part.start + rows :] = tensor[part.start]
    return changed


def _agree(first: Packed, second: Packed, roundings: float, slack: float) -> bool:
    if first.structure != second.structure:
        return False
    for a, b in zip(first.tensors, second.tensors, strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        if not has_arithmetic(a.dtype):
            if not a.equal(b):
                return False
            continue
        tolerance = max(roundings * rounding_of(a.dtype), slack)
        a, b = computable(a), computable(b)
        # Not the mean, which a few masked logits of -1e9 would make huge.
        typical = a[a != 0].abs().nanmedian().nan_to_num(0, 0).item()
        if not a.allclose(b, tolerance, tolerance * typical, equal_nan=True):
            return False
    return True
