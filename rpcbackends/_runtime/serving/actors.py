"""The actors that live on this worker.

An actor is known by an RRef, whose value is only the outcome of its constructor. Each
handle holds that RRef, and each job holds its value, so the actor ends when the value
is collected.
"""

import functools
import threading
import weakref
from collections.abc import Callable

from rpcbackends._group.peer import Peer
from rpcbackends._group.router import Router
from rpcbackends._protocol.messages import ActorGone, Id
from rpcbackends._runtime.futures import Guard
from rpcbackends._runtime.references import References
from rpcbackends._runtime.serving.actor_runner import ActorRunner
from rpcbackends._runtime.serving.job_table import JobTable
from rpcbackends._runtime.serving.self_calls import SelfCallGuard
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.outcome import MakeError, Outcome
from rpcbackends._wire.allowlist import Allowlist
from rpcbackends.errors import RpcError
from rpcbackends.observe.metrics import ActorMetrics

_UNREACHABLE = functools.partial(RpcError, "the actor's last handle is gone")


class Actors:
    """Finds or makes the runner of each actor. Any thread may use it."""

    def __init__(
        self,
        router: Router,
        references: References,
        jobs: JobTable,
        allowlist: Allowlist | None,
        callbacks: Executor,
        cancel_call: Callable[[int], object],
    ) -> None:
        self._router = router
        self._references = references
        self._new_runner = functools.partial(ActorRunner, jobs, allowlist, callbacks)
        self._new_guard = functools.partial(
            SelfCallGuard, jobs, router.myself, cancel_call
        )
        self._runners: dict[Id, ActorRunner] = {}
        self._guards: dict[Id, SelfCallGuard] = {}

    def runner_for(self, id: Id, value: Outcome) -> ActorRunner:
        """Make it if need be: a third worker's call can come before the constructor."""
        if (runner := self._runners.get(id)) is not None:
            return runner
        new = self._new_runner()
        if (runner := self._runners.setdefault(id, new)) is new:
            self._guards[id] = self._new_guard(new)
            value.when_done(functools.partial(_tell_built, new, weakref.ref(value)))
            self._references.when_dropped(value, functools.partial(self._end, id))
        return runner

    def guard_for(self, id: Id) -> Guard | None:
        """Return what surrounds a wait for a call to an actor of this worker's."""
        return self._guards.get(id)

    def instance_of(self, id: Id) -> object:
        """Return an actor's object, or None if it has ended."""
        return getattr(self._runners.get(id), "_instance", None)

    def metrics(self) -> list[ActorMetrics]:
        return [
            runner.metrics(f"{creator:x}.{serial}")
            for (creator, serial), runner in self._runners.copy().items()
            if runner.is_alive
        ]

    def on_lost(self, peer: Peer) -> None:
        for runner in list(self._runners.values()):
            runner.on_lost(peer)

    def close(self, why: MakeError) -> list[threading.Thread]:
        """End every actor, and return the threads that are now ending."""
        runners, self._runners, self._guards = self._runners, {}, {}
        return [thread for r in list(runners.values()) for thread in r.end(why)]

    def _end(self, id: Id) -> None:
        self._guards.pop(id, None)
        if (runner := self._runners.pop(id, None)) is not None:
            runner.end(_UNREACHABLE)
            for caller in runner.callers():
                self._router.tell(caller.member.incarnation, ActorGone(id))


def _tell_built(runner: ActorRunner, value: "weakref.ref[Outcome]") -> None:
    if (outcome := value()) is not None:
        runner.on_built(outcome.failure)
