"""Raises when an actor's method waits for a call to that actor which cannot start."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator

from rpcbackends._group.peer import Peer
from rpcbackends._runtime.job_states import ANSWERED, QUEUED
from rpcbackends._runtime.jobs import Job, current_job
from rpcbackends._runtime.serving.actor_runner import ActorRunner
from rpcbackends._runtime.serving.job_table import JobTable
from rpcbackends.errors import RpcError


class SelfCallGuard:
    """The `Guard` of the calls that this worker makes to one of its own actors."""

    def __init__(
        self,
        jobs: JobTable,
        myself: Peer,
        cancel_call: Callable[[int], object],
        actor: ActorRunner,
    ) -> None:
        self._unanswered = jobs.unanswered
        self._myself = myself
        self._cancel_call = cancel_call
        self._actor = actor
        self._lock = threading.Lock()
        self._awaited_by: dict[Job, Job] = {}  # by the running job that waits for it

    @contextlib.contextmanager
    def __call__(self, call_id: int, blocks: bool) -> Iterator[None]:
        waiter = current_job.get()
        awaited = self._unanswered.get((self._myself, call_id))
        if waiter is None or awaited is None or not self._actor.is_running(waiter):
            yield
            return
        # A task that a method left in the background holds none of the actor's slots.
        holds_slot = blocks or asyncio.current_task() is waiter.task
        try:
            if blocks and self._actor.needs_this_thread(awaited):
                problem = "the wait blocks the event loop that would run it: use await"
            elif holds_slot and self._takes_last_slot(waiter, awaited):
                problem = (
                    f"the actor has concurrency={self._actor.spec.concurrency}, and "
                    "waits for itself: call the method on self, or raise its "
                    "concurrency"
                )
            else:
                yield
                return
        finally:
            if holds_slot:
                self._awaited_by.pop(waiter, None)
        self._cancel_call(call_id)
        raise RpcError(
            f"deadlock: {waiter.function} waits for {awaited.function} of the same "
            f"actor, which could never start, since {problem}"
        )

    def _takes_last_slot(self, waiter: Job, awaited: Job) -> bool:
        """Note the wait, and say whether every slot now waits for a job needing one."""
        with self._lock:
            self._awaited_by[waiter] = awaited
            stuck = sum(map(self._needs_slot, list(self._awaited_by.values())))
            return stuck >= self._actor.spec.concurrency

    def _needs_slot(self, job: Job) -> bool:
        is_running = self._actor.is_running(job) and job.state is not ANSWERED
        return is_running or job.state is QUEUED
