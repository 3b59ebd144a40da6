"""The bounded priority queue, and the threads that serve it."""

import bisect
import logging
import math
import threading
import time
from collections.abc import Callable, Hashable

from rpcbackends._thread_count import follow_thread_count
from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.serving.admission import Limits
from rpcbackends.service.serving.handlers import Handler
from rpcbackends.service.serving.jobs import Job, run_jobs
from rpcbackends.service.serving.request import Work

logger = logging.getLogger(__name__)


class Scheduler:
    """Serves the highest priority first, and equal ones in their order of arrival.

    The event loop adds and removes jobs, and never waits here. Worker threads take
    them. A job takes its place before its payload arrives, so that a refusal is quick
    and memory stays bounded.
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
            bisect.insort(self._waiting, job, key=_rank)
            self._held[job] = size
            self._held_bytes += size

    def resize(self, job: Job, size: int) -> None:
        """Count what a job holds now: its decompressed tensors, or its reply."""
        with self._lock:
            if job in self._held:
                self._held_bytes += size - self._held[job]
                self._held[job] = size

    def set_work(self, job: Job, work: Work, priority: float) -> None:
        """A job's work has arrived, and with it its final priority."""
        with self._lock:
            if job.abandoned:
                return
            if priority != job.priority:
                self._waiting.remove(job)
                job.priority = priority
                bisect.insort(self._waiting, job, key=_rank)
            job.work = work
            if work.batch_key is not None:
                now = time.monotonic()
                # Half of the time that is left stays for the run.
                left = (job.request.deadline - now) / 2
                job.due = now + min(job.handler.batch_wait, left)
            self._changed.notify()

    def release(self, job: Job) -> None:
        """Forget a job. If it has not started, it never will."""
        with self._lock:
            job.abandon()
            self._held_bytes -= self._held.pop(job, 0)
            if job in self._waiting:
                self._waiting.remove(job)

    def _serve(self) -> None:
        while batch := self._next_batch():
            handler = batch[0].handler
            follow_thread_count()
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
                now, next_due = time.monotonic(), math.inf
                # No request can join a batch while the queue is full.
                is_full = len(self._waiting) >= self._limits.max_queue
                for batch in self._possible_batches():
                    if is_full or batch.is_full or batch.due <= now:
                        return self._take(batch.jobs)
                    next_due = min(next_due, batch.due)
                self._changed.wait(None if next_due == math.inf else next_due - now)
            return []

    def _possible_batches(self) -> list["_Batch"]:
        """Return the next batch of each kind that could start, best priority first."""
        batches: dict[Hashable, _Batch] = {}
        for job in self._waiting:
            handler, work = job.handler, job.work
            if work is None or self._running.get(handler, 0) >= handler.concurrency:
                continue
            kind = job if work.batch_key is None else (handler, work.batch_key)
            if (batch := batches.get(kind)) is None:
                batches[kind] = _Batch(job, work)
            else:
                batch.offer(job, work)
        return list(batches.values())

    def _take(self, jobs: list[Job]) -> list[Job]:
        for job in jobs:
            self._waiting.remove(job)
        self._running[jobs[0].handler] = self._running.get(jobs[0].handler, 0) + 1
        if self._waiting:  # Another worker must watch the clock for the rest.
            self._changed.notify()
        return jobs


def _rank(job: Job) -> float:
    return -job.priority


class _Batch:
    """Jobs that would run as one. They stay in the queue until it starts."""

    def __init__(self, first: Job, work: Work) -> None:
        self.jobs = [first]
        self.due = first.due
        self._room = (first.handler.max_batch_size or 0) - work.rows
        self.is_full = self._room <= 0

    def offer(self, job: Job, work: Work) -> None:
        if work.rows <= self._room:
            self.jobs.append(job)
            self._room -= work.rows
            self.is_full |= self._room == 0
            self.due = min(self.due, job.due)
        else:
            self.is_full = True
