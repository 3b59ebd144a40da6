"""`rpc.spawn`, and the pool of workers that it returns."""

import atexit
import dataclasses
import functools
import itertools
import multiprocessing
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

from rpcbackends import _process
from rpcbackends._arguments import check_count, check_seconds
from rpcbackends._environment import usable_cores
from rpcbackends._group.joining.addresses import LOOPBACK
from rpcbackends._group.joining.secret import configured_secret
from rpcbackends._options import RpcBackendOptions
from rpcbackends._protocol.members import Member
from rpcbackends._runtime.current import current_agent, find_agent
from rpcbackends._scheduling.signals import call_when_safe, shielded
from rpcbackends._wire.names import display_name
from rpcbackends.errors import RpcError, RpcTimeoutError, WorkerLostError
from rpcbackends.rpc.actors import ActorHandle, build
from rpcbackends.rpc.lifecycle import init_rpc, shutdown
from rpcbackends.rpc.rref import RRef
from rpcbackends.rpc.spawning.child import Command, Ping, WorkerSpec
from rpcbackends.rpc.spawning.restarting import ActorRestarter
from rpcbackends.rpc.spawning.supervisor import Supervisor, WorkerSlot
from rpcbackends.transports import DEFAULT_BACKEND, Feature, load_transport

_DRIVER = "driver"
_MAX_ROUNDS = 16  # of finishing work: a thread that never stops calling cannot win
_LEAVING_SECONDS = 15.0


def spawn(
    count: int,
    *,
    restarts: int = 0,
    backend: str | None = None,
    options: RpcBackendOptions | None = None,
    start_timeout: float = 300.0,
) -> "Pool":
    """Start `count` workers on this host, and join them as the worker "driver".

    Use it in a `with`, or call `close`. Each worker that dies is replaced, up to
    `restarts` times. A script must call this under `if __name__ == "__main__":`.
    """
    check_count("count", count)
    check_count("restarts", restarts)
    check_seconds("start_timeout", start_timeout, allow_zero=False)
    if not isinstance(options, RpcBackendOptions | None):
        raise TypeError(f"options must be an RpcBackendOptions, not {options!r}")
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise RpcError(
            "each worker imports the script, which must therefore call rpc.spawn "
            'under `if __name__ == "__main__":`'
        )
    backend = str(backend or DEFAULT_BACKEND)
    if Feature.DYNAMIC_MEMBERSHIP not in load_transport(backend).features:
        raise ValueError(
            f"rpc.spawn needs a backend that workers can join and leave, not {backend}"
        )
    pool = Pool(restarts, backend, options or RpcBackendOptions(), start_timeout)
    try:
        pool.grow(count)
    except BaseException:
        pool.close(graceful=False)
        raise
    return pool


def _loopback_options(options: RpcBackendOptions, folder: str) -> RpcBackendOptions:
    """Return the options of a group that only the driver's children can join."""
    secret = configured_secret(options)
    if secret is None and not options.use_local_secret:
        secret = secrets.token_hex(32).encode()
    return dataclasses.replace(
        options,
        init_method=f"file://{folder}/rendezvous",
        bind_host=LOOPBACK,
        advertised_host=None,
        secret=secret,
    )


class Pool:
    """Workers named "worker0", "worker1" and so on. Only `rpc.spawn` makes one.

    It stays on the driver. Its methods ask the `Supervisor` for a change, and wait
    until both the processes and the group show it.
    """

    def __init__(
        self,
        restarts: int,
        backend: str,
        options: RpcBackendOptions,
        start_timeout: float,
    ) -> None:
        self._restarts = restarts
        self._backend = backend
        self._start_timeout = start_timeout
        self._slots: list[WorkerSlot] = []
        self._numbers, self._ping_numbers = itertools.count(), itertools.count(1)
        self._pid = os.getpid()
        self._is_closed = False
        self._folder = tempfile.mkdtemp(prefix="rpcbackends-")
        try:
            self._options = _loopback_options(options, self._folder)
            init_rpc(_DRIVER, backend, 0, None, self._options)
        except BaseException:
            shutil.rmtree(self._folder)
            raise
        self._agent = current_agent()
        self._patches = _process.Patches()
        self._patches.add(_process.hide_piped_script)
        # `close` goes on after the group has been left, and still needs its shield.
        self._patches.add(_process.wrap_signal_handlers, call_when_safe)
        self._supervisor = Supervisor()
        self._agent.watchers.add(self._on_membership)
        self._agent.on_stop.append(self._supervisor.end)
        atexit.register(self._close_at_exit)  # before multiprocessing waits for them

    @property
    def workers(self) -> list[str]:
        """The workers' names, including any that is being replaced."""
        return [slot.spec.name for slot in self._slots if slot.why_ended is None]

    @property
    def pids(self) -> dict[str, int]:
        """The process id of each worker that is running."""
        serving = [slot for slot in self._slots if slot.incarnation is not None]
        return {slot.spec.name: slot.process.pid for slot in serving}

    def actors(
        self,
        cls: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        concurrency: int = 1,
        workers: Sequence[str] | None = None,
    ) -> list[ActorHandle]:
        """Make an actor on each worker, or on those named.

        When a worker is replaced, the next call builds its actor again from `args`.
        """
        handles = []
        for slot in self._find(self.workers if workers is None else workers):
            name = slot.spec.name
            make = functools.partial(build, name, cls, args, kwargs, concurrency)
            self._wait_until_serving([slot])
            actor_ref = make()
            wait = functools.partial(self._wait_until_serving, [slot])
            restarter = (
                RRef(ActorRestarter(actor_ref, make, wait)) if self._restarts else None
            )
            handles.append(ActorHandle(actor_ref, display_name(cls), restarter))
        return handles

    @shielded
    def wait(self, workers: Sequence[str] | None = None) -> None:
        """Wait until the workers, or those named, serve again after a loss."""
        slots = self._find(self.workers if workers is None else workers)
        self._wait_until_serving(slots)
        # A worker may have died so lately that nothing here knows of it.
        while not self._ping(slots):
            self._wait_until_serving(slots)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pool stays on its driver: send its `workers`, or handles")

    @shielded
    def grow(self, count: int = 1) -> list[str]:
        """Start more workers, and return their names once they serve."""
        check_count("count", count)
        self._check_open()
        threads = None
        if count and "OMP_NUM_THREADS" not in os.environ:
            threads = max(usable_cores() // (len(self.workers) + count), 1)
        start_method = multiprocessing.get_start_method()
        settings = self._backend, self._options, threads, self._pid, start_method
        added = [
            WorkerSlot(
                WorkerSpec(f"worker{number}", number + 1, *settings), self._restarts
            )
            for number in itertools.islice(self._numbers, count)
        ]
        self._slots += added
        try:
            for slot in added:
                self._supervisor.start(slot)
            self._wait_until_serving(added)
        except BaseException:
            self._remove(added)
            raise
        return [slot.spec.name for slot in added]

    @shielded
    def shrink(self, workers: int | Sequence[str] = 1) -> list[str]:
        """End the newest `workers`, or those named, once their calls have ended."""
        self._check_open()
        if isinstance(workers, int):
            check_count("workers", workers)
            if workers > len(names := self.workers):
                raise ValueError(f"the pool has {len(names)} workers, not {workers}")
            workers = names[len(names) - workers :]
        leaving = self._find(workers)
        try:
            self._finish_work(leaving, everyone=False)
            self._tell_to_leave(leaving)
        finally:
            self._remove(leaving)
        return list(workers)

    @shielded
    def close(self, graceful: bool = True) -> None:
        """End the workers and leave the group: when all work has ended, or at once."""
        if self._is_closed or os.getpid() != self._pid:
            return
        try:
            if graceful and not self._agent.stopped:
                self._agent.wait_until_finished(None)
                self._finish_work(self._slots, everyone=True)
                self._tell_to_leave(self._slots)
        finally:
            self._is_closed = True
            atexit.unregister(self._close_at_exit)
            if find_agent() is self._agent:
                shutdown(graceful=False)
            self._supervisor.close()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._patches.undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self.close(error is None or (isinstance(error, SystemExit) and not error.code))

    def __repr__(self) -> str:
        return f"Pool({', '.join(self.workers)})"

    def _close_at_exit(self) -> None:
        self.close(graceful=False)

    def _check_open(self) -> None:
        if self._is_closed or self._agent.stopped:
            raise RpcError("the pool is closed")

    def _find(self, names: Sequence[str]) -> list[WorkerSlot]:
        self._check_open()
        if isinstance(names, str):
            raise TypeError(f"workers must be a list; for one, write [{names!r}]")
        slots = {slot.spec.name: slot for slot in self._slots}
        for name in names:
            if name not in slots:
                raise ValueError(f"{name!r} is not one of {', '.join(self.workers)}")
        return [slots[name] for name in names]

    def _on_membership(self, member: Member, why_lost: str | None) -> None:
        if why_lost is not None:
            self._supervisor.on_lost(member.incarnation)
        self._supervisor.changed.notify()

    def _is_serving(self, slot: WorkerSlot) -> bool:
        worker, directory = slot.incarnation, self._agent.directory
        return worker in directory.live and directory.is_alive(worker)

    def _wait_until_serving(self, slots: list[WorkerSlot]) -> None:
        def absent() -> list[str]:
            for slot in slots:
                if (why := slot.why_ended) is not None:
                    name = slot.spec.name
                    fate = "is gone" if slot.has_served else "did not start"
                    raise WorkerLostError(f"worker {name!r} {fate}: {why}", name)
            return [slot.spec.name for slot in slots if not self._is_serving(slot)]

        limit = self._start_timeout
        if not self._supervisor.changed.wait_for(lambda: not absent(), limit):
            late = ", ".join(absent())
            raise RpcTimeoutError(f"{late} did not start within {limit:g} s")

    def _ping(self, slots: list[WorkerSlot]) -> bool:
        """Wait until each worker has answered or died. Return whether all answered."""
        ping = Ping(next(self._ping_numbers))
        asked = {slot: slot.incarnation for slot in slots}
        for slot in slots:
            self._supervisor.send(slot, ping)

        def has_died(slot: WorkerSlot) -> bool:
            return asked[slot] is None or slot.incarnation != asked[slot]

        def silent() -> list[str]:
            unheard = (slot for slot in slots if slot.last_ping < ping.number)
            return [slot.spec.name for slot in unheard if not has_died(slot)]

        limit = self._start_timeout
        if not self._supervisor.changed.wait_for(lambda: not silent(), limit):
            late = ", ".join(silent())
            raise RpcTimeoutError(f"{late} did not answer within {limit:g} s")
        return not any(map(has_died, slots))

    def _finish_work(self, slots: list[WorkerSlot], everyone: bool) -> None:
        """Wait until the workers are idle twice in a row, with no message in between.

        One idle round is not enough: a busy worker may call one that has answered.
        With `everyone`, the driver's own work counts too.
        """
        for slot in slots:
            slot.is_leaving = True
        if everyone:  # or the workers would wait for this thread to read them
            self._agent.streams.close_for_this_thread()
        before = None
        for _ in range(_MAX_ROUNDS):
            serving = [slot for slot in slots if self._is_serving(slot)]
            for slot in serving:
                slot.activity = None
                self._supervisor.send(slot, Command.FINISH_WORK)
            self._supervisor.changed.wait_for(
                functools.partial(self._have_answered, serving), None
            )
            if everyone:
                self._agent.wait_until_finished(None)
            elif not self._has_sent_all(serving):
                continue
            if before == (before := [slot.activity for slot in serving]):
                return

    def _have_answered(self, slots: list[WorkerSlot]) -> bool:
        return all(s.activity is not None or not self._is_serving(s) for s in slots)

    def _has_sent_all(self, slots: list[WorkerSlot]) -> bool:
        """Wait until these workers have received what the driver has sent them."""
        live = self._agent.directory.live
        peers = [peer for s in slots if (peer := live.get(s.incarnation or 0))]
        return self._agent.work.changed.wait_for(
            lambda: all(peer.is_drained() for peer in peers), _LEAVING_SECONDS
        )

    def _tell_to_leave(self, slots: list[WorkerSlot]) -> None:
        serving = [slot for slot in slots if self._is_serving(slot)]
        for slot in serving:
            self._supervisor.send(slot, Command.LEAVE)
        self._supervisor.changed.wait_for(
            lambda: all(slot.why_ended for slot in serving), _LEAVING_SECONDS
        )

    def _remove(self, slots: list[WorkerSlot]) -> None:
        for slot in slots:
            slot.is_leaving = True
            self._supervisor.kill(slot)
        self._slots = [slot for slot in self._slots if slot not in slots]
