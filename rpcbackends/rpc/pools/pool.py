"""The pool, as a driver uses it.

starting.py      makes one, with the `Supervisor` of local.py or of launched.py
worker.py        is each worker's side, whoever started it
ending.py        ends workers gracefully
restarter.py     builds an actor again
maps.py          spreads items over workers or actors
"""

import atexit
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

from rpcbackends import _process
from rpcbackends._arguments import check_count
from rpcbackends._runtime.current import find_agent
from rpcbackends._scheduling.executor import in_pool_thread
from rpcbackends._scheduling.signals import shielded
from rpcbackends._wire.names import display_name
from rpcbackends.errors import RpcError, RpcTimeoutError, WorkerLostError
from rpcbackends.rpc.actors import ActorHandle, build
from rpcbackends.rpc.lifecycle import shutdown
from rpcbackends.rpc.pools import ending, maps
from rpcbackends.rpc.pools.actor_list import ActorList
from rpcbackends.rpc.pools.restarter import ActorRestarter
from rpcbackends.rpc.pools.supervisor import Slot, Supervisor
from rpcbackends.rpc.rref import RRef
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT

_open: list["Pool"] = []


def current_pool() -> "Pool | None":
    """Return the pool whose driver this process is."""
    return next((pool for pool in _open if pool._agent is find_agent()), None)


class Pool:
    """The workers that a driver feeds, watches and replaces.

    `rpc.spawn` and `rpc.connect` return one. Its workers are named "worker0", "worker1"
    and so on. It cannot be sent to them, but any thread or callback of the driver may
    use it. The end of a `with` block or of the program closes it: gracefully, unless an
    exception ended that block or program.

    When a worker is lost, its calls raise `WorkerLostError` and are not run again. On
    the driver, the error names the unanswered calls. Under `spawn` it also gives the
    signal or exit status, says if the kernel was just then killing for lack of memory,
    and after a crash has the Python stack. RRefs to the worker's values, and handles
    from `rpc.actor`, raise that error everywhere from then on.

    Once the driver's program has ended, its daemon threads can make no more calls.
    """

    def __init__(self, supervisor: Supervisor, patches: _process.Patches) -> None:
        self._supervisor = supervisor
        self._agent = supervisor.agent
        self._patches = patches
        self._pid = os.getpid()
        self._is_closed = False
        _open.append(self)
        atexit.register(self._close_at_exit)

    @property
    def workers(self) -> list[str]:
        """The workers' names, including any that is being replaced."""
        return [slot.name for slot in self._present()]

    @property
    def pids(self) -> dict[str, int]:
        """The process id, on its own host, of each worker that is serving."""
        return {slot.name: slot.pid for slot in self._serving()}

    def actors(
        self,
        cls: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        concurrency: int = 1,
        workers: Sequence[str] | None = None,
        on_restart: Callable[[ActorHandle], object] | None = None,
    ) -> ActorList:
        """Make an actor on each worker, and return their handles.

        When a worker is replaced, its actor's handle leads to a new actor, wherever
        that handle has been sent. The next call builds the new one from the objects in
        `args` as they then are. Calls and streams that are made meanwhile return at
        once, and wait in order, each up to its timeout. Only `method.remote` blocks,
        and on an event loop it raises instead.

        The old state is gone. Without `on_restart`, each holder of a handle therefore
        gets one error: if it has not read a `WorkerLostError` from the actor, its next
        call raises `ActorRestartedError` and does not run.

        Args:
            cls: The actors' class.
            args: The constructor's positional arguments.
            kwargs: Its keyword arguments.
            concurrency: How many calls each actor runs at a time, as for `rpc.actor`.
            workers: The names of the workers to use. The default is all of them.
            on_restart: A function that restores a rebuilt actor, given its handle. It
                runs on a thread of the driver. It ends, and so do its calls to the
                actor, before any other call reaches that actor. If it fails, the
                waiting calls raise its error, and the next call tries again. It does
                not run for the first actor.
        """
        if not (on_restart is None or callable(on_restart)):
            raise TypeError(f"on_restart must be callable, not {on_restart!r}")
        actors, name = ActorList((), concurrency), display_name(cls)
        for slot in self._find(workers):
            wait = functools.partial(self._supervisor.is_back, slot)
            make = functools.partial(build, slot.name, cls, args, kwargs, concurrency)
            self._supervisor.wait_until_serving([slot])
            actor_ref, restarter = make(), None
            if self._supervisor.replaces_workers():
                restarter = RRef(
                    ActorRestarter(name, actor_ref, wait, make, on_restart)
                )
            actors.append(ActorHandle(actor_ref, name, restarter))
        return actors

    def map(
        self,
        func: Callable[[Any], Any],
        items: Iterable[Any],
        *,
        retries: int = 0,
        timeout: float = UNSET_RPC_TIMEOUT,
        progress: bool = True,
    ) -> Iterator[Any]:
        """Yield `func(item)` for each item, in order, from whichever workers are free.

        A map works only while you iterate over it, and leaving the loop cancels the
        rest. Each worker runs one item at a time. Quick items travel in batches, and
        workers that are added or replaced meanwhile are used too.

        An error is raised in its item's place, after the earlier results, and ends the
        map. When a worker is lost, the error names the items of the batch that it had,
        and is raised in the place of the first.

        Args:
            func: A function of one item. It is sent once to each worker.
            items: Any iterable, even an endless one. It is read at most 32 items or
                four batches ahead for each worker.
            retries: How many more times to try an item that fails, for any reason. Each
                failure is logged, and the item goes to another worker if there is one.
                So it may run twice, and an item that crashes its worker spends a
                restart each time.
            timeout: Seconds for each call. 0 means no limit, and the default is the
                option `rpc_timeout`.
            progress: Whether to show a progress bar if stderr is a terminal.
        """
        self._check_open()
        if not callable(func):
            raise TypeError(f"the function should be callable, but is {func!r}")
        lanes = maps.WorkerLanes(func, self._map_workers, timeout)
        return maps.start(lanes, items, retries, progress)

    @shielded
    def wait(self, workers: Sequence[str] | None = None) -> None:
        """Wait until all the workers answer, or those named.

        A worker that has died answers when its replacement serves. Until then, a plain
        call to it raises `WorkerLostError`.
        """
        slots = self._find(workers)
        self._supervisor.wait_until_serving(slots)
        # A worker may have died so lately that nothing here knows of it.
        while not self._all_answer(slots):
            self._supervisor.wait_until_serving(slots)

    @shielded
    def grow(self, count: int = 1) -> list[str]:
        """Add workers, and return their names once they serve.

        A pool from `spawn` starts them, and never reuses a name. A pool from `connect`
        waits for its launcher to supply them.
        """
        check_count("count", count)
        self._check_open()
        added = self._supervisor.add(count)
        try:
            self._supervisor.wait_until_serving(added)
        except BaseException:
            self._supervisor.remove(added)
            raise
        return [slot.name for slot in added]

    @shielded
    def shrink(self, workers: int | Sequence[str] = 1) -> list[str]:
        """End that many of the newest workers, or those named, and return their names.

        It first waits for their calls, as `close` does. Their actors end with them.
        """
        self._check_open()
        if isinstance(workers, int):
            check_count("workers", workers)
            if workers > len(names := self.workers):
                raise ValueError(f"the pool has {len(names)} workers, not {workers}")
            workers = names[len(names) - workers :]
        leaving = self._find(workers)
        try:
            ending.end_some(self._supervisor, leaving)
        finally:
            self._supervisor.remove(leaving)
        return list(workers)

    @shielded
    def kill(self, worker: str) -> None:
        """End a worker by force. It is replaced like any other that dies."""
        if not isinstance(worker, str):
            raise TypeError(f"kill takes one worker's name, not {worker!r}")
        [slot] = self._find([worker])
        supervisor, doomed = self._supervisor, slot.incarnation
        supervisor.kill(slot, "pool.kill ended it")
        is_cleared = functools.partial(supervisor.is_cleared, slot, doomed)
        if not supervisor.changed.wait_for(
            is_cleared, limit := supervisor.start_timeout
        ):
            raise RpcTimeoutError(
                f"{worker} did not end within {limit:g} s of its kill"
            )

    @shielded
    def close(self, graceful: bool = True) -> None:
        """End the workers, and leave the group.

        A graceful close waits for every call in the pool that is still wanted, whereas
        `rpc.shutdown()` waits only for the driver's own. After 5 s it logs what it is
        waiting for. A worker that is frozen or holds its GIL, and that no call waits
        for, is killed.

        A call that was cancelled or has timed out is not wanted, and gets only 2 s to
        clean up. So give a long last call, such as a save, a long enough timeout, and
        read its future: an unread error is logged, but does not change the exit status.

        Args:
            graceful: If False, wait for nothing. Ctrl-C during the wait does the same.

        Raises:
            RpcError: A served function or a callback asked for a graceful close, which
                would wait for that very code.
        """
        if self._is_closed or os.getpid() != self._pid:
            return
        if graceful and in_pool_thread():
            raise RpcError(
                "a graceful close waits for every function and callback, so it cannot "
                "run inside one: signal the main thread, or pass graceful=False"
            )
        try:
            if graceful and not self._agent.stopped:
                ending.end_all(self._supervisor)
        finally:
            self._is_closed = True
            _open[:] = [pool for pool in _open if pool is not self]
            atexit.unregister(self._close_at_exit)
            if find_agent() is self._agent:
                shutdown(graceful=False)
            self._supervisor.close()
            self._patches.undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self.close(error is None or (isinstance(error, SystemExit) and not error.code))

    def __repr__(self) -> str:
        return f"Pool({', '.join(self.workers)})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pool stays on its driver: send its `workers`, or handles")

    def _close_at_exit(self) -> None:
        # Python keeps an exception that nothing caught, but a prompt goes on after it.
        has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        self._agent.pending.is_exiting = True
        self.close(graceful=not has_failed)

    def _check_open(self) -> None:
        if self._is_closed or self._agent.stopped:
            raise RpcError("the pool is closed")

    def _present(self) -> list[Slot]:
        slots = list(self._supervisor.slots)
        return [s for s in slots if s.why_ended is None and not s.is_leaving]

    def _serving(self) -> list[Slot]:
        return list(filter(self._supervisor.is_serving, self._present()))

    def _find(self, names: Sequence[str] | None) -> list[Slot]:
        self._check_open()
        if names is None:
            return self._present()
        if isinstance(names, str):
            raise TypeError(f"workers must be a list; for one, write [{names!r}]")
        slots = {slot.name: slot for slot in self._supervisor.slots}
        for name in names:
            if name not in slots:
                raise ValueError(f"{name!r} is not one of {', '.join(self.workers)}")
        return [slots[name] for name in names]

    def _all_answer(self, slots: list[Slot]) -> bool:
        """Wait until each worker has answered or died. Return whether all answered."""
        supervisor, is_alive = self._supervisor, self._agent.directory.is_alive
        asked = {slot: slot.incarnation for slot in slots}
        poll, limit = supervisor.poll(slots), supervisor.start_timeout

        def silent() -> list[str]:
            unheard = (slot for slot in slots if slot.report.number < poll)
            return [slot.name for slot in unheard if is_alive(asked[slot])]

        if not supervisor.changed.wait_for(lambda: not silent(), limit):
            late = ", ".join(silent())
            raise RpcTimeoutError(f"{late} did not answer within {limit:g} s")
        return all(map(is_alive, asked.values()))

    @shielded
    def _map_workers(self, must_wait: bool) -> dict[int, str]:
        """Return the names of the serving workers, by incarnation."""
        supervisor = self._supervisor

        def is_decided() -> bool:
            return bool(self._serving() or not self._present())

        self._check_open()
        if must_wait and not self._serving():
            if not supervisor.changed.wait_for(is_decided, supervisor.start_timeout):
                raise RpcTimeoutError("none of the pool's workers came back in time")
            if not self._present():
                ends = "".join(f"; {s.name}: {s.why_ended}" for s in supervisor.slots)
                raise WorkerLostError(f"the pool has no worker left{ends}")
        return {slot.incarnation: slot.name for slot in self._serving()}
