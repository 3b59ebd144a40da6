"""The bounded priority queue, and the threads that serve it."""

import bisect
import logging
import threading
import time
from collections.abc import Callable

from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.serving.handlers import Handler
from rpcbackends.service.serving.jobs import Job, Work, run_jobs
from rpcbackends.service.serving.limits import Limits

logger = logging.getLogger(__name__)


class Scheduler:
    """Serves the highest priority first, and equal ones in their order of arrival.

    A job takes its place before its payload arrives, so that a refusal is quick and
    memory stays bounded. Nothing here blocks the event loop that calls it.
    """

    def __init__(self, limits: Limits, after_batch: Callable[[], None]) -> None:
        self._limits = limits
        self._after_batch = after_batch
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._waiting: list[Job] = []
        self._held: dict[Job, int] = {}
        self._held_bytes = 0
        self._running: dict[Handler, int] = {}
        self._gathering: list[_Batch] = []
        self._closed = False
        self._threads: list[threading.Thread] = []

    @property
    def depth(self) -> int:
        return len(self._waiting)

    def start(self, workers: int) -> None:
        for index in range(workers):
            name = f"rpcbackends-service-worker-{index}"
            self._threads.append(
                threading.Thread(target=self._serve, name=name, daemon=True)
            )
            self._threads[-1].start()

    def close(self, timeout: float) -> None:
        """End the workers, waiting up to `timeout` for handlers that still run."""
        with self._lock:
            self._closed = True
            self._changed.notify_all()
            for batch in self._gathering:
                batch.filled.notify()
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def reserve(self, job: Job, size: int) -> None:
        """Give a job its place, at the cost of lower priorities if need be."""
        with self._lock:
            excess_jobs = len(self._waiting) + 1 - self._limits.max_queue
            excess_bytes = self._held_bytes + size - self._limits.max_queue_bytes
            victims = []
            for other in reversed(self._waiting):
                if (
                    max(excess_jobs, excess_bytes) <= 0
                    or other.priority >= job.priority
                ):
                    break
                victims.append(other)
                excess_jobs -= 1
                excess_bytes -= self._held[other]
            if max(excess_jobs, excess_bytes) > 0:
                raise ServiceError(ReturnCode.OVERLOADED, "the queue is full")
            for victim in victims:
                self.release(victim)
                reason = "a request of higher priority took its place in the queue"
                victim.evict(ServiceError(ReturnCode.OVERLOADED, reason))
            bisect.insort(self._waiting, job, key=lambda other: -other.priority)
            self._held[job] = size
            self._held_bytes += size

    def resize(self, job: Job, size: int) -> None:
        """Count what a job holds now: its decompressed tensors, or its reply."""
        with self._lock:
            if job in self._held:
                self._held_bytes += size - self._held[job]
                self._held[job] = size

    def announce(self, job: Job, work: Work) -> None:
        """A job's work has arrived: add it to a waiting batch, or wake a worker."""
        with self._lock:
            if job.abandoned:
                return
            job.work = work
            for batch in self._gathering:
                if batch.take(job):
                    self._waiting.remove(job)
                    if batch.is_full():
                        batch.filled.notify()
                    return
            if self._is_runnable(job):
                self._changed.notify()

    def release(self, job: Job) -> None:
        """Forget a job. If it has not started, it never will."""
        with self._lock:
            job.abandoned = True
            self._held_bytes -= self._held.pop(job, 0)
            if job in self._waiting:
                self._waiting.remove(job)

    def _is_runnable(self, job: Job) -> bool:
        has_room = self._running.get(job.handler, 0) < job.handler.concurrency
        return has_room and job.work is not None

    def _serve(self) -> None:
        while batch := self._next_batch():
            handler = batch[0].handler
            try:
                run_jobs(batch)
            except Exception:
                logger.exception("The server failed to finish a batch")
            del batch  # An idle worker must not keep tensors alive.
            with self._lock:
                self._running[handler] -= 1
                if not self._running[handler]:
                    del self._running[handler]
            self._after_batch()

    def _next_batch(self) -> list[Job]:
        with self._lock:
            while not self._closed:
                first = next(filter(self._is_runnable, self._waiting), None)
                if first is not None:
                    self._waiting.remove(first)
                    running = self._running.get(first.handler, 0)
                    self._running[first.handler] = running + 1
                    return self._gather(first)
                self._changed.wait()
            return []

    def _gather(self, first: Job) -> list[Job]:
        if first.work is None or first.work.batch_key is None:
            return [first]
        batch = _Batch(first, threading.Condition(self._lock))
        self._waiting = [job for job in self._waiting if not batch.take(job)]
        wait = min(first.handler.batch_wait, first.request.deadline - time.monotonic())
        if wait > 0:
            self._gathering.append(batch)
            batch.filled.wait_for(lambda: batch.is_full() or self._closed, wait)
            self._gathering.remove(batch)
        return batch.jobs


class _Batch:
    """Jobs that will run as one."""

    def __init__(self, first: Job, filled: threading.Condition) -> None:
        assert first.work is not None
        self.jobs = [first]
        self.filled = filled
        self._handler, self._key = first.handler, first.work.batch_key
        self._room = (first.handler.max_batch_size or 0) - first.work.rows

    def is_full(self) -> bool:
        return self._room <= 0

    def take(self, job: Job) -> bool:
        """Add a job if it fits, and say whether it did."""
        work = job.work
        if job.handler is not self._handler or work is None:
            return False
        if work.batch_key != self._key or work.rows > self._room:
            return False
        self.jobs.append(job)
        self._room -= work.rows
        return True
