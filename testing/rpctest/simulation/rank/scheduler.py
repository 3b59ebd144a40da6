"""Runs one of a rank's threads at a time, on a virtual clock.

The threads are real, so thread-local state works, torch's included. They pass a
baton. When none can run, the last to have it ends the rank's turn.
"""

import _thread
import collections
import contextlib
import gc
import heapq
import itertools
import math
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, NoReturn

from rpctest import messages
from rpctest.control import end_as_an_orphan
from rpctest.simulation import cores, turns
from rpctest.simulation.choices import Collect, Point, Site, Switch
from rpctest.simulation.rank.sites import NOWHERE, Zone, nearest, site_of, zones
from rpctest.simulation.strategies import ThreadChoices

STEP_SECONDS = 2e-7
# After this many steps without a wait, a thread sleeps, and a rank ends its turn.
_QUANTUM = 20_000
_QUANTUM_SLEEP = 0.001
_MOST_SKIPS = 500  # of the clock in one turn
_OVERSLEEP = 1e-7  # so that rounding leaves no wait just short of its deadline

# Tracing slows the scheduler's own code. Later Pythons rewrite all code to stop it.
_TRACING_STOPS_CHEAPLY = sys.version_info < (3, 12)

_get_ident = _thread.get_ident
_exit = os._exit


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Task:
    """A thread, as the scheduler knows it."""

    def __init__(self, number: int, name: str) -> None:
        # The number in a default name counts the threads that pytest has made too.
        if name.startswith("Thread-"):
            name = f"Thread-{number} {name.partition(' ')[2]}".strip()
        self.number = number
        self.name = name
        self.thread = turns.Thread(number, name)
        self.ident = 0
        self.baton = _thread.allocate_lock()
        self.baton.acquire()
        self.is_waiting = self.is_done = False
        self.alarm: int | None = None
        self.woken_at: Site | None = None
        self.awaited: Any = None  # what it waits for without a time limit
        self.unswitchable = 0
        self.streak = 0


class Scheduler:
    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        begin: turns.Begin = self._receive()
        self.process, self.plan, core = begin
        self._stay = cores.Stay(core)
        cores.stop_preempting()
        self.switches_in_the_runtime = begin.plan.switches_in_the_runtime
        self.ambush = begin.plan.ambush
        self.now = turns.START
        self.steps = 0
        self.is_in_body = False  # of the test, rather than in its setup or teardown
        self.handlers: dict[type, Callable[[Any], object]] = {}
        self.polls: dict[Task, Callable[[], object]] = {}  # true if it should wake
        self.tasks: dict[int, Task] = {}
        self._choices = ThreadChoices(begin.plan, begin.process)
        self._numbers = itertools.count()
        self._ready: collections.deque[int] = collections.deque()
        self._alarms: list[tuple[float, int, Task]] = []
        self._alarm_ids = itertools.count()
        self._outbox: list[tuple[float, turns.Thread | None, object]] = []
        self._has_news = self._must_collect = False
        self._horizon = -math.inf
        self._turn_ends = self._skips = 0
        self._signals: list[int] = []
        self._await_exit: Callable[[], object] | None = None
        self._memory_at_start = _peak_memory()
        self.main = self.running = self.new_task("MainThread")
        self.running_ident = self.main.ident = _get_ident()

    def start(self) -> None:
        """Wait for the first turn."""
        self._take_turn()

    def send(self, message: object) -> None:
        self.mention(message)
        self._has_news = True

    def mention(self, message: object) -> None:
        """Send what the conductor need not hear at once, which alters no run."""
        thread = self.running.thread if self.running_ident else None
        self._outbox.append((self.now, thread, message))

    def note(self, verb: str, site: Site) -> None:
        self.mention(turns.Note(verb, site))

    def converse(self, prompt: messages.Prompt) -> Any:
        """Talk to the user, while time stands still."""
        self._channel.send(prompt)
        return self._receive()

    def exit(self, code: int) -> NoReturn:
        inherited = self._memory_at_start
        self.mention(turns.Footprint(inherited, _peak_memory() - inherited))
        self._send(turns.Rest(self.now, self._outbox, math.inf, code % 256))
        self._stay.end()  # the others can go on while it is torn down
        _exit(code)

    def interrupt(self, number: int) -> None:
        self._signals.append(number)
        self.wake(self.main)

    # Threads.

    def new_task(self, name: str) -> Task:
        task = Task(next(self._numbers), name)
        self.tasks[task.number] = task
        return task

    def admit(self, task: Task, site: Site) -> None:
        task.woken_at = site
        self._ready.append(task.number)

    def withdraw(self, task: Task) -> None:
        """Its thread did not start after all."""
        self._ready.remove(task.number)
        del self.tasks[task.number]

    def enter(self, task: Task) -> None:
        """Wait, as a new thread, for the baton."""
        task.baton.acquire()
        task.ident = _get_ident()
        self._resume(task)

    def leave(self, await_exit: Callable[[], object]) -> None:
        """Give the baton up for good. The next thread lets this one end first."""
        self.running.is_done = True
        del self.tasks[self.running.number]
        self.running_ident = 0
        following = self._next()
        self._await_exit = await_exit
        following.baton.release()

    # Switching.

    def step(self, site: Site, is_tests: bool) -> None:
        """Give the seed a chance to switch the running thread out."""
        task = self.running
        if task.unswitchable:
            return
        self.steps += 1
        self.now += STEP_SECONDS
        task.streak += 1
        if choice := self._choices.at(
            site, is_tests, task.number, self._ready, self.now
        ):
            if self._carry_out(task, choice):
                self._pass_baton(task)
            else:
                self._collect()
        elif task.streak > _QUANTUM:
            self.wait(_QUANTUM_SLEEP)

    def step_at_lock(self, frame: FrameType) -> None:
        # Not those of libraries, or a log level or a plugin would change the run.
        while (zone := zones[frame.f_code.co_filename]) is Zone.SYNCHRONIZATION:
            if frame.f_back is None:
                return
            frame = frame.f_back
        if zone is not Zone.LIBRARY:
            self.step(site_of(frame, Point.LOCK), zone is Zone.TESTS)

    def wait(self, timeout: float, awaited: object = None) -> None:
        """Return after `wake` or `timeout`, or sooner for a signal."""
        task = self.running
        if not (self._signals and task is self.main):
            frame = nearest(sys._getframe(1), Zone.TESTS, Zone.RUNTIME)
            if not task.unswitchable:
                task.woken_at = site_of(frame, Point.WAKE) if frame else NOWHERE
            task.is_waiting, task.streak = True, 0
            if timeout < math.inf:
                self._set_alarm(task, timeout + _OVERSLEEP)
            else:
                task.awaited = awaited
            self._pass_baton(task)
        while self._signals and task is self.main:
            signal.raise_signal(self._signals.pop(0))

    def wake(self, task: Task) -> None:
        if task.is_waiting:
            task.is_waiting, task.alarm, task.awaited = False, None, None
            self._ready.append(task.number)

    def _set_alarm(self, task: Task, seconds: float) -> None:
        task.alarm = next(self._alarm_ids)
        heapq.heappush(self._alarms, (self.now + seconds, task.alarm, task))

    def _carry_out(self, task: Task, choice: Switch | Collect) -> bool:
        """Say whether the task has been set aside."""
        self._outbox.append((self.now, task.thread, turns.Made(task.name, choice)))
        if isinstance(choice, Collect):
            self._must_collect = True
            return False
        self._has_news |= choice.site.point == Point.LOOP  # a fault may aim at it
        if choice.pause:
            self._set_alarm(task, choice.pause)
            return True
        self._ready.append(task.number)
        if choice.to is not None and choice.to in self._ready:
            self._ready.remove(choice.to)
            self._ready.appendleft(choice.to)
        return True

    def _pass_baton(self, task: Task) -> None:
        self.running_ident = 0
        if trace := _TRACING_STOPS_CHEAPLY and sys.gettrace():
            sys.settrace(None)
        if (following := self._next()) is not task:
            following.baton.release()
            task.baton.acquire()
        if trace:
            sys.settrace(trace)
        self._resume(task)

    def _resume(self, task: Task) -> None:
        if self._await_exit:
            self._await_exit()
            self._await_exit = None
        self.running, self.running_ident = task, task.ident
        if self._must_collect:
            self._collect()

    def _collect(self) -> None:
        self._must_collect = False
        # How many finalizers run, and in what order, depends on the heap's past.
        self.running.unswitchable += 1
        gc.collect()
        self.running.unswitchable -= 1

    def _next(self) -> Task:
        ready = self._ready
        while True:
            alarm = self._ring_alarms()
            if not ready:
                self._idle(alarm)
            elif self.steps > self._turn_ends:
                self._rest(self.now)
            else:
                task = self.tasks[ready.popleft()]
                site, task.woken_at = task.woken_at, None
                if site is None:
                    return task
                self.steps += 1
                self.now += STEP_SECONDS
                is_tests = zones[site.file] is Zone.TESTS
                choice = self._choices.at(site, is_tests, task.number, ready, self.now)
                if not (choice and self._carry_out(task, choice)):
                    return task

    def _ring_alarms(self) -> float:
        """Make ready those whose time has come, and return when the next is due."""
        alarms = self._alarms
        while alarms:
            due, alarm, task = alarms[0]
            if task.alarm == alarm:
                if due > self.now:
                    return due
                task.is_waiting, task.alarm = False, None
                self._ready.append(task.number)
            heapq.heappop(alarms)
        return math.inf

    def _idle(self, alarm: float) -> None:
        for task, poll in self.polls.items():
            if poll():
                self.wake(task)
        if self._ready:
            return
        if alarm < self._horizon and not self._has_news and self._skips < _MOST_SKIPS:
            self.now = alarm
            self._skips += 1
        else:
            self._rest(alarm)

    def _rest(self, alarm: float) -> None:
        outbox, self._outbox = self._outbox, []
        self._has_news = False
        self._send(turns.Rest(self.now, outbox, alarm, None))
        self._take_turn()

    def _take_turn(self) -> None:
        self.now, inbox, self._horizon = self._receive()
        self._turn_ends, self._skips = self.steps + _QUANTUM, 0
        for message in inbox:
            self.handlers[type(message)](message)

    def _send(self, rest: turns.Rest) -> None:
        try:
            turns.send(self._channel, rest)
        except ConnectionError:
            self._end()

    def _receive(self) -> Any:
        try:
            return turns.receive(self._channel)
        except (EOFError, OSError):
            self._end()

    def _end(self) -> NoReturn:
        self.running_ident = 0
        end_as_an_orphan()
        _exit(1)


# None in the server, which imports the tests in real time.
active: Scheduler | None = None


def here() -> Scheduler | None:
    """Return the scheduler, if this thread has the baton."""
    return active if active and active.running_ident == _get_ident() else None


@contextlib.contextmanager
def outside() -> Iterator[None]:
    """Run a block on real locks and threads, while nothing simulated can run."""
    if scheduler := here():
        scheduler.running_ident = 0
    try:
        yield
    finally:
        if scheduler:
            scheduler.running_ident = _get_ident()


def required() -> Scheduler:
    if active is None:
        raise RuntimeError(
            "the simulated backend works only in a test that is decorated with "
            "rpctest.dist_init and run by pytest with --rpc-backend simulated"
        )
    return active


class Waiters:
    """Threads that wait for a change. Only one runs at a time, so it needs no lock."""

    __slots__ = ("_tasks",)

    def __init__(self) -> None:
        self._tasks: list[Task] = []

    def wait_for(
        self,
        condition: Callable[[], object],
        timeout: float | None = None,
        awaited: object = None,
    ) -> bool:
        scheduler = required()
        deadline = math.inf
        if timeout is not None and timeout < threading.TIMEOUT_MAX:
            deadline = scheduler.now + timeout
        while not condition():
            if scheduler.now >= deadline:
                return False
            self._tasks.append(task := scheduler.running)
            try:
                scheduler.wait(deadline - scheduler.now, awaited)
            finally:
                self._tasks.remove(task)
        return True

    def wake_all(self) -> None:
        if active is not None:  # or else this is a forked child, without those threads
            for task in self._tasks:
                active.wake(task)


class unswitchable:
    """A block that the seed does not see, so that its presence changes no run."""

    def __enter__(self) -> None:
        scheduler = here()
        self._task = scheduler.running if scheduler else None
        if self._task:
            self._task.unswitchable += 1

    def __exit__(self, *exception: object) -> None:
        if self._task:
            self._task.unswitchable -= 1
