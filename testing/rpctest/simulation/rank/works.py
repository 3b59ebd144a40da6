"""A rank's collectives in flight, and the thread that reads and writes their tensors.

torch's C++ waits for a `Work` through a virtual method, which reaches the scheduler.
It waits for a future natively, which would keep the baton for ever. Only DDP does that,
at the end of a backward pass, so a future that is taken during one is awaited first.
"""

import collections
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rpctest.messages import Finished, Problem, Verdict
from rpctest.rank.leaks import COLLECTIVES_THREAD
from rpctest.simulation import group_messages as messages
from rpctest.simulation.choices import LATENCY
from rpctest.simulation.rank import operands, reporting
from rpctest.simulation.rank.scheduler import Scheduler, Waiters, required

_ABORTED = 128 + 6  # the status of a process that SIGABRT has ended
_this_thread = threading.local()


class Work(dist.Work):
    """`install` gives `dist.Work` the methods that lead here.

    Overriding them instead would hide them from the checks, which wrap those of
    `dist.Work`.
    """

    def __init__(
        self,
        call: messages.Call,
        tensors: operands.Operands,
        result: Any,
        backend: str,
        position: int,
    ) -> None:
        super().__init__()
        self.call = call
        self.operands: operands.Operands | None = tensors
        self.returned = result
        self.backend = backend
        self.position = position  # of this rank in the group
        self.future: torch.futures.Future[Any] | None = None
        self.error: Exception | None = None
        self.source: int | None = None
        self.is_written = self.is_done = False
        self._changed = Waiters()
        self._end_event = reporting.start_event(backend, call, tensors)

    def finish(self) -> None:
        """As on gloo, the future's callbacks end before `wait` returns."""
        if self._end_event:
            self._end_event()
        try:
            if self.future is not None:
                self._settle(self.future)
        finally:
            self.is_done = True
            self._changed.wake_all()

    def _settle(self, future: torch.futures.Future[Any]) -> None:
        if self.error is None:
            future.set_result(self.returned)
        else:
            future.set_exception(self.error)

    def simulated_wait(self, timeout: timedelta = timedelta(0)) -> bool:
        __tracebackhide__ = True
        seconds = timeout.total_seconds() or None
        if not self._changed.wait_for(
            lambda: self.is_done, seconds, self.call.operation
        ):
            raise RuntimeError("Operation timed out!")
        if self.error is not None:
            raise self.error
        return True

    def simulated_get_future(self) -> torch.futures.Future[Any]:
        if self.future is None:
            self.future = torch.futures.Future()
            if self.is_written:
                self._settle(self.future)
        if getattr(_this_thread, "waits_at_once", False):
            self.simulated_wait()
        elif torch._C._current_graph_task_id() != -1:
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self.simulated_wait)
        return self.future

    def simulated_is_completed(self) -> bool:
        if not self.is_done:
            required().wait(LATENCY)  # or a loop that polls would take no time
        return self.is_done

    def simulated_is_success(self) -> bool:
        return self.error is None

    def simulated_exception(self) -> Exception | None:
        return self.error

    def simulated_result(self) -> Any:
        return self.returned

    def simulated_source_rank(self) -> int | None:
        return self.source

    simulated__source_rank = simulated_source_rank


class Flights:
    """The calls of this rank that have not ended."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._open: dict[int, Work] = {}
        # torch's C++ may wait for a work at any later time, and does not keep it alive.
        self._recent: list[Work] = []
        self._old: list[Work] = []
        self._due: collections.deque[messages.Read | messages.End] = collections.deque()
        self._changed = Waiters()
        scheduler.handlers[messages.Read] = scheduler.handlers[messages.End] = (
            self._queue
        )
        threading.Thread(
            target=self._serve, name=COLLECTIVES_THREAD, daemon=True
        ).start()

    def launch(self, work: Work) -> None:
        self._free_old_tensors()
        self._open[work.call.id] = work
        self._recent.append(work)
        if (batch := getattr(_this_thread, "batch", None)) is None:
            self._scheduler.send(messages.Launch([work.call], is_batch=False))
        else:
            batch.append(work.call)

    def _free_old_tensors(self) -> None:
        """A work that no Python code holds can only be waited for."""
        recent, self._recent = self._recent, []
        while recent:
            work = recent.pop()
            if work.is_done and sys.getrefcount(work) <= 2:  # `work`, and the argument
                work.returned = work.future = None
                self._old.append(work)
            else:
                self._recent.append(work)

    def _queue(self, message: messages.Read | messages.End) -> None:
        self._due.append(message)
        self._changed.wake_all()

    def _serve(self) -> None:
        while self._changed.wait_for(lambda: self._due):
            self._handle(self._due.popleft())

    def _handle(self, message: messages.Read | messages.End) -> None:
        if (work := self._open.get(message.call)) is None or work.operands is None:
            return
        try:
            with torch.inference_mode(
                any(t.is_inference() for t in work.operands.outputs)
            ):
                torch.set_grad_enabled(False)
                if isinstance(message, messages.Read):
                    pieces = list(map(operands.read, work.operands.inputs))
                    self._scheduler.send(messages.Input(message.call, pieces))
                    return
                if message.error is not None:
                    raise _error_of(work, message)
                operands.write(work.operands, message.pieces)
                work.source = message.source
        except RuntimeError as error:
            work.error = error.with_traceback(None)
        del self._open[message.call]
        work.operands, work.is_written = None, True
        if work.future is None:
            work.finish()
        else:  # its callbacks may wait for other calls
            name = f"{COLLECTIVES_THREAD}-callbacks"
            threading.Thread(target=work.finish, name=name, daemon=True).start()


def _error_of(work: Work, end: messages.End) -> Exception:
    """Word an error as the backend does, since programs match on its text."""
    if work.call.operation == messages.MONITORED_BARRIER and work.position:
        return RuntimeError(
            f"Rank {work.position} successfully reached monitoredBarrier, but received "
            f"errors while waiting for send/recv from rank 0: {end.error}"
        )
    if work.backend != "nccl":
        return RuntimeError(f"[simulated gloo] {end.error}")
    text = f"Watchdog caught collective operation timeout. {end.error}"
    handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
    is_blocking = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
    if end.is_timeout and handling in ("1", "3") and not is_blocking:
        scheduler = required()
        scheduler.send(Problem(Verdict.CRASHED, "call", f"NCCL ended it. {text}"))
        scheduler.send(Finished())
        scheduler.exit(_ABORTED)
    return dist.DistBackendError(text if end.is_timeout else end.error)


@contextlib.contextmanager
def as_one_batch() -> Iterator[None]:
    calls = _this_thread.batch = []
    try:
        yield
    finally:
        _this_thread.batch = None
        if calls:
            required().send(messages.Launch(calls, is_batch=True))


@contextlib.contextmanager
def _waiting_at_once() -> Iterator[None]:
    _this_thread.waits_at_once = True
    try:
        yield
    finally:
        _this_thread.waits_at_once = False


def _leading_here(name: str, native: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(native)
    def method(work: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if isinstance(work, Work):
            return getattr(work, name)(*args, **kwargs)
        return native(work, *args, **kwargs)

    return method


def install() -> None:
    for name in vars(Work):
        if (public := name.removeprefix("simulated_")) != name:
            setattr(dist.Work, public, _leading_here(name, getattr(dist.Work, public)))
    # With a static graph, DDP launches and waits in this one native call.
    reducer: Any = dist.Reducer
    reducer._delay_all_reduce = _waiting_at_once()(reducer._delay_all_reduce)
