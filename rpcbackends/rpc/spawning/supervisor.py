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
from rpcbackends.rpc.spawning.output import OutputForwarder

logger = RuntimeLogger(__name__)

_context = multiprocessing.get_context("spawn")


class WorkerSlot:
    """A worker's name and rank, which one process after another may fill."""

    def __init__(self, spec: child.WorkerSpec, restarts: int) -> None:
        self.spec = spec
        self.restarts_left = restarts
        self.process: Any = None
        self.control: Any = None
        self.outputs: list[OutputForwarder] = []
        self.incarnation: int | None = None  # while its process is in the group
        self.activity: int | None = None  # the process's answer to `FINISH_WORK`
        self.last_ping = 0  # the number of the last ping that was answered
        self.has_served = self.is_leaving = False
        self.why_ended: str | None = (
            None  # set once no process will fill the slot again
        )


class Supervisor:
    """Owns the workers' processes, and changes their slots on its own thread.

    Any thread may call the public methods, which only queue a task. `changed` is
    notified after each event, so that the pool can wait for a state of the slots.
    """

    def __init__(self) -> None:
        self.changed = Notifier()
        self._slots: list[WorkerSlot] = []  # those with a process
        self._tasks: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._wakeup_reader, self._wakeup_writer = _context.Pipe(duplex=False)
        self._is_closing = False
        self._thread = threading.Thread(
            target=self._run, name="rpcbackends-spawn", daemon=True
        )
        self._thread.start()

    def start(self, slot: WorkerSlot) -> None:
        self._submit(self._start, slot)

    def send(self, slot: WorkerSlot, command: child.Command | child.Ping) -> None:
        self._submit(self._send, slot, command)

    def kill(self, slot: WorkerSlot) -> None:
        self._submit(self._kill, slot)

    def on_lost(self, incarnation: int) -> None:
        """The group has given a worker up, so its process is of no more use."""
        self._submit(self._kill_lost, incarnation)

    def end(self) -> None:
        """Kill the workers that are left, and let the thread end. Does not wait."""
        self._submit(self._begin_closing)

    def close(self) -> None:
        self.end()
        self._thread.join()
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    @shielded
    def _submit(self, task: Callable[..., Any], *args: Any) -> None:
        self._tasks.put(functools.partial(task, *args))
        with contextlib.suppress(OSError):  # the supervisor has closed
            self._wakeup_writer.send_bytes(b"")

    def _run(self) -> None:
        while self._slots or not self._is_closing:
            sources = self._sources()
            for ready in multiprocessing.connection.wait(sources):
                try:
                    if not getattr(ready, "closed", False):
                        sources[ready]()
                except Exception as error:
                    logger.failure("supervising the workers failed", error)
            self.changed.notify()

    def _sources(self) -> dict[Any, Callable[[], Any]]:
        sources: dict[Any, Callable[[], Any]] = {self._wakeup_reader: self._run_task}
        for slot in self._slots:
            sources |= {o.pipe: o.forward for o in slot.outputs if not o.pipe.closed}
            if not slot.control.closed:
                sources[slot.control] = functools.partial(self._receive, slot)
            reap = functools.partial(self._reap, slot, slot.process)
            sources[slot.process.sentinel] = reap
        return sources

    def _run_task(self) -> None:
        self._wakeup_reader.recv_bytes()
        self._tasks.get()()

    def _start(self, slot: WorkerSlot) -> None:
        try:
            slot.control, theirs = _context.Pipe()
            (out, to_out), (err, to_err) = (_context.Pipe(False) for _ in range(2))
            with theirs, to_out, to_err:
                arguments = slot.spec, theirs, to_out, to_err
                # Not a daemon, which could start no DataLoader workers of its own.
                process = _context.Process(
                    target=child.main, args=arguments, name=slot.spec.name, daemon=False
                )
                process.start()
        except Exception as error:
            slot.why_ended = f"it could not be started: {error!r}"
            return
        name, slot.process = slot.spec.name, process
        slot.outputs = [
            OutputForwarder(out, name, "stdout"),
            OutputForwarder(err, name, "stderr"),
        ]
        self._slots.append(slot)

    def _send(self, slot: WorkerSlot, command: child.Command | child.Ping) -> None:
        with contextlib.suppress(OSError):  # the worker is dead, and will be reaped
            slot.control.send(command)

    def _receive(self, slot: WorkerSlot) -> None:
        try:
            answer = slot.control.recv()
        except (EOFError, OSError):
            slot.control.close()
            return
        if isinstance(answer, child.Ping):
            slot.last_ping = max(slot.last_ping, answer.number)
        elif slot.incarnation is None:
            slot.incarnation, slot.has_served = answer, True
        else:
            slot.activity = answer

    def _kill(self, slot: WorkerSlot) -> None:
        if slot in self._slots:
            slot.process.kill()

    def _kill_lost(self, incarnation: int) -> None:
        for slot in self._slots:
            if slot.incarnation == incarnation and not slot.is_leaving:
                slot.process.kill()
                # The worker's own children may hold the sentinel open.
                self._tasks.put(functools.partial(self._reap, slot, slot.process))
                self._wakeup_writer.send_bytes(b"")

    def _begin_closing(self) -> None:
        self._is_closing = True
        for slot in list(self._slots):
            slot.is_leaving = True
            slot.process.kill()
            self._reap(slot, slot.process)

    def _reap(self, slot: WorkerSlot, process: Any) -> None:
        if slot.process is not process or slot not in self._slots:
            return
        process.join()
        self._slots.remove(slot)
        for output in slot.outputs:
            output.finish()
        slot.control.close()
        code, had_joined = process.exitcode, slot.incarnation is not None
        slot.incarnation = None
        how = f"it exited with status {code}"
        if code < 0:
            how = f"it was ended by a signal ({signal.strsignal(-code)})"
        if not had_joined and (said := slot.outputs[-1].last_line):
            how = f"{how}: {said}"
        if slot.is_leaving:
            slot.why_ended = "it was taken out of the pool"
        elif slot.has_served and slot.restarts_left:
            logger.warning("replacing %s: %s", slot.spec.name, how)
            slot.restarts_left -= 1
            self._start(slot)
        else:
            slot.why_ended = how
            if slot.has_served:
                logger.warning("%s has no restarts left, and %s", slot.spec.name, how)
