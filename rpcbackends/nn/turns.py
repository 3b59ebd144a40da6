"""Keeps the collectives of sharded modules in one order on all of their workers.

Calls to one worker run one at a time, in the order asked for. A context that has
recorded one keeps all such modules to itself until it is released, since its backward
pass will use their groups too.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rpcbackends.autograd.running import active_run
from rpcbackends.autograd.scope import Within, current_context
from rpcbackends.autograd.state import Context
from rpcbackends.core.current import current_agent
from rpcbackends.core.futures import Future
from rpcbackends.errors import RpcTimeoutError
from rpcbackends.nn import modes
from rpcbackends.scheduling.executor import blocking


class _Turn:
    def __init__(self, workers: frozenset[int], records: bool) -> None:
        self.workers = workers
        self.context = current_context()
        self.records = records and self.context is not None and torch.is_grad_enabled()
        self.is_running = False


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[_Turn] = []
        self._holder: Context | None = None

    def run(
        self, workers: frozenset[int], records: bool, work: Callable[[], Any]
    ) -> Any:
        with self._taken(self._join(workers, records)):
            return work()

    def start(self, workers: frozenset[int], work: Callable[[], Any]) -> Future[Any]:
        """Queue a forward, which then runs on another thread in this one's modes."""
        future: Future[Any] = Future()
        submit, captured = current_agent().callbacks.submit, modes.capture()
        turn = self._join(workers, records=True)

        def take() -> None:
            try:
                with self._taken(turn), Within(turn.context), modes.applied(captured):
                    result = work()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

        submit(take)
        return future

    def _join(self, workers: frozenset[int], records: bool) -> _Turn:
        turn = _Turn(workers, records)
        if active_run.get() is not None or (turn.context and turn.context.passes):
            raise RuntimeError(
                "A sharded module cannot be called during a backward pass of its "
                "context, as by a checkpoint around it: its workers' collectives would "
                "come in different orders. Put the checkpoint inside the module"
            )
        with self._changed:
            self._queue.append(turn)
            if turn.context is not None:
                turn.context.sharded_calls.add(turn)
        return turn

    @contextlib.contextmanager
    def _taken(self, turn: _Turn) -> Iterator[None]:
        try:
            self._wait_for(turn)
            yield
        finally:
            with self._changed:
                self._queue.remove(turn)
                if turn.context is not None:
                    turn.context.sharded_calls.discard(turn)
                self._changed.notify_all()

    def _wait_for(self, turn: _Turn) -> None:
        timeout = min(current_agent().options.rpc_timeout, threading.TIMEOUT_MAX)
        with blocking(), self._changed:
            while not self._may_start(turn):
                if not self._changed.wait(timeout or None):
                    raise RpcTimeoutError(
                        f"A call of a sharded module timed out after {timeout:g} s, "
                        f"waiting for {self._obstacle(turn)}"
                    )
            turn.is_running = True
            if takes_hold := turn.records and self._holder is None:
                self._holder = turn.context
        if takes_hold and turn.context is not None:
            turn.context.when_released(self._let_go)

    def _may_start(self, turn: _Turn) -> bool:
        holder, earlier = self._holder, self._queue[: self._queue.index(turn)]
        if holder is not None:
            if turn.context is not holder:
                return False
            earlier = [other for other in earlier if other.context is holder]
        elif turn.records and any(e.context is not turn.context for e in earlier):
            return False
        running = [other for other in self._queue if other.is_running]
        return all(turn.workers.isdisjoint(o.workers) for o in (*earlier, *running))

    def _obstacle(self, turn: _Turn) -> str:
        if self._holder in (None, turn.context):
            return "an earlier call"
        return "the end of another context. Sharded modules serve one at a time"

    def _let_go(self) -> None:
        with self._changed:
            self._holder = None
            self._changed.notify_all()


turns = Turns()
os.register_at_fork(after_in_child=turns.__init__)  # type: ignore[misc]
