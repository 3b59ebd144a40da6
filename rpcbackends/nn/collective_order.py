"""Keeps the collectives of sharded modules in one order on all of their workers.

Calls to one worker run one at a time, in the order asked for. A context that has
recorded one keeps all such modules to itself until it is released, since its backward
pass will use their groups too.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rpcbackends._cuda_sync import catch_up_streams, publish_streams
from rpcbackends._process import on_fork
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.futures import Future
from rpcbackends._runtime.modes import Modes
from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.timers import Timer
from rpcbackends.autograd.running import active_run
from rpcbackends.autograd.scope import Within, current_context
from rpcbackends.autograd.state import Context
from rpcbackends.errors import RpcTimeoutError


class _Turn:
    """Work that will run on another thread, in this one's context and modes."""

    def __init__(
        self, workers: frozenset[int], records: bool, work: Callable[[], Any]
    ) -> None:
        self.workers = workers
        self.context = current_context()
        self.records = records and self.context is not None and torch.is_grad_enabled()
        self.work = functools.partial(Modes.of_this_thread().run, work)
        self.agent = current_agent()
        self.future: Future[Any] = Future()
        self.is_running = False
        self.timer: Timer | None = None


class Turns:
    """A waiting turn is only data: the running ones need the pool for their replies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: list[_Turn] = []
        self._holder: Context | None = None
        self._ended = 0

    def run(
        self, workers: frozenset[int], records: bool, work: Callable[[], Any]
    ) -> Any:
        """Not on this thread, where Ctrl-C would end a turn that its workers are in."""
        result = self.start(workers, records, work).wait()
        catch_up_streams()
        return result

    @shielded
    def start(
        self, workers: frozenset[int], records: bool, work: Callable[[], Any]
    ) -> Future[Any]:
        turn = _Turn(workers, records, work)
        if active_run.get() is not None or (turn.context and turn.context.passes):
            raise RuntimeError(
                "A sharded module cannot be called during a backward pass of its "
                "context, as by a checkpoint around it: its workers' collectives would "
                "come in different orders. Put the checkpoint inside the module"
            )
        publish_streams()
        with self._lock:
            self._queue.append(turn)
            if turn.context is not None:
                turn.context.sharded_calls.add(turn)
        self._advance()
        self._watch(turn)
        return turn.future

    def _advance(self) -> None:
        """Start every turn that may."""
        with self._lock:
            holder = self._holder
            starting = list(self._choose())
            new_holder = None if self._holder is holder else self._holder
        for turn in starting:
            turn.agent.callbacks.submit(self._take, turn)
        if new_holder is not None:
            new_holder.when_released(self._let_go)

    def _choose(self) -> Iterator[_Turn]:
        busy = {w for turn in self._queue if turn.is_running for w in turn.workers}
        ahead: set[Context | None] = set()
        for turn in self._queue:
            if self._holder is not None and turn.context is not self._holder:
                continue
            ahead.add(turn.context)
            # It may not take hold while earlier calls of others are half made.
            must_wait = self._holder is None and turn.records and len(ahead) > 1
            if not (turn.is_running or must_wait) and busy.isdisjoint(turn.workers):
                turn.is_running = True
                if turn.records:
                    self._holder = turn.context
                yield turn
            busy |= turn.workers

    def _take(self, turn: _Turn) -> None:
        try:
            try:
                with Within(turn.context):
                    result = turn.work()
            finally:
                with self._lock:
                    self._remove(turn)
                    self._ended += 1
                self._advance()
        except BaseException as error:
            turn.future.set_exception(error)
        else:
            turn.future.set_result(result)

    def _remove(self, turn: _Turn) -> None:
        self._queue.remove(turn)
        if turn.timer is not None:
            turn.timer.cancel()
        if turn.context is not None:
            turn.context.sharded_calls.discard(turn)

    def _let_go(self) -> None:
        with self._lock:
            self._holder = None
            self._ended += 1
        self._advance()

    def _watch(self, turn: _Turn) -> None:
        timeout = turn.agent.options.rpc_timeout
        with self._lock:
            if not turn.is_running and 0 < timeout < math.inf:
                check = functools.partial(self._check, turn, self._ended)
                turn.timer = turn.agent.timers.call_later(timeout, check)

    def _check(self, turn: _Turn, ended: int) -> None:
        """Time out only if no turn has ended meanwhile: a long queue is no fault."""
        with self._lock:
            is_held = self._holder not in (None, turn.context)
            if is_stuck := not turn.is_running and ended == self._ended:
                self._remove(turn)
        if not is_stuck:
            return self._watch(turn)
        obstacle = "another context to end" if is_held else "an earlier call"
        error = functools.partial(
            RpcTimeoutError,
            f"A call of a sharded module timed out after "
            f"{turn.agent.options.rpc_timeout:g} s, waiting for {obstacle}. Such "
            "modules serve one call, and one context, at a time",
        )
        turn.agent.callbacks.submit(turn.future.settle, None, error)
        self._advance()


turns = Turns()
on_fork(in_child=turns.__init__)  # type: ignore[misc]
