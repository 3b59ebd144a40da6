"""The runners of plain calls: a pool of threads, and an event loop."""

import functools
import threading

from rpcbackends._group.peer import TO_START
from rpcbackends._protocol.messages import Call
from rpcbackends._runtime.jobs import Job, Runner, Step
from rpcbackends._runtime.loops import Loop
from rpcbackends._scheduling.executor import Executor


class LoopRunner(Runner):
    """Runs jobs in order on an event loop, whose thread starts when first needed."""

    def __init__(self, name: str) -> None:
        self.loop: Loop | None = None
        self._name = name
        self._lock = threading.Lock()
        self._is_closed = False
        self._queue: dict[Job, Step] = {}

    def enqueue(self, job: Job, step: Step) -> None:
        with self._lock:
            if self.loop is None:
                self.loop = Loop(self._name)
                if self._is_closed:
                    self.loop.close()
        self._queue[job] = step
        self.loop.submit(self._run, job)

    enqueue_on_loop = enqueue

    def withdraw(self, job: Job) -> None:
        self._queue.pop(job, None)

    def close(self) -> list[threading.Thread]:
        """Stop the loop. Return its thread, which is now ending, if it has one."""
        with self._lock:
            self._is_closed = True
        if self.loop is None:
            return []
        self.loop.close()
        return [self.loop.thread]

    def _run(self, job: Job) -> None:
        if (step := self._queue.pop(job, None)) is not None:
            step(job)


class PoolRunner(Runner):
    """Runs plain calls on any thread of a pool, and their coroutines on one loop."""

    def __init__(self, pool: Executor, loop: LoopRunner) -> None:
        self._pool = pool
        self._loop = loop

    def enqueue(self, job: Job, step: Step) -> None:
        self._pool.submit(self._run_when_room, job, step, key=job)

    def enqueue_on_loop(self, job: Job, step: Step) -> None:
        self._loop.enqueue(job, step)

    def withdraw(self, job: Job) -> None:
        self._pool.withdraw(job)
        self._loop.withdraw(job)

    def _run_when_room(self, job: Job, step: Step) -> None:
        """Make no result for a caller that is not reading those it has been sent."""
        peer = job.peer
        if peer.is_behind and type(job.request) is Call and not peer.has_room(TO_START):
            peer.park(self._pool.submit, functools.partial(step, job))
        else:
            step(job)
