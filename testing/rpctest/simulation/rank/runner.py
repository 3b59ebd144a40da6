"""Runs a test in a rank that takes turns with the others."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import pytest

from rpctest import messages
from rpctest.cluster import Cluster
from rpctest.control import Aborted, Control
from rpctest.rank import torch_process
from rpctest.rank.runner import RankRunner
from rpctest.rank.seeds import Generators
from rpctest.simulation import history, turns
from rpctest.simulation.choices import Fault
from rpctest.simulation.rank import (
    entropy,
    scheduler,
    sites,
    takeover,
    threads,
    tracing,
)
from rpctest.simulation.rank.scheduler import Scheduler, Waiters, here
from rpctest.torch_classes import harness


class SimulatedControl(Control):
    """Its messages go with the turns, so it needs no thread."""

    def __init__(self, running: Scheduler, answer: Callable[[object], object]) -> None:
        self._scheduler = running
        self._ids = itertools.count()
        self._replies: dict[int, messages.Reply] = {}
        self._waiters: dict[int, Waiters] = {}
        running.handlers[messages.Reply] = self._on_reply
        running.handlers[messages.TakeSnapshot] = lambda m: self.tell(answer(m))

    def tell(self, message: object) -> None:
        self._scheduler.send(message)

    def ask(self, action: object, seconds: float | None = None) -> Any:
        __tracebackhide__ = True
        if isinstance(action, messages.Prompt):
            return self._scheduler.converse(action)
        is_main = threading.current_thread() is threading.main_thread()
        request = messages.Request(next(self._ids), action, is_main)
        waiters = self._waiters[request.id] = Waiters()
        self.tell(request)
        if not waiters.wait_for(lambda: request.id in self._replies, seconds):
            return None
        reply = self._replies.pop(request.id)
        if reply.refusal is not None:
            raise Aborted(reply.refusal)
        return reply.value

    def _on_reply(self, reply: messages.Reply) -> None:
        self._replies[reply.id] = reply
        self._waiters.pop(reply.id).wake_all()


class SimulatedRunner(RankRunner):
    def __init__(self, config: pytest.Config, generators: Generators) -> None:
        super().__init__(config, generators)
        self._main = tracing.MainThread()
        takeover.take_over()

    def pytest_collection_finish(self) -> None:
        sites.classify_loaded_modules()

    def before_fork(self, request: messages.StartRank) -> None:
        # For what modules draw as they notice the fork.
        entropy.reseed(f"{request.rank} {request.restarts}")

    def _connect(self, channel: Connection) -> Control:
        running = scheduler.active = Scheduler(channel)
        test = self._job.key.partition("::")[2]
        entropy.reseed(f"{test} {running.plan.seed} {tuple(running.process)}")
        takeover.stop_collecting()
        running.handlers[Fault] = history.struck.append
        running.handlers[turns.Signal] = lambda sent: running.interrupt(sent.number)
        control = SimulatedControl(running, self._answer)
        _end_the_turn_at_exit()
        running.start()
        return control

    def _answer(self, question: object) -> object:
        calls, stacks = self._probe.snapshot()
        return messages.Snapshot(threads.describe_waits() + calls, stacks)

    def _trace_a_phase(self) -> Generator[None, None, None]:
        with self._main.traced(True):
            return (yield)

    pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = (
        pytest.hookimpl(wrapper=True, trylast=True)(_trace_a_phase)
    )

    def _call(self) -> None:
        with _in_the_body():
            super()._call()

    def _run_torch_test(self) -> None:
        # These threads wait natively, for requests that only torch's parent would make.
        with (
            pytest.MonkeyPatch.context() as patch,
            _in_the_body(),
            self._main.traced(True),
        ):
            for owner in (torch_process, harness().MultiProcessTestCase):
                patch.setattr(owner, "_event_listener", staticmethod(lambda *_: None))
            super()._run_torch_test()

    def start_cluster(self) -> Cluster:
        with self._main.traced(scheduler.required().switches_in_the_runtime):
            return super().start_cluster()

    def _shut_down(self, threads_before: set[threading.Thread]) -> None:
        with self._main.traced(scheduler.required().switches_in_the_runtime):
            super()._shut_down(threads_before)


@contextlib.contextmanager
def _in_the_body() -> Iterator[None]:
    running = scheduler.required()
    running.is_in_body = True
    try:
        yield
    finally:
        running.is_in_body = False


def _end_the_turn_at_exit() -> None:
    real_exit = os._exit

    def _exit(status: int) -> NoReturn:
        if running := here():
            running.exit(status)
        real_exit(status)

    _exit.__module__, _exit.__qualname__ = "os", "_exit"
    os._exit = _exit
