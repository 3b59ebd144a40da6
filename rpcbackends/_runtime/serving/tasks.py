"""Runs a job's coroutine as a task, which is cancelled when the call is."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from rpcbackends._runtime.job_states import PAUSE, REQUEUE
from rpcbackends._runtime.jobs import Job, Suspended
from rpcbackends._runtime.loops import on_this_loop, start_task
from rpcbackends._runtime.serving.job_table import JobTable
from rpcbackends.errors import RpcCancelledError

Drive = Callable[[Job, Any], Awaitable[Any]]  # runs a job's suspended body to its end


async def await_coroutine(jobs: JobTable, job: Job, coroutine: Awaitable[Any]) -> Any:
    # From here on it may be awaiting anything, and holds no thread while it does.
    jobs.advance(job, PAUSE)
    return await coroutine


def run_as_task(jobs: JobTable, job: Job, suspended: Suspended, drive: Drive) -> None:
    """Queue a job for its runner's event loop.

    Calling an `async def` runs none of its code. So the job counts as queued again, and
    can be dropped, until its task's first step. A plain function that returns a
    coroutine may have done work already, so its job stays started.
    """
    _, context, modes, has_run = job.suspended = suspended

    def start(job: Job) -> None:
        job.task = start_task(_main(jobs, job, drive), context, modes)

    if not has_run and not jobs.advance(job, REQUEUE):
        raise job.unwanted_error()
    job.runner.enqueue_on_loop(job, start)


async def _main(jobs: JobTable, job: Job, drive: Drive) -> None:
    try:
        jobs.start(job)
        assert job.suspended is not None
        running, job.suspended = drive(job, job.suspended.body), None
        job.when_cancelled(_main, on_this_loop(functools.partial(_cancel_task, job)))
        result = await running
    except asyncio.CancelledError:
        if job.is_cancelled:
            jobs.fail(job, job.cancelled_error())
        else:
            why = f"the task of {job.function} was cancelled after it had started"
            jobs.fail(job, RpcCancelledError(f"{why}, by its own worker"))
    except BaseException as error:
        jobs.fail(job, error)
    else:
        jobs.succeed(job, result)
    finally:
        job.task = None


def _cancel_task(job: Job) -> None:
    if job.task is not None:
        job.knows_of_cancel = True
        job.task.cancel()
