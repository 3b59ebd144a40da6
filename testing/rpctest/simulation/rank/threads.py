"""Puts `threading.Thread` under the scheduler, in ways that suit any Python."""

import _thread
import functools
import os
import sys
import threading
from typing import Any

from rpctest.simulation.choices import Point
from rpctest.simulation.rank.entropy import serial_hash
from rpctest.simulation.rank.locks import Lock
from rpctest.simulation.rank.scheduler import Task, Waiters, here, required
from rpctest.simulation.rank.sites import NOWHERE, Zone, nearest, show, site_of
from rpctest.simulation.rank.tracing import trace_thread

_Thread: Any = threading.Thread
_start, _bootstrap = _Thread.start, _Thread._bootstrap
_join, _is_alive = _Thread.join, _Thread.is_alive


def start(self: Any) -> None:
    if (scheduler := here()) is None or hasattr(self, "_simulated"):
        _start(self)
        return
    task = scheduler.new_task(self.name)
    frame = nearest(sys._getframe(), Zone.TESTS, Zone.RUNTIME)
    scheduler.admit(task, site_of(frame, Point.WAKE) if frame else NOWHERE)
    self._simulated = task, Waiters()
    try:
        _start(self)
    except (RuntimeError, MemoryError):
        if not task.ident:
            scheduler.withdraw(task)
            del self._simulated
        raise


def bootstrap(self: Any) -> None:
    if not hasattr(self, "_simulated"):
        _bootstrap(self)
        return
    scheduler = required()
    task, joiners = self._simulated
    scheduler.enter(task)
    trace_thread(getattr(self, "_target", None))
    try:
        _bootstrap(self)
    finally:
        sys.settrace(None)
        joiners.wake_all()
        scheduler.leave(functools.partial(_join, self))


def join(self: Any, timeout: float | None = None) -> None:
    if (scheduler := here()) is None or self is threading.current_thread():
        _join(self, timeout)
    elif self is threading.main_thread():
        Waiters().wait_for(bool, timeout, scheduler.main)
    elif hasattr(self, "_simulated"):
        task, joiners = self._simulated
        joiners.wait_for(lambda: task.is_done, timeout, task)
    else:
        _join(self, timeout)


def is_alive(self: Any) -> bool:
    if hasattr(self, "_simulated"):
        return self._started.is_set() and not self._simulated[0].is_done
    return _is_alive(self)


def install() -> None:
    _Thread.start, _Thread._bootstrap = start, bootstrap
    _Thread.join, _Thread.is_alive = join, is_alive
    _Thread.__hash__ = serial_hash
    os.register_at_fork(after_in_child=_keep_own_locks_real)


def _keep_own_locks_real() -> None:
    """A fork renews them, and no switch may fall within a thread's start."""
    vars(threading).update(
        _active_limbo_lock=_thread.RLock(), _shutdown_locks_lock=_thread.allocate_lock()
    )


def describe_waits() -> list[str]:
    """Say who waits for whom, in words that can follow "rank 0"."""
    frames = sys._current_frames()
    lines = []
    for task in required().tasks.values():
        frame = nearest(frames.get(task.ident), Zone.TESTS)
        what = _describe(task.awaited, task)
        is_locked_out = isinstance(task.awaited, Lock) and task.awaited.is_owned
        if frame is None and is_locked_out:
            frame = nearest(frames.get(task.ident), Zone.RUNTIME)
        if frame and what:
            where = show(site_of(frame, Point.WAKE))
            lines.append(f"has {_name(task)} waiting in {where}{what}".rstrip())
    return lines


def _name(task: Task) -> str:
    """The threads of a pool share a name."""
    others = (other for other in required().tasks.values() if other is not task)
    is_shared = any(other.name == task.name for other in others)
    return f"{task.name} #{task.number}" if is_shared else task.name


def _describe(awaited: object, waiter: Task) -> str:
    match awaited:
        case Task():
            return f" for {_name(awaited)} to end"
        case Lock(holder=Task() as holder) if awaited.is_owned or holder is not waiter:
            ended = ", which has ended" * holder.is_done
            return f" for a lock held by {_name(holder)}{ended}"
        case Lock():
            return " "
        case str():
            return f" for {awaited}"
    return ""
