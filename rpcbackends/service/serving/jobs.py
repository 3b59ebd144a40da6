"""A request in the queue, and how a worker thread runs one or a batch of them.

A request either takes effect and gets its reply, or changes nothing. So replies are
built inside the handler's block, where an exception still undoes its work, and are
committed under the lock by which the event loop abandons a job.
"""

import logging
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.schema import Mismatch, check_outputs
from rpcbackends.service.serializer import Packed
from rpcbackends.service.serving.handlers import Handler
from rpcbackends.service.serving.request import Request, Work, running_requests

logger = logging.getLogger(__name__)

# Decides whether a job is abandoned or its effects stand: never both.
_commit_lock = threading.Lock()


class Reply(NamedTuple):
    code: ReturnCode
    message: str
    frames: list[bytes]
    receipt: bytes


@dataclass(eq=False)
class Job:
    """One request on its way through the queue. It has no `work` until all arrives."""

    request: Request
    handler: Handler
    priority: float
    # Called on a worker thread: to build a reply, and to hand it over.
    make_reply: Callable[[Packed | ServiceError, bytes], Reply]
    deliver: Callable[[Reply], None]
    # Called on the event loop if the job loses its place.
    evict: Callable[[ServiceError], None]
    work: Work | None = None
    # When it stops waiting for other requests to join its batch.
    due: float = 0.0
    abandoned: bool = False
    committed: Reply | None = None

    def is_wanted(self) -> bool:
        return not self.abandoned and time.monotonic() < self.request.deadline

    def abandon(self) -> Reply | None:
        """Give the job up, or return its reply if it has taken effect already."""
        with _commit_lock:
            self.abandoned = True
            return self.committed


def run_jobs(jobs: Sequence[Job]) -> None:
    """Run jobs as one batch. If that fails, run each half, to fail only the bad."""
    while waiting := [(j, w) for j in jobs if (w := j.work) and j.is_wanted()]:
        first, first_work = waiting[0]
        may_join = first.handler._batcher.may_join
        batch = {job: work for job, work in waiting if may_join(first_work, work)}
        jobs = [job for job, _ in waiting if job not in batch]
        if not _try_together(batch):
            run_jobs(list(batch)[: len(batch) // 2])
            run_jobs(list(batch)[len(batch) // 2 :])


def _try_together(batch: dict[Job, Work]) -> bool:
    """Answer every job, or none and return False. A lone job is always answered."""
    try:
        replies = _run_together(batch)
    except BaseException as error:  # Even sys.exit() must not end a worker.
        if len(batch) > 1:
            logger.debug("A batch of %d failed, and is split: %r", len(batch), error)
            return False
        [job] = batch
        replies = [job.make_reply(_as_service_error(error, job.request), b"")]
    for job, reply in zip(batch, replies, strict=True):
        job.deliver(reply)
    return True


def _run_together(batch: dict[Job, Work]) -> list[Reply]:
    jobs, works = list(batch), list(batch.values())
    token = running_requests.set(tuple(job.request for job in jobs))
    try:
        with jobs[0].handler._serve(works) as run:
            # Built here, while the results are still this thread's own.
            replies = [
                job.make_reply(_checked(job.handler, work, result), work.receipt)
                for job, work, result in zip(jobs, works, run.results, strict=True)
            ]
            if (failure := _commit(jobs, replies)) and run.has_effects():
                raise failure
    finally:
        running_requests.reset(token)
    return replies


def _commit(jobs: list[Job], replies: list[Reply]) -> ServiceError | None:
    """Make the replies final if all succeed and are awaited, or else say why not."""
    with _commit_lock:
        for job, reply in zip(jobs, replies, strict=True):
            if reply.code is not ReturnCode.SUCCESS:
                return ServiceError(reply.code, reply.message)
            if not job.is_wanted():
                return ServiceError(ReturnCode.TIMEOUT, "the deadline passed")
        for job, reply in zip(jobs, replies, strict=True):
            job.committed = reply
    return None


def _checked(handler: Handler, work: Work, result: Packed) -> Packed | ServiceError:
    if handler.schema is not None and not work.is_backward:
        try:
            check_outputs(handler.schema, result.value(), work.sizes)
        except Mismatch as error:
            return ServiceError(ReturnCode.RESPONSE_SHAPE, str(error))
    return result


def _as_service_error(error: BaseException, request: Request) -> ServiceError:
    if isinstance(error, ServiceError) and error.code > ReturnCode.SUCCESS:
        return ServiceError(error.code, error.message)
    if isinstance(error, TimeoutError):
        code = ReturnCode.TIMEOUT
    elif isinstance(error, NotImplementedError):
        code = ReturnCode.NOT_IMPLEMENTED
    else:
        code = ReturnCode.HANDLER_ERROR
        logger.warning("The handler failed on %r", request, exc_info=error)
    return ServiceError(code, "".join(traceback.format_exception_only(error)).strip())
