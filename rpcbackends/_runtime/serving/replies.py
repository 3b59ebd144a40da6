"""Answers each job exactly once, and never waits for its caller to make room."""

import contextlib
import functools
import math
import time
from collections.abc import Sequence
from typing import Any

from rpcbackends import _torch
from rpcbackends._group.peer import TO_SEND, Peer
from rpcbackends._group.router import Router
from rpcbackends._protocol.messages import Create, Failure, Request, Result
from rpcbackends._runtime.jobs import Job
from rpcbackends._runtime.observers import Observers
from rpcbackends._runtime.unread import Unread, UnreadErrors
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.waiting import OpenWork
from rpcbackends._wire.failures import pack_error, unpack_error
from rpcbackends._wire.values import Encoded, Payload
from rpcbackends.errors import SerializationError, WorkerLostError
from rpcbackends.observe.logs import RuntimeLogger

logger = RuntimeLogger(__name__)

_new_tuple = tuple.__new__


class RemoteFailure(Unread):
    """The failure of a `remote` function, kept as it will be sent."""

    def __init__(self, packed: Sequence[Any], what: str) -> None:
        super().__init__(functools.partial(unpack_error, packed), what)
        self.packed = packed


class Replies:
    def __init__(
        self,
        router: Router,
        observers: Observers,
        unread: UnreadErrors,
        callbacks: Executor,
        work: OpenWork,
    ) -> None:
        self.unanswered: dict[tuple[Peer, int], Job] = {}  # by caller and call
        self._unread = unread
        self._router = router
        self._observers = observers
        self._callbacks = callbacks
        self._work = work
        self._me = str(router.myself.member)
        self._deferred: set[Job] = set()

    def owe(self, peer: Peer, request: Request, payload: Payload) -> Job:
        self.unanswered[peer, request.call_id] = job = Job(peer, request, payload)
        self._work.add(job)
        return job

    def defer(self, job: Job) -> None:
        """Note that a job awaits a future or a value, which may never come."""
        self._deferred.add(job)
        if self._work.watchers:
            self._work.changed.notify()

    def take_back(self, job: Job) -> None:
        """Note that a job is about to run, though it may have been deferred."""
        self._deferred.discard(job)
        self._work.add(job)

    def excuse_abandoned(self) -> float:
        """Let a shutdown go ahead without the deferred jobs whose callers gave up.

        Returns when the next will, if nothing else happens.
        """
        now, earliest = time.monotonic(), math.inf
        for job in list(self._deferred):
            deadline = job.started + (job.request.timeout or math.inf)
            if deadline <= now or job.peer.why_lost is not None:
                self._deferred.discard(job)
                self._work.end(job)
            else:
                earliest = min(earliest, deadline)
        return earliest

    def succeed(self, job: Job, result: Any) -> None:
        if type(job.request) is Create:
            job.value.settle(result)
            del job.value
            result = None
        if result is None and not job.hooks:
            self._answer(
                job, _new_tuple(Result, (job.request.call_id, None, job.items))
            )
            return
        # An actor's next call could change a result that waited.
        is_due = result is None or job.host is not None or not job.peer.is_behind
        if is_due or job.peer.has_room(TO_SEND):
            self._send_result(job, result)
            return
        # A copy would only add to what the caller is not reading.
        versions = _torch.tensor_versions(result)
        send = functools.partial(self._send_result, job, result, versions)
        job.peer.park(self._callbacks.submit, send)

    def fail(self, job: Job, error: BaseException) -> None:
        self.fail_as_packed(job, pack_error(error, self._me))

    def fail_as_packed(self, job: Job, packed: Sequence[Any]) -> None:
        job.failed = True
        logger.debug("%s failed: %s", job.function, packed[0])
        if type(job.request) is Create and hasattr(job, "value"):
            # The RRef exists all the same, and raises when it is read.
            failure = RemoteFailure(packed, f"{job.function} on {self._me}")
            self._unread.watch(job.value, failure)
            job.value.settle(failure=failure)
            del job.value
            self._send_result(job, None)
        else:
            self._answer(job, Failure(job.request.call_id, packed, job.items))

    def _send_result(
        self, job: Job, result: Any, versions: list[int] | None = None
    ) -> None:
        try:
            encoded, notes = Encoded(result, job.peer.allocate), None
            if versions and versions != _torch.tensor_versions(result):
                raise SerializationError(
                    f"the result of {job.function} was changed in place while it "
                    f"waited for {job.peer.member.name} to read earlier ones"
                )
            if job.hooks:
                notes = {key: h.pack(encoded.tensors) for key, h in job.hooks.items()}
        except BaseException as error:
            self.fail(job, error)
        else:
            fields = job.request.call_id, notes, job.items
            self._answer(job, _new_tuple(Result, fields), encoded)

    def _answer(
        self, job: Job, answer: Result | Failure, encoded: Encoded | None = None
    ) -> None:
        # First, so that a caller who has its answer finds the callee done.
        self.unanswered.pop((job.peer, answer.call_id), None)
        self._deferred.discard(job)
        sent = 0
        try:
            sent = self._router.send(job.peer, answer, encoded)
        except WorkerLostError:
            logger.debug("the caller of %s is gone", job.function)
        except Exception as error:
            job.failed = True
            failure = Failure(answer.call_id, pack_error(error, self._me), job.items)
            with contextlib.suppress(WorkerLostError):
                sent = self._router.send(job.peer, failure, None)
        finally:
            self._finish(job, sent)

    def _finish(self, job: Job, sent: int) -> None:
        try:
            self._observers.call_ended(
                "incoming",
                job.peer.member,
                job.request.call_id,
                job.request.function,
                job.started,
                job.failed,
                sent,
                job.size,
            )
            for hook in job.hooks.values():
                hook.finish()
        finally:
            if job.request.terms is not None:
                vars(job).pop("value", None)  # a task that it began may outlive it
                if job.host is not None:
                    job.host.release(job)
            if job.on_cancel or job.is_cancelled:
                self._stop_cancelling(job)
            self._work.end(job)

    def _stop_cancelling(self, job: Job) -> None:
        if job.is_cancelled:
            job.pass_on_cancel()
        job.knows_of_cancel = True
        job.on_cancel.clear()
