"""Sends requests to several peers at once, until enough of them have succeeded."""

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
from rpcbackends.service.calling.peer_call import PeerCall
from rpcbackends.service.codes import Outcome, ReturnCode, ServiceError
from rpcbackends.service.stats import Usage

Answer = tuple[Any, Outcome]


@dataclass
class ReadyRequest:
    """A Forward or Backward to send, or the local error that prevents it."""

    call: PeerCall
    step: Callable[[Attempt, Peer], Any] | ServiceError
    is_backward: bool

    def begin(self, is_cancellable: bool) -> Attempt:
        policy, usage = self.call.policy, Usage(self.is_backward)
        timeout = (self.is_backward and policy.backward_timeout) or policy.timeout
        return Attempt(usage, usage.started + timeout, is_cancellable)

    def run(self, caller: Caller, attempt: Attempt) -> Answer:
        endpoint, step = self.call.endpoint, self.step
        if isinstance(step, ServiceError):
            return None, caller._record(endpoint, attempt, step.code, step.message)
        return caller._attempt(endpoint, attempt, functools.partial(step, attempt))

    def run_here(self, caller: Caller) -> Answer:
        return self.run(caller, self.begin(is_cancellable=False))

    def run_in_background(self, caller: Caller) -> "Future[Answer]":
        # Its time starts when a thread is free: it is not the peer who kept it waiting.
        return caller._submit(lambda: self.run_here(caller))


def fan_out(
    caller: Caller, requests: Sequence[ReadyRequest], quorum: int | None, grace: float
) -> list[Answer]:
    """Return every request's answer, in order.

    Those still running `grace` seconds after `quorum` have succeeded are cancelled.
    """
    if len(requests) == 1:
        return [requests[0].run_here(caller)]
    attempts = [request.begin(is_cancellable=True) for request in requests]
    finished: queue.SimpleQueue[Future[Answer]] = queue.SimpleQueue()
    futures = []
    try:
        for request, attempt in zip(requests, attempts, strict=True):
            futures.append(
                caller._threads.submit(_run_queued, request, caller, attempt)
            )
            futures[-1].add_done_callback(finished.put)
        _wait_for_quorum(finished, len(requests), quorum, grace)
    finally:
        for attempt in attempts:
            attempt.cancel()
    return [
        _cancelled(request, caller, attempt) if future.cancel() else future.result()
        for request, attempt, future in zip(requests, attempts, futures, strict=True)
    ]


def _run_queued(request: ReadyRequest, caller: Caller, attempt: Attempt) -> Answer:
    # A peer is not to blame for the time that its call waited for a thread.
    attempt.deadline += time.monotonic() - attempt.usage.started
    return request.run(caller, attempt)


def _cancelled(request: ReadyRequest, caller: Caller, attempt: Attempt) -> Answer:
    code, message = ReturnCode.CANCELLED, "the quorum was met before it began"
    return None, caller._record(request.call.endpoint, attempt, code, message)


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
