"""The life of a pool's worker, whoever started it: serve, until it is time to go."""

import concurrent.futures
import contextlib
import faulthandler
import functools
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from rpcbackends import _process
from rpcbackends._group.peer import Peer
from rpcbackends._protocol.members import Member
from rpcbackends._runtime.current import current_agent, find_agent
from rpcbackends._runtime.status import list_open_work
from rpcbackends._scheduling.threads import start_thread
from rpcbackends._scheduling.waiting import take
from rpcbackends.rpc.lifecycle import stop
from rpcbackends.rpc.pools.messages import (
    CLEANUP_SECONDS,
    DRIVER,
    TAKEN_OUT,
    Leave,
    Poll,
    Report,
    Serving,
)
from rpcbackends.rpc.pools.output import OutputRelay

_EXIT_SECONDS = 5.0

_serving: list[object] = []  # the agent, in a process that is a pool's worker


def is_pool_worker() -> bool:
    return find_agent() in _serving


class _End(NamedTuple):
    why: str
    status: int


class PoolWorker:
    """Make it on the main thread before joining, and then call `serve` there.

    That thread runs no call. It sets signal handlers for the threads that do.
    """

    def __init__(self, relay: OutputRelay | None = None) -> None:
        self._relay = relay
        self._tasks: queue.SimpleQueue[Callable[[], None] | _End] = queue.SimpleQueue()
        self._driver: Member | None = None
        self._patches = _process.Patches()
        self._patches.add(_process.wrap_signal_setters, self._on_main_thread)
        for stream in sys.stdout, sys.stderr:
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        faulthandler.enable(sys.stderr, all_threads=False)

    def serve(self, ticket: int | None) -> int:
        """Return the status to exit with."""
        self._agent = agent = current_agent()
        _serving.append(agent)
        agent.jobs.cleanup_seconds = CLEANUP_SECONDS
        agent.router.route(Poll, self._on_poll)
        agent.router.route(Leave, self._on_leave)
        agent.before_loss.append(self._on_lost)
        agent.on_stop.append(lambda: self.end("its own code shut RPC down", 1))
        start_thread("pool", self._report_to_driver, ticket)
        while not isinstance(task := take(self._tasks), _End):
            task()
        self._patches.undo()
        if self._relay is not None:
            self._relay.finish()
            print(f"{agent.me.name} is ending: {task.why}", file=sys.stderr)
        stop(agent, task.why, patience=0.0 if task.status else 1.0)
        # Somebody waits for this process, which a forgotten thread must not prolong.
        timer = threading.Timer(_EXIT_SECONDS, os._exit, (task.status,))
        timer.daemon = True
        timer.start()
        return task.status

    def end(self, why: str, status: int) -> None:
        """Have `serve` return now. A signal handler may call this too."""
        self._tasks.put(_End(why, status))

    def _on_main_thread(
        self, function: Callable[..., Any], *args: Any, **kw: Any
    ) -> Any:
        # An alarm is meant to interrupt the thread that sets it, which it never could.
        is_alarm = function.__name__ == "signal" and args[:1] == (signal.SIGALRM,)
        if is_alarm or threading.current_thread() is threading.main_thread():
            return function(*args, **kw)
        done: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run() -> None:
            try:
                done.set_result(function(*args, **kw))
            except Exception as error:
                done.set_exception(error)

        self._tasks.put(run)
        return done.result()

    def _report_to_driver(self, ticket: int | None) -> None:
        """Where the workers meet in a file, the driver may be the last to join."""
        group, router = self._agent.group, self._agent.router

        def find_driver() -> bool:
            named = (p for p in list(group.live.values()) if p.member.name == DRIVER)
            self._driver = next((peer.member for peer in named), None)
            return bool(self._driver or group.why_expelled)

        group.changed.wait_for(find_driver, None)
        if self._driver is None or self._driver.incarnation not in group.live:
            self.end(group.why_expelled or "its driver is gone", 1)
            return
        send = functools.partial(router.tell, self._driver.incarnation)
        send(Serving(os.getpid(), ticket))
        if self._relay is not None:
            self._relay.start(send)

    def _on_poll(self, sender: Member, poll: Poll, _: object) -> None:
        report = Report(poll.number, list_open_work(self._agent.work))
        self._agent.router.tell(sender.incarnation, report)

    def _on_leave(self, sender: Member, order: Leave, _: object) -> None:
        if order.voters:
            self._agent.leaving.call_vote(order.voters)
        why = "the pool has closed" if order.voters else TAKEN_OUT
        start_thread("pool", self._leave_when_finished, why)

    def _leave_when_finished(self, why: str) -> None:
        with contextlib.suppress(Exception):  # it has been stopped meanwhile
            self._agent.wait_until_finished(None)
        self.end(why, 0)

    def _on_lost(self, peer: Peer) -> None:
        if peer.member != self._driver:
            return
        if self._agent.leaving.has_finished(peer.member.incarnation):
            self.end("its driver has finished", 0)
        else:
            why = self._agent.group.why_expelled
            self.end(why or f"its driver is gone: {peer.why_lost}", 1)
