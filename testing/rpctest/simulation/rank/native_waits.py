"""Replaces the waits that are outside Python's locks: asyncio's and torch's."""

import asyncio
import concurrent.futures
import math
import selectors
from typing import Any

from rpctest.imports import when_imported
from rpctest.simulation.rank.entropy import serial_hash
from rpctest.simulation.rank.scheduler import Task, Waiters, here, required

_RealSelector: Any = selectors.DefaultSelector


class Selector(_RealSelector):
    """Looks at its descriptors whenever the rank has nothing else to do."""

    _waiter: Task | None = None

    def select(self, timeout: float | None = None) -> Any:
        look = super().select
        if (scheduler := here()) is None:
            return look(timeout)
        if not (found := look(0)):
            task = self._waiter = scheduler.running
            scheduler.polls[task] = lambda: look(0)
            try:
                scheduler.wait(math.inf if timeout is None else max(timeout, 0))
            finally:
                self._waiter = None
                del scheduler.polls[task]
        return found or look(0)

    def wake(self) -> None:
        if self._waiter:
            required().wake(self._waiter)


class _Task(asyncio.Task[Any]):
    __hash__ = serial_hash


class _Future(asyncio.Future[Any]):
    __hash__ = serial_hash


def _take_over_asyncio() -> None:
    loop_class: Any = asyncio.selector_events.BaseSelectorEventLoop
    write_to_self = loop_class._write_to_self

    def wake(loop: Any) -> None:
        write_to_self(loop)
        if isinstance(loop._selector, Selector):
            loop._selector.wake()

    loop_class._write_to_self = wake
    loop_class.create_future = lambda loop: _Future(loop=loop)
    vars(selectors)["DefaultSelector"] = Selector
    vars(asyncio.tasks)["Task"] = _Task


def _take_over_uvloop(uvloop: Any) -> None:
    uvloop.Loop = asyncio.SelectorEventLoop


def _take_over_torch(torch: Any) -> None:
    native = torch._C.Future
    native_wait = native.wait

    def wait(future: Any) -> Any:
        if here() and not native.done(future):
            waiters = Waiters()
            native.add_done_callback(future, lambda _: waiters.wake_all())
            waiters.wait_for(lambda: native.done(future))
        return native_wait(future)

    native.wait = wait
    torch.futures.Future.__hash__ = serial_hash


def install() -> None:
    _take_over_asyncio()
    concurrent.futures.Future.__hash__ = serial_hash  # type: ignore[method-assign]
    when_imported("uvloop", _take_over_uvloop)
    when_imported("torch", _take_over_torch)
