"""One thread that starts the workers, forwards their output and replaces the dead.

Only it starts processes, since each is killed when the thread that started it ends.
"""

import contextlib
import functools
import multiprocessing
import multiprocessing.connection
import queue
import signal
import threading
from collections.abc import Callable
from typing import Any

from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.waiting import Notifier
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.rpc.spawning import child
from rpcbackends.rpc.spawning.output import Output

logger = RuntimeLogger(__name__)

_context = multiprocessing.get_context("spawn")


class Seat:
    """A worker's name and rank, which one process after another may fill."""

    def __init__(self, plan: child.Plan, restarts: int) -> None:
        self.plan = plan
        self.restarts_left = restarts
        self.process: Any = None
        self.control: Any = None
        self.outputs: list[Output] = []
        self.incarnation: int | None = None  # while its process is in the group
        self.activity: int | None = None  # its answer to `FINISH_WORK`
        self.roll_call = 0  # the last that it has answered
        self.has_served = self.is_leaving = False
        self.why_empty: str | None = None  # for good


class Supervisor:
    def __init__(self) -> None:
        self.changed = Notifier()
        self._seats: list[Seat] = []  # those with a process
        self._tasks: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._bell, self._ringer = _context.Pipe(duplex=False)
        self._is_closing = False
        self._thread = threading.Thread(
            target=self._run, name="rpcbackends-spawn", daemon=True
        )
        self._thread.start()

    def fill(self, seat: Seat) -> None:
        self._ask(self._start, seat)

    def order(self, seat: Seat, order: child.Order | child.RollCall) -> None:
        self._ask(self._send, seat, order)

    def kill(self, seat: Seat) -> None:
        self._ask(self._kill, seat)

    def on_lost(self, incarnation: int) -> None:
        """The group has given a worker up, so its process is of no more use."""
        self._ask(self._kill_lost, incarnation)

    def end(self) -> None:
        """Kill whatever is left."""
        self._ask(self._begin_closing)

    def close(self) -> None:
        self.end()
        self._thread.join()
        self._bell.close()
        self._ringer.close()

    @shielded
    def _ask(self, task: Callable[..., Any], *args: Any) -> None:
        self._tasks.put(functools.partial(task, *args))
        with contextlib.suppress(OSError):  # it has closed
            self._ringer.send_bytes(b"")

    def _run(self) -> None:
        while self._seats or not self._is_closing:
            sources = self._sources()
            for ready in multiprocessing.connection.wait(sources):
                try:
                    if not getattr(ready, "closed", False):
                        sources[ready]()
                except Exception as error:
                    logger.failure("supervising the workers failed", error)
            self.changed.notify()

    def _sources(self) -> dict[Any, Callable[[], Any]]:
        sources: dict[Any, Callable[[], Any]] = {self._bell: self._run_task}
        for seat in self._seats:
            sources |= {o.pipe: o.forward for o in seat.outputs if not o.pipe.closed}
            if not seat.control.closed:
                sources[seat.control] = functools.partial(self._hear, seat)
            bury = functools.partial(self._bury, seat, seat.process)
            sources[seat.process.sentinel] = bury
        return sources

    def _run_task(self) -> None:
        self._bell.recv_bytes()
        self._tasks.get()()

    def _start(self, seat: Seat) -> None:
        try:
            seat.control, theirs = _context.Pipe()
            (out, to_out), (err, to_err) = (_context.Pipe(False) for _ in range(2))
            with theirs, to_out, to_err:
                arguments = seat.plan, theirs, to_out, to_err
                # Not a daemon, which could start no DataLoader workers of its own.
                process = _context.Process(
                    target=child.main, args=arguments, name=seat.plan.name, daemon=False
                )
                process.start()
        except Exception as error:
            seat.why_empty = f"it could not be started: {error!r}"
            return
        name, seat.process = seat.plan.name, process
        seat.outputs = [Output(out, name, "stdout"), Output(err, name, "stderr")]
        self._seats.append(seat)

    def _send(self, seat: Seat, order: child.Order | child.RollCall) -> None:
        with contextlib.suppress(OSError):  # it is dead, as we are about to learn
            seat.control.send(order)

    def _hear(self, seat: Seat) -> None:
        try:
            answer = seat.control.recv()
        except (EOFError, OSError):
            seat.control.close()
            return
        if isinstance(answer, child.RollCall):
            seat.roll_call = max(seat.roll_call, answer.number)
        elif seat.incarnation is None:
            seat.incarnation, seat.has_served = answer, True
        else:
            seat.activity = answer

    def _kill(self, seat: Seat) -> None:
        if seat in self._seats:
            seat.process.kill()

    def _kill_lost(self, incarnation: int) -> None:
        for seat in self._seats:
            if seat.incarnation == incarnation and not seat.is_leaving:
                seat.process.kill()
                # Its own children may hold the sentinel open.
                self._tasks.put(functools.partial(self._bury, seat, seat.process))
                self._ringer.send_bytes(b"")

    def _begin_closing(self) -> None:
        self._is_closing = True
        for seat in list(self._seats):
            seat.is_leaving = True
            seat.process.kill()
            self._bury(seat, seat.process)

    def _bury(self, seat: Seat, process: Any) -> None:
        if seat.process is not process or seat not in self._seats:
            return
        process.join()
        self._seats.remove(seat)
        for output in seat.outputs:
            output.finish()
        seat.control.close()
        code, had_joined = process.exitcode, seat.incarnation is not None
        seat.incarnation = None
        how = f"it exited with status {code}"
        if code < 0:
            how = f"it was ended by a signal ({signal.strsignal(-code)})"
        if not had_joined and (said := seat.outputs[-1].last_line):
            how = f"{how}: {said}"
        if seat.is_leaving:
            seat.why_empty = "it was taken out of the pool"
        elif seat.has_served and seat.restarts_left:
            logger.warning("replacing %s: %s", seat.plan.name, how)
            seat.restarts_left -= 1
            self._start(seat)
        else:
            seat.why_empty = how
            if seat.has_served:
                logger.warning("%s has no restarts left, and %s", seat.plan.name, how)
