"""The jobs that this worker has not answered, and what follows from their transitions.

`job_states.py` says which transitions there are. Here each is made under one lock, and
everything that depends on it is brought up to date: the caller's credits, the open work
that a shutdown waits for, and whether the job leaves its runner's queue. So the same
rules hold for every kind of call.
"""

import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from rpcbackends import _torch
from rpcbackends._group.peer import TO_SEND, Peer
from rpcbackends._group.router import Router
from rpcbackends._protocol.messages import Create, Credit, Progress, RestartTimeouts
from rpcbackends._runtime.job_states import ANSWER, ANSWERED, DROP, START, Event
from rpcbackends._runtime.jobs import Job
from rpcbackends._runtime.observers import Observers
from rpcbackends._runtime.serving.replies import PackedError, Replies
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.waiting import OpenWork
from rpcbackends.observe.logs import RuntimeLogger

logger = RuntimeLogger(__name__)

_MOST_IDS = 4096  # in one message, which must stay small


class JobTable:
    """Answers each job exactly once. Any thread may use it, holding no runner's lock.

    `succeed` and `fail` run user code, as they encode. The other methods leave that to
    the callback pool, so reader threads may call them. None waits for room.
    """

    def __init__(
        self,
        router: Router,
        replies: Replies,
        observers: Observers,
        callbacks: Executor,
        work: OpenWork,
    ) -> None:
        self.unanswered: dict[tuple[Peer, int], Job] = {}  # by caller and call id
        # If set, a shutdown waits only this long for a job that is no longer wanted.
        self.cleanup_seconds: float | None = None
        self._router = router
        self._replies = replies
        self._observers = observers
        self._callbacks = callbacks
        self._work = work
        self._lock = threading.Lock()

    def add(self, job: Job) -> None:
        self._work.hold_until(job, self._open_until(job))
        self.unanswered[job.peer, job.request.call_id] = job

    def advance(self, job: Job, event: Event) -> bool:
        """Make a transition, if it is allowed, and say whether it was."""
        with self._lock:
            if job.state is ANSWERED:
                return False
            held_credits = job.holds_credits
            has_moved = job.advance(event, time.monotonic())
            # Even if it has not moved: its flags or its deadline may have changed.
            if (deadline := self._open_until(job)) != self._work.deadlines[job]:
                self._work.hold_until(job, deadline)
            if job.holds_credits is held_credits:
                return has_moved
        if not held_credits:
            job.peer.credits.reclaim(job.size)
        elif amount := job.peer.credits.release(job.size, at_once=event is DROP):
            self._router.tell(job.peer.member.incarnation, Credit(amount))
        return True

    def _open_until(self, job: Job) -> float:
        if self.cleanup_seconds is None:
            return job.open_until()
        wanted_until = job.unwanted_since
        if not job.is_stream and job.deadline < wanted_until:
            wanted_until = job.deadline
        return min(job.open_until(), wanted_until + self.cleanup_seconds)

    def start(self, job: Job) -> None:
        """Let a job's code run on this thread, or raise the error to fail it with."""
        if not self.advance(job, START):
            raise job.unwanted_error()
        job.runner.on_started(job)

    # News of the caller

    def cancel(self, job: Job, reason: str) -> None:
        """Drop a job that is queued, or else let its code know."""
        if not job.is_cancelled:
            job.unwanted_since = time.monotonic()
            job.cancel_reason, job.is_cancelled = reason, True
        if not self._drop_if_unwanted(job):
            self._callbacks.submit(job.pass_on_cancel)

    def time_out(self, job: Job) -> Progress:
        job.is_timed_out, job.unwanted_since = True, time.monotonic()
        if job.is_stream:
            self.cancel(job, "by its caller's timeout")
        else:
            self._drop_if_unwanted(job)
        if job.has_started:
            return Progress.STARTED
        return Progress.DROPPED if job.expires or job.is_cancelled else Progress.QUEUED

    def abandon(self, job: Job) -> None:
        """Let a shutdown go ahead without a job that waits, as nobody waits for it."""
        job.is_abandoned = True
        self._drop_if_unwanted(job)

    def set_deadline(self, job: Job, deadline: float) -> None:
        job.deadline = deadline
        self._drop_if_unwanted(job)

    def restart_timeouts(self, jobs: list[Job]) -> None:
        """Give these jobs their whole timeouts anew, here and on their callers."""
        ids_by_caller: dict[Peer, list[int]] = {}
        for job in jobs:
            if not job.is_stream:  # whose deadline is its consumer's lease
                timeout = job.request.timeout or math.inf
                self.set_deadline(job, time.monotonic() + timeout)
            ids_by_caller.setdefault(job.peer, []).append(job.request.call_id)
        for peer, ids in ids_by_caller.items():
            for start in range(0, len(ids), _MOST_IDS):
                message = RestartTimeouts(tuple(ids[start : start + _MOST_IDS]))
                self._router.tell(peer.member.incarnation, message)

    def _drop_if_unwanted(self, job: Job) -> bool:
        if not self.advance(job, DROP):
            return False
        job.runner.withdraw(job)
        self._callbacks.submit(self._answer_dropped, job)
        return True

    def _answer_dropped(self, job: Job) -> None:
        packed = self._replies.pack(job.unwanted_error())
        self._answer(job, self._replies.send_failure, packed)

    # Answers. Only the first to be given for a job counts.

    def succeed(self, job: Job, result: Any) -> None:
        if not self.advance(job, ANSWER):
            return
        send = self._replies.send_result
        if (
            job.peer.is_behind
            and _waits_for_room(job, result)
            and (versions := _versions_if_known(result)) is not None
        ):
            # It waits uncopied, as a copy would add to what the caller is not reading.
            send = functools.partial(send, versions=versions)
            later = functools.partial(self._answer, job, send, result)
            job.peer.park(self._callbacks.submit, later)
        else:
            self._answer(job, send, result)

    def fail(self, job: Job, error: BaseException) -> None:
        self.fail_as_packed(job, self._replies.pack(error))

    def fail_as_packed(self, job: Job, packed: PackedError) -> None:
        if self.advance(job, ANSWER):
            self._answer(job, self._replies.send_failure, packed)

    def _answer(self, job: Job, send: Callable[[Job, Any], int], answer: Any) -> None:
        # First, so that a caller who has its answer finds the callee done.
        self.unanswered.pop((job.peer, job.request.call_id), None)
        sent = 0
        try:
            sent = send(job, answer)
        except BaseException as error:
            logger.failure(f"{job.function} could not be answered", error)
        try:
            self._observers.call_ended(
                "incoming",
                job.peer.member,
                job.request.call_id,
                job.request.function,
                job.arrived,
                job.failed,
                sent,
                job.size,
            )
            for hook in job.hooks.values():
                hook.finish()
            if job.suspended is not None:  # a coroutine that never ran
                getattr(job.suspended.body, "close", tuple)()
        except Exception as error:
            logger.failure(f"cleaning up after {job.function} failed", error)
        finally:
            # A task that the job began may outlive it, and must not keep these.
            job.payload = job.value = job.actor = job.suspended = None
            job.runner.release(job)
            if job.is_cancelled:
                job.pass_on_cancel()
            job.knows_of_cancel = True
            job.on_cancel.clear()
            self._work.end(job)


def _versions_if_known(result: Any) -> list[int] | None:
    """Return None for a result that cannot be walked, such as a list inside itself."""
    try:
        return _torch.tensor_versions(result)
    except Exception:
        return None


def _waits_for_room(job: Job, result: Any) -> bool:
    """Say whether a result is to be kept until its caller has read earlier ones."""
    if result is None or type(job.request) is Create:  # the reply is tiny
        return False
    if job.options.actor is not None:  # the actor's next call could change it
        return False
    return not job.peer.has_room(TO_SEND)
