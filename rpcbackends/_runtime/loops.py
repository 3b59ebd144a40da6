"""An event loop on a thread of its own, whose tasks each keep their torch modes."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from rpcbackends._runtime.jobs import TaskScope, current_job, task_scope
from rpcbackends._runtime.modes import TaskModes
from rpcbackends._scheduling.outcome import Outcome
from rpcbackends._scheduling.threads import start_thread
from rpcbackends._scheduling.waiting import NoPool, this_thread
from rpcbackends._thread_count import follow_thread_count

_PATIENCE = 1.0  # seconds for tasks to clean up, once the loop is closed


class _Isolated(Coroutine[Any, Any, Any]):
    """A coroutine whose `no_grad`, say, does not hold for others while it awaits."""

    def __init__(
        self, coroutine: Any, modes: TaskModes, scope: TaskScope | None = None
    ) -> None:
        self._coroutine = coroutine
        self._modes = modes
        self._scope = scope

    def send(self, value: Any) -> Any:
        return self._modes.run(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        if self._scope is not None and isinstance(error[0], asyncio.CancelledError):
            self._scope.on_task_cancelled()
        return self._modes.run(self._coroutine.throw, *error)

    def close(self) -> None:
        self._modes.run(self._coroutine.close)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # what a task's repr and stack read


def _new_task(loop: Any, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
    scope = None
    if options.get("context") is None and (job := current_job.get()) is not None:
        options["context"] = context = contextvars.copy_context()
        context.run(task_scope.set, scope := TaskScope(job))
    return asyncio.Task(_Isolated(coroutine, TaskModes(), scope), loop=loop, **options)


def start_task(
    coroutine: Coroutine[Any, Any, None], context: contextvars.Context, modes: TaskModes
) -> "asyncio.Task[None]":
    """Start a task on the running loop, in the state that another thread captured."""
    follow_thread_count()
    return asyncio.Task(_Isolated(coroutine, modes), context=context)


class Loop:
    """A running event loop. Any thread may submit to it, or close it."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(_new_task)
        try:
            self.thread = start_thread(name, self._run)
        except BaseException:
            self._loop.close()
            raise

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # it has closed
            self._loop.call_soon_threadsafe(
                function, *args, context=contextvars.Context()
            )

    def close(self) -> None:
        self.submit(self._loop.stop)

    def _run(self) -> None:
        this_thread.pool = NoPool()
        loop = self._loop
        asyncio.set_event_loop(loop)
        with contextlib.closing(loop):
            while True:
                # asyncio lets these out of any task, which has recorded them by then.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()
                    break
            if tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks, timeout=_PATIENCE))
            loop.run_until_complete(loop.shutdown_asyncgens())


def is_on_a_loop() -> bool:
    return asyncio._get_running_loop() is not None


def on_this_loop(callback: Callable[..., Any]) -> Callable[..., None]:
    """Return a function by which any thread has the running loop call back."""
    loop = asyncio.get_running_loop()

    def call_soon(*args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(callback, *args)

    return call_soon


async def until_done(outcome: Outcome) -> None:
    if not outcome.done:
        finished = asyncio.Event()
        wake = on_this_loop(finished.set)
        outcome.when_done(wake)
        try:
            await finished.wait()
        finally:
            outcome.withdraw(wake)
