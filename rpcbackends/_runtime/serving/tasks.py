"""Runs a job's coroutine as a task, which a cancelled call cancels."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from rpcbackends._runtime.jobs import Job, Suspended
from rpcbackends._runtime.loops import Loop
from rpcbackends.errors import RpcCancelledError


def run_as_task(
    loop: Loop,
    job: Job,
    suspended: Suspended,
    work: Callable[[], Awaitable[Any]],
    succeed: Callable[[Any], None],
    fail: Callable[[BaseException], None],
) -> None:
    def interrupt() -> None:
        if job.task is not None:
            job.knows_of_cancel = True
            job.task.cancel()

    async def main() -> None:
        # Only now: a task that is cancelled before its first step runs none of this.
        job.when_cancelled(loop, functools.partial(loop.submit, interrupt))
        try:
            result = await work()
        except asyncio.CancelledError:
            fail(RpcCancelledError(f"the task of {job.function} was cancelled"))
        except BaseException as error:
            fail(error)
        else:
            succeed(result)
        finally:
            job.task = None

    def start() -> None:
        job.task = loop.start_task(main(), suspended.context, suspended.modes)

    loop.submit(start)
