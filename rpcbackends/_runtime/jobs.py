"""A job, which is a call as its callee sees it, and the interface of what runs jobs."""

import abc
import asyncio
import math
import time
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any, NamedTuple

from rpcbackends._group.peer import Peer
from rpcbackends._protocol.messages import (
    PLAIN_CALL,
    STREAM_LEASE_SECONDS,
    Request,
    StreamAck,
)
from rpcbackends._runtime.extensions import CallHook
from rpcbackends._runtime.job_states import JobState
from rpcbackends._runtime.modes import TaskModes
from rpcbackends._runtime.requests import Invocation, invocation_of
from rpcbackends._scheduling.outcome import Outcome
from rpcbackends._wire.values import Payload
from rpcbackends.errors import RpcCancelledError, RpcError, RpcTimeoutError

# torch's own marker, so that functions decorated by either library work here.
RETURNS_FUTURE = "_wrapped_async_rpc_function"

Step = Callable[["Job"], None]  # the next thing to do for a job, on a runner's thread


class FutureResult(NamedTuple):
    """A function returns this to have the future's value sent in its place."""

    future: Any


class Suspended(NamedTuple):
    """A coroutine or an iterable, with the state that its function was called in."""

    body: Any
    context: Context
    modes: TaskModes
    has_run: bool  # the function is a plain one, so its own code ran to make `body`


class Runner(abc.ABC):
    """Decides when a job runs, and on which thread: a pool, an event loop or an actor.

    A runner only queues and schedules. What a job does, and its state, are not its
    concern. Reader threads call these methods, so none may block or run user code.
    """

    @abc.abstractmethod
    def enqueue(self, job: "Job", step: Step) -> None:
        """Call `step(job)` on one of this runner's threads, when the job is due."""

    @abc.abstractmethod
    def enqueue_on_loop(self, job: "Job", step: Step) -> None:
        """Likewise on the runner's event loop, for a job that has made a coroutine."""

    @abc.abstractmethod
    def withdraw(self, job: "Job") -> None:
        """Forget a job that has been dropped, if it is still in the queue."""

    def on_started(self, job: "Job") -> None:
        """The job's own code is about to run, on this thread."""
        return

    def release(self, job: "Job") -> None:
        """The job needs this runner no more. It may be said twice."""
        return

    def invocation(self, job: "Job", value: Any) -> Invocation:
        """Return what the job calls, given its decoded value. On the job's thread."""
        return invocation_of(job.request, value)


class CancelScope:
    """Code whose calls are cancelled when it is: a job, or a task that one started."""

    is_cancelled = False
    # Once the code knows, the calls that it makes are its cleaning up, and run.
    knows_of_cancel = False
    on_cancel: dict[object, Callable[[], object]]
    cancelled_error: Callable[[], RpcCancelledError]

    def when_cancelled(self, key: object, callback: Callable[[], object]) -> None:
        """Call back once if it is, or later gets, cancelled."""
        self.on_cancel[key] = callback
        if self.is_cancelled and self.on_cancel.pop(key, None) is not None:
            callback()

    def pass_on_cancel(self) -> None:
        """Call back in order, so that a task is cancelled before what it awaits."""
        for key in list(self.on_cancel):
            if (callback := self.on_cancel.pop(key, None)) is not None:
                callback()


class TaskScope(CancelScope):
    """A task that a job's code has started.

    It may serve other callers too, as a shared loop does. So the job's cancel reaches
    its calls only if asyncio passes that on to the task, as `gather` does.
    """

    def __init__(self, job: "Job") -> None:
        self.on_cancel = {}
        self.cancelled_error = job.cancelled_error
        self._job = job

    def on_task_cancelled(self) -> None:
        if self._job.is_cancelled:
            self.is_cancelled = self.knows_of_cancel = True
            self.pass_on_cancel()


class Job(JobState, CancelScope):
    """One request, from its arrival to its answer.

    The job table changes its state. Its other fields belong to the thread that runs
    it, except those for cancelling and for acks, which reader threads set.
    """

    suspended: Suspended | None = None  # while its coroutine waits for the event loop
    task: "asyncio.Task[None] | None" = None  # while that runs its coroutine
    actor: Outcome | None = None  # whose method it is, and which it keeps alive
    failed = False
    unwanted_since = math.inf  # when it was cancelled, or its caller timed out

    cancel_reason = ""  # completes "was cancelled ..."

    # Of a stream.
    items_sent = bytes_sent = 0
    ack = StreamAck(0, 0, 0, False)
    wakeup: Outcome | None = None  # ends its pause

    def __init__(
        self,
        peer: Peer,
        request: Request,
        payload: Payload,
        runner: Runner,
        value: Outcome | None,
    ) -> None:
        self.peer = peer
        self.request = request
        self.options = options = request.options or PLAIN_CALL
        self.runner = runner
        self.payload: Payload | None = payload  # until it is decoded
        self.value = value  # of the RRef that it fills or reads
        self.size = payload.size
        self.hooks: dict[str, CallHook] = {}
        self.on_cancel = {}
        self.arrived = now = time.monotonic()
        streams = options.streams
        seconds = STREAM_LEASE_SECONDS if streams else request.timeout or math.inf
        must_run = not options.expires and options.actor is None
        JobState.__init__(self, now + seconds, options.expires, must_run, streams)

    @property
    def function(self) -> str:
        return self.request.function

    def cancelled_error(self) -> RpcCancelledError:
        self.knows_of_cancel = True
        when = "after it had started" if self.has_started else "before it started"
        return RpcCancelledError(
            f"{self.function} was cancelled {self.cancel_reason}, {when}"
        )

    def unwanted_error(self) -> RpcError:
        """Return the error that says why the job was not allowed to start."""
        if self.is_cancelled:
            return self.cancelled_error()
        return RpcTimeoutError(
            f"RPC ran for more than set timeout ({self.request.timeout or 0:g} s): "
            f"{self.function} timed out in the queue, and never started"
        )


# The job that this thread or task is working for.
current_job: ContextVar[Job | None] = ContextVar("current_job", default=None)
task_scope: ContextVar[TaskScope | None] = ContextVar("task_scope", default=None)


def current_scope() -> CancelScope | None:
    return task_scope.get() or current_job.get()
