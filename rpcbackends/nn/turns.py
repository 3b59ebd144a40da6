"""Keeps the collectives of sharded modules in one order on all of their workers.

Calls to one worker run one at a time, in the order asked for. A context that has
recorded one keeps all such modules to itself until it is released, since its backward
pass will use their groups too.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from rpcbackends.autograd.running import active_run
from rpcbackends.autograd.scope import Within, current_context
from rpcbackends.autograd.state import Context
from rpcbackends.core.current import current_agent
from rpcbackends.core.futures import Future
from rpcbackends.core.modes import Modes
from rpcbackends.errors import RpcTimeoutError
from rpcbackends.scheduling.signals import shielded
from rpcbackends.scheduling.waiting import Notifier
from rpcbackends.wire.streams import catch_up_streams, publish_streams


class _Turn:
    def __init__(self, workers: frozenset[int], records: bool) -> None:
        self.workers = workers
        self.context = current_context()
        self.records = records and self.context is not None and torch.is_grad_enabled()
        self.is_running = False


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = Notifier()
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
        """Queue work, which runs on another thread in this one's context and modes."""
        turn, agent, modes = (
            _Turn(workers, records),
            current_agent(),
            Modes.of_this_thread(),
        )
        if active_run.get() is not None or (turn.context and turn.context.passes):
            raise RuntimeError(
                "A sharded module cannot be called during a backward pass of its "
                "context, as by a checkpoint around it: its workers' collectives would "
                "come in different orders. Put the checkpoint inside the module"
            )
        future: Future[Any] = Future()

        def take() -> None:
            try:
                try:
                    self._wait_for(turn, agent.options.rpc_timeout or None)
                    with Within(turn.context):
                        result = modes.run(work)
                finally:
                    self._leave(turn)
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

        publish_streams()
        with self._lock:
            self._queue.append(turn)
            if turn.context is not None:
                turn.context.sharded_calls.add(turn)
        agent.callbacks.submit(take)
        return future

    def _leave(self, turn: _Turn) -> None:
        with self._lock:
            self._queue.remove(turn)
            self._ended += 1
            if turn.context is not None:
                turn.context.sharded_calls.discard(turn)
        self._changed.notify()

    def _wait_for(self, turn: _Turn, timeout: float | None) -> None:
        """Time out only if no turn ends meanwhile: a long queue is no fault."""
        ended = self._ended
        while not self._changed.wait_for(lambda: self._claim(turn), timeout):
            if ended == self._ended:
                raise RpcTimeoutError(
                    f"A call of a sharded module timed out after {timeout:g} s, "
                    f"waiting for {self._obstacle(turn)}"
                )
            ended = self._ended

    def _claim(self, turn: _Turn) -> bool:
        with self._lock:
            turn.is_running = self._may_start(turn)
            if takes_hold := turn.is_running and turn.records and self._holder is None:
                self._holder = turn.context
        if takes_hold and turn.context is not None:
            turn.context.when_released(self._let_go)
            self._changed.notify()  # its other calls no longer wait for anyone else's
        return turn.is_running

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
        with self._lock:
            self._holder = None
            self._ended += 1
        self._changed.notify()


turns = Turns()
os.register_at_fork(after_in_child=turns.__init__)  # type: ignore[misc]
