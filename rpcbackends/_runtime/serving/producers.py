"""The callee's side of streams: runs a generator only while its consumer keeps up.

A generator can leave any state on its thread: torch's modes, a lock, a database
connection. Nothing could carry all that to another thread, so a paused generator keeps
the thread that it is on, though not its slot in the pool. An async generator is a task
like any other.
"""

import asyncio
import functools
import math
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from types import CoroutineType
from typing import Any

from rpcbackends._group.peer import TO_START
from rpcbackends._protocol.messages import (
    STREAM_LEASE_SECONDS,
    WINDOW_BYTES,
    WINDOW_ITEMS,
    StreamAck,
)
from rpcbackends._runtime.job_states import PAUSE, RESUME
from rpcbackends._runtime.jobs import Job, Suspended
from rpcbackends._runtime.loops import is_on_a_loop, until_done
from rpcbackends._runtime.serving.job_table import JobTable
from rpcbackends._runtime.serving.replies import Replies
from rpcbackends._runtime.serving.tasks import run_as_task
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.outcome import Outcome

_END = object()


class Producers:
    """Sends the items of streams, in order. A stream's state is kept on its job."""

    def __init__(self, jobs: JobTable, replies: Replies, callbacks: Executor) -> None:
        self._jobs = jobs
        self._replies = replies
        self._callbacks = callbacks

    def run(self, job: Job, suspended: Suspended) -> None:
        """Stream what a job's function returned. Raises the error to fail it with."""
        body, context, modes, _ = suspended
        if isinstance(body, AsyncIterable):
            run_as_task(self._jobs, job, suspended, self._produce_async)
        elif not isinstance(body, Iterable):
            if isinstance(body, CoroutineType):
                body.close()
            raise TypeError(
                f"{job.function} cannot be streamed, since it does not yield: it "
                f"returned {type(body).__name__}"
            )
        elif is_on_a_loop():  # an actor's, whose other tasks must go on during a pause
            self.run(job, suspended._replace(body=_as_async(body)))
        else:
            context.run(modes.run, self._produce, job, body)
            self._jobs.succeed(job, None)

    def on_ack(self, job: Job, ack: StreamAck) -> None:
        """Note what the consumer has read. Reader threads call this."""
        job.ack = ack
        lease = math.inf if ack.is_waiting else STREAM_LEASE_SECONDS
        self._jobs.set_deadline(job, time.monotonic() + lease)
        _wake(job)

    def _produce(self, job: Job, items: Iterable[Any]) -> None:
        iterator = iter(items)
        try:
            while True:
                if (pause := self._pause_if_due(job)) is not None:
                    pause.wait()
                elif (item := next(iterator, _END)) is _END:
                    return
                else:
                    self._replies.send_item(job, item)
        finally:
            _close(iterator)

    async def _produce_async(self, job: Job, items: AsyncIterable[Any]) -> None:
        iterator = aiter(items)
        try:
            while True:
                if (pause := self._pause_if_due(job)) is not None:
                    await until_done(pause)
                elif (item := await anext(iterator, _END)) is _END:
                    return
                else:
                    self._replies.send_item(job, item)
                    if not job.items_sent % WINDOW_ITEMS:
                        await asyncio.sleep(0)  # it may never await anything itself
        finally:
            # Hide the task, so that a cancel does not interrupt the cleaning up.
            job.task, task = None, job.task
            if hasattr(iterator, "aclose"):
                await iterator.aclose()
            del task

    def _pause_if_due(self, job: Job) -> Outcome | None:
        """Return None if the next item may be made, or else what to wait for first."""
        if job.is_cancelled:
            raise job.cancelled_error()
        if _is_window_open(job) and job.peer.has_room(TO_START):
            if job.wakeup is not None:
                job.wakeup = None
                self._jobs.advance(job, RESUME)
            return None
        self._jobs.advance(job, PAUSE)
        job.wakeup = wakeup = Outcome()
        job.when_cancelled(_wake, functools.partial(_wake, job))
        # Look again, as an ack may have come before there was a wakeup for it to set.
        if _is_window_open(job):
            job.peer.park(self._callbacks.submit, wakeup.settle)
        return wakeup


def _is_window_open(job: Job) -> bool:
    _, items, size, _ = job.ack
    return (
        job.items_sent - items < WINDOW_ITEMS and job.bytes_sent - size < WINDOW_BYTES
    )


def _wake(job: Job) -> None:
    if (wakeup := job.wakeup) is not None:
        wakeup.settle()


def _close(iterator: object) -> None:
    if hasattr(iterator, "close"):
        iterator.close()


async def _as_async(items: Iterable[Any]) -> AsyncIterator[Any]:
    iterator = iter(items)
    try:
        for item in iterator:
            yield item
    finally:
        _close(iterator)
