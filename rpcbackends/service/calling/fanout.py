"""Runs the calls of several legs at once, until enough of them have succeeded."""

import contextlib
import functools
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from rpcbackends.service.calling.caller import Caller
from rpcbackends.service.calling.peer import Attempt, Peer
from rpcbackends.service.calling.peer_call import Leg
from rpcbackends.service.codes import Outcome, ReturnCode, ServiceError
from rpcbackends.service.stats import Usage

Answer = tuple[Any, Outcome]


@dataclass
class Task:
    """A call that is ready to be made, or the local error that prevents it."""

    leg: Leg
    step: Callable[[Attempt, Peer], Any] | ServiceError
    is_backward: bool

    def begin(self, is_cancellable: bool) -> Attempt:
        policy, usage = self.leg.policy, Usage(self.is_backward)
        timeout = (self.is_backward and policy.backward_timeout) or policy.timeout
        return Attempt(usage, usage.started + timeout, is_cancellable)

    def run(self, caller: Caller, attempt: Attempt) -> Answer:
        endpoint, step = self.leg.endpoint, self.step
        if isinstance(step, ServiceError):
            return None, caller._record(endpoint, attempt, step.code, step.message)
        return caller._attempt(endpoint, attempt, functools.partial(step, attempt))

    def run_here(self, caller: Caller) -> Answer:
        return self.run(caller, self.begin(is_cancellable=False))

    def run_in_background(self, caller: Caller) -> "Future[Answer]":
        # Its time starts when a thread is free: it is not the peer who kept it waiting.
        return caller._submit(lambda: self.run_here(caller))


def fan_out(
    caller: Caller, tasks: Sequence[Task], quorum: int | None, grace: float
) -> list[Answer]:
    """Return every task's answer, in order.

    Those still running `grace` seconds after `quorum` have succeeded are cancelled.
    """
    if len(tasks) == 1:
        return [tasks[0].run_here(caller)]
    attempts = [task.begin(is_cancellable=True) for task in tasks]
    finished: queue.SimpleQueue[Future[Answer]] = queue.SimpleQueue()
    futures = []
    try:
        for task, attempt in zip(tasks, attempts, strict=True):
            futures.append(caller._threads.submit(_run_queued, task, caller, attempt))
            futures[-1].add_done_callback(finished.put)
        _wait_for_quorum(finished, len(tasks), quorum, grace)
    finally:
        for attempt in attempts:
            attempt.cancel()
    return [
        _cancelled(task, caller, attempt) if future.cancel() else future.result()
        for task, attempt, future in zip(tasks, attempts, futures, strict=True)
    ]


def _run_queued(task: Task, caller: Caller, attempt: Attempt) -> Answer:
    # A peer is not to blame for the time that its call waited for a thread.
    attempt.deadline += time.monotonic() - attempt.usage.started
    return task.run(caller, attempt)


def _cancelled(task: Task, caller: Caller, attempt: Attempt) -> Answer:
    code, message = ReturnCode.CANCELLED, "the quorum was met before it began"
    return None, caller._record(task.leg.endpoint, attempt, code, message)


def _wait_for_quorum(
    finished: "queue.SimpleQueue[Future[Answer]]",
    count: int,
    quorum: int | None,
    grace: float,
) -> None:
    successes = 0
    leave_at: float | None = None
    with contextlib.suppress(queue.Empty):
        for _ in range(count):
            patience = leave_at and max(leave_at - time.monotonic(), 0)
            successes += finished.get(timeout=patience).result()[1].ok
            if successes == quorum and leave_at is None:
                leave_at = time.monotonic() + grace
