"""Keeps the collectives of sharded modules in one order on all of their workers.

Two calls that reached the workers in different orders would deadlock, or mix their
tensors. So calls that share a worker run one at a time, in the order asked for. An
autograd context that has recorded one becomes the holder: it keeps all sharded modules
to itself until it is released, since its backward pass will use their groups too.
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


class _ShardedCall:
    """A queued call. It will run on a pool thread, in its caller's context and modes.

    `records` says that it adds to the context's graph.
    """

    def __init__(
        self, workers: frozenset[int], records: bool, work: Callable[[], Any]
    ) -> None:
        self.workers = workers
        self.context = current_context()
        self.records = records and self.context is not None and torch.is_grad_enabled()
        self.work = functools.partial(Modes.of_this_thread().run, work)
        self.agent = current_agent()
        self.future = self.agent.new_future()
        self.is_running = False
        self.timer: Timer | None = None


class CollectiveOrder:
    """The process's queue of calls to sharded modules. Any thread may add one.

    A waiting call holds no thread, since the running ones need the pool for their
    replies.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: list[_ShardedCall] = []
        self._holder: Context | None = None
        self._ended = 0

    def run(
        self, workers: frozenset[int], records: bool, work: Callable[[], Any]
    ) -> Any:
        """Queue `work` and wait. Ctrl-C ends the wait, not a collective halfway."""
        result = self.start(workers, records, work).wait()
        catch_up_streams()
        return result

    @shielded
    def start(
        self, workers: frozenset[int], records: bool, work: Callable[[], Any]
    ) -> Future[Any]:
        call = _ShardedCall(workers, records, work)
        if active_run.get() is not None or (call.context and call.context.passes):
            raise RuntimeError(
                "A sharded module cannot be called during a backward pass of its "
                "context, as by a checkpoint around it: its workers' collectives would "
                "come in different orders. Put the checkpoint inside the module"
            )
        publish_streams()
        with self._lock:
            self._queue.append(call)
            if call.context is not None:
                call.context.sharded_calls.add(call)
        self._advance()
        self._arm_timeout(call)
        return call.future

    def _advance(self) -> None:
        """Start every call whose workers are free."""
        with self._lock:
            holder = self._holder
            starting = list(self._choose())
            new_holder = None if self._holder is holder else self._holder
        for call in starting:
            call.agent.callbacks.submit(self._run, call)
        if new_holder is not None:
            new_holder.when_released(self._release_holder)

    def _choose(self) -> Iterator[_ShardedCall]:
        busy = {w for call in self._queue if call.is_running for w in call.workers}
        ahead: set[Context | None] = set()
        for call in self._queue:
            if self._holder is not None and call.context is not self._holder:
                continue
            ahead.add(call.context)
            # A context becomes the holder only after others' earlier calls have ended.
            must_wait = self._holder is None and call.records and len(ahead) > 1
            if not (call.is_running or must_wait) and busy.isdisjoint(call.workers):
                call.is_running = True
                if call.records:
                    self._holder = call.context
                yield call
            busy |= call.workers

    def _run(self, call: _ShardedCall) -> None:
        try:
            try:
                with Within(call.context):
                    result = call.work()
            finally:
                with self._lock:
                    self._remove(call)
                    self._ended += 1
                self._advance()
        except BaseException as error:
            call.future.set_exception(error)
        else:
            call.future.set_result(result)

    def _remove(self, call: _ShardedCall) -> None:
        self._queue.remove(call)
        if call.timer is not None:
            call.timer.cancel()
        if call.context is not None:
            call.context.sharded_calls.discard(call)

    def _release_holder(self) -> None:
        with self._lock:
            self._holder = None
            self._ended += 1
        self._advance()

    def _arm_timeout(self, call: _ShardedCall) -> None:
        timeout = call.agent.options.rpc_timeout
        with self._lock:
            if not call.is_running and 0 < timeout < math.inf:
                check = functools.partial(self._check_timeout, call, self._ended)
                call.timer = call.agent.timers.call_later(timeout, check)

    def _check_timeout(self, call: _ShardedCall, ended: int) -> None:
        """Time out only if no call has ended meanwhile: a long queue is no fault."""
        with self._lock:
            is_held = self._holder not in (None, call.context)
            if is_stuck := not call.is_running and ended == self._ended:
                self._remove(call)
        if not is_stuck:
            return self._arm_timeout(call)
        obstacle = "another context to end" if is_held else "an earlier call"
        error = functools.partial(
            RpcTimeoutError,
            f"A call of a sharded module timed out after "
            f"{call.agent.options.rpc_timeout:g} s, waiting for {obstacle}. Such "
            "modules serve one call, and one context, at a time",
        )
        call.agent.callbacks.submit(call.future.settle, None, error)
        self._advance()


collective_order = CollectiveOrder()
on_fork(in_child=collective_order.__init__)  # type: ignore[misc]
