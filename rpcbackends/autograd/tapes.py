"""Dispatch modes that record a function's random numbers, replay or refuse them.

A tape is the list of the draws that a checkpoint's forward made, in order. The
recomputation runs the same operators, and gives each the next draw.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from rpcbackends import _torch
from rpcbackends._torch import generator_state
from rpcbackends.autograd.draws import (
    Draw,
    Operation,
    is_tagged,
    may_draw,
    restore,
    same_state,
)


class Position(NamedTuple):
    """A place on a tape. Nested checkpoints share the tape of the outermost."""

    tape: list[Draw]
    offset: int


class RandomMode(_torch.DispatchMode):
    """Passes one thread's random operators to `run`. Only the innermost mode acts."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # compiled code stays compiled, and takes its seeds through us

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does that, at no cost for each operator

    @_torch.never_compiled
    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not may_draw(operator) or this_thread.mode is not self:
            return operator(*args, **kwargs)
        if is_tagged(operator) and any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # the subclass goes first, and we see what it runs
        operation = Operation(operator, args, kwargs)
        return self.run(operation) if operation.is_random() else operation.run()

    def position(self) -> Position:
        raise NotImplementedError

    def run(self, operation: Operation) -> Any:
        raise NotImplementedError

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer = this_thread.mode
        with _torch.on_this_thread(self):
            try:
                this_thread.mode = self
                yield
            finally:
                this_thread.mode = outer


class _ThisThread(threading.local):
    mode: RandomMode | None = None


this_thread = _ThisThread()


class Recorder(RandomMode):
    """For a checkpoint's forward. Once another thread draws, it uses fresh seeds."""

    def __init__(self) -> None:
        super().__init__()
        self._tape: list[Draw] = []
        self._is_contended = False

    def position(self) -> Position:
        return Position(self._tape, len(self._tape))

    def run(self, operation: Operation) -> Any:
        if self._is_contended and operation.takes_generator:
            draw, result = operation.record_independent()
        else:
            draw, result, is_contended = operation.record()
            self._is_contended |= is_contended
        self._tape.append(draw)
        return result


class Player(RandomMode):
    """For a recomputation: repeats the draws of a tape from a position on."""

    def __init__(self, start: Position) -> None:
        super().__init__()
        self._tape, self._offset = start
        self._was_seeded = False

    def position(self) -> Position:
        return Position(self._tape, self._offset)

    def run(self, operation: Operation) -> Any:
        if self._offset == len(self._tape):
            raise RuntimeError(
                "A checkpointed function ran more random operations in its "
                "recomputation than in its forward, so its gradients would be wrong"
            )
        draw = self._tape[self._offset]
        self._offset += 1
        shared = operation.shared
        if shared is torch.default_generator:
            self._was_seeded |= same_state(generator_state(shared), draw.before)
            return operation.repeat(draw)
        result = operation.repeat(draw)
        restore(shared, draw.after)  # for kernels that draw where no mode can see
        return result

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        state = generator_state(torch.default_generator)
        try:
            with super().active():
                yield
        finally:
            if self._was_seeded:  # by the function, which must leave no trace
                restore(torch.default_generator, state)


class DrawRefuser(RandomMode):
    """For the callee of a call in a checkpoint: it would draw anew in the backward."""

    def position(self) -> Position:
        return Position([], 0)

    def run(self, operation: Operation) -> Any:
        if not operation.is_tagged:
            draw, result, _ = operation.record()
            if draw.is_empty:
                return result
        raise RuntimeError(
            f"A remote call inside a checkpoint drew random numbers ({operation}). "
            "The recomputation would get others, and so wrong gradients. Put the "
            "checkpoint inside the remote function, not around the call"
        )
