"""How one handle follows a pool's actor from one instance to the next.

When the actor's worker is lost, the handle asks the driver for the next instance. Calls
that are made meanwhile wait here, in order and with their arguments captured, so their
caller never blocks. If the new instance starts empty, the first of them fails, unless
the holder has already read the error of a call that the loss ended.
"""

import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from rpcbackends._protocol.messages import Id
from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.futures import Future, remember
from rpcbackends._runtime.modes import Modes
from rpcbackends._runtime.unread import Unread
from rpcbackends._scheduling.outcome import MakeError, Outcome
from rpcbackends._scheduling.signals import shielded
from rpcbackends.errors import (
    ActorRestartedError,
    RpcCancelledError,
    RpcTimeoutError,
    WorkerLostError,
)
from rpcbackends.rpc.rref import RRef


class Restoring(NamedTuple):
    """While `on_restart` runs, its own calls go straight to the new instance."""

    restarter: Id
    actor_ref: RRef[None]
    calls: list[Future[Any]]


restoring: contextvars.ContextVar[Restoring | None] = contextvars.ContextVar(
    "restoring", default=None
)


@dataclasses.dataclass(slots=True)
class LossWitness:
    """Sees each error that the program reads. It must not keep the actor alive."""

    known: set[int]
    worker: int
    is_alive: Callable[[int], bool]

    def __call__(self, error: BaseException) -> None:
        if isinstance(error, WorkerLostError) and not self.is_alive(self.worker):
            self.known.add(self.worker)


class WaitingCall:
    """A call that awaits the next instance. `outcome` gets what `start` returns."""

    def __init__(self, agent: Agent, what: str, start: Callable[[], Any]) -> None:
        self.outcome = Outcome()
        self._agent = agent
        self._what = what
        self._is_cancelled = False
        in_modes = functools.partial(Modes.of_this_thread().run, start)
        # Whoever pops this ends the wait: the new instance, a timeout or a cancel.
        self._start = [functools.partial(contextvars.copy_context().run, in_modes)]

    def end(self, failure: MakeError | None) -> bool:
        """Start the call, or fail it. Return False if its wait had already ended."""
        try:
            start, value = self._start.pop(), None
        except IndexError:
            return False
        try:
            value = start() if failure is None else None
        except BaseException as error:
            failure = remember(error)
        self.outcome.settle(value, failure)
        return True

    def time_out_after(self, seconds: float, worker: str) -> None:
        why = f"{self._what} timed out after {seconds:g} s while {worker} was replaced"
        failure = functools.partial(RpcTimeoutError, why)
        expire = functools.partial(self._agent.callbacks.submit, self.end, failure)
        self.outcome.when_done(self._agent.timers.call_later(seconds, expire).cancel)

    def as_future(self) -> Future[Any]:
        """Return a future that follows the one that `start` returns."""
        host = self._agent.calls.future_host._replace(cancel_call=self._cancel)
        future: Future[Any] = Future(host, call_id=-1)

        def copy(inner: Future[Any]) -> None:
            failure = inner.outcome.failure
            future.settle(
                None if failure else inner.value(), failure, inner.cancelled()
            )

        def follow() -> None:
            if (failure := self.outcome.failure) is None:
                inner = self.outcome.result()
                inner.outcome.when_done(functools.partial(copy, inner))
            else:
                host.unread.watch(future, unread := Unread(failure, self._what))
                future.settle(None, unread, self._is_cancelled)

        self.outcome.when_done(follow)
        return future

    def _cancel(self, _: int) -> bool:
        self._is_cancelled = bool(self._start)
        why = f"{self._what} was cancelled before it started"
        if self.end(functools.partial(RpcCancelledError, why)):
            return True
        outcome = self.outcome
        return outcome.done and not outcome.failure and outcome.result().cancel()


class Recovery:
    """The state of one handle to a pool's actor. Any thread may use it."""

    def __init__(
        self,
        name: str,
        actor_ref: RRef[None],
        restarter: RRef[Any],
        holder: Id | None,
        is_loss_known: bool | None,
    ) -> None:
        self.actor_ref = actor_ref
        self.restarter = restarter
        self.is_gone = False  # the last search for a new instance failed
        self.is_empty = False  # the next call is to fail, as the state has been lost
        self._has_failed = False  # to be rebuilt, as the next call may find out
        # What the actor may have been told to do. "" stands for other holders' calls.
        self.methods = set() if is_loss_known is None else {""}
        self._name = name
        self._holder = holder or restarter._handle.references.new_id()
        self._known_losses = {self._worker} if is_loss_known else set()
        self._lock = threading.Lock()
        self._waiting: list[WaitingCall] | None = None  # while recovering

    @property
    def _worker(self) -> int:
        return self.actor_ref._handle.owner.incarnation

    def for_a_copy(self) -> tuple[Id | None, bool]:
        """A copy is a holder of its own, unless it is made of a handle that is stale.

        Otherwise each task that was sent that handle would fail, for ever.
        """
        self.methods.add("")
        is_stale = not self.actor_ref._agent().directory.is_alive(self._worker)
        return self._holder if is_stale else None, self._worker in self._known_losses

    def witness(self, agent: Agent, actor_ref: RRef[None]) -> LossWitness:
        worker = actor_ref._handle.owner.incarnation
        return LossWitness(self._known_losses, worker, agent.directory.is_alive)

    def being_restored(self) -> Restoring | None:
        found = restoring.get()
        return found if found and found.restarter == self.restarter._handle.id else None

    @property
    def is_recovering(self) -> bool:
        return self._waiting is not None

    def disable(self) -> None:
        self.restarter.rpc_async().disable()

    def refuse_to_wait(self, agent: Agent) -> NoReturn:
        """Begin to recover, and raise an error that counts as news of the loss."""
        if not agent.directory.is_alive(self._worker):
            self._known_losses.add(self._worker)
        self.wait_in_line(agent, None)
        raise WorkerLostError(
            f"the actor {self._name} was lost, and `remote` cannot wait for the next "
            "on an event loop: await any other call to it first",
            self.actor_ref.owner_name(),
        )

    def is_ready(self, agent: Agent) -> bool:
        return self._waiting is None and agent.directory.is_alive(self._worker)

    @shielded
    def wait_in_line(self, agent: Agent, call: WaitingCall | None) -> None:
        with self._lock:
            if is_first := self._waiting is None:
                self._waiting = []
            if call is not None and self._waiting is not None:
                self._waiting.append(call)
        if is_first:  # on the pool, so that nothing is inherited from this call
            agent.callbacks.submit(self._recover, agent)

    def wake(self, agent: Agent) -> bool:
        """Say whether a call would be answered soon. If not, begin to recover."""
        if self.is_ready(agent) or self.is_empty or self._has_failed:
            return True
        if not self.is_gone:
            self.wait_in_line(agent, None)
        return False

    def _recover(self, agent: Agent) -> None:
        lost, fresh, must_tell = self._worker, self.actor_ref, False
        try:
            if not agent.directory.is_alive(lost):
                if (answer := self._ask_driver(agent)) is None:
                    return
                fresh, must_tell = answer
        except BaseException as error:
            self.is_gone = isinstance(error, WorkerLostError)
            self._has_failed, failure = not self.is_gone, remember(error)
            for call in self._take_waiting(is_last=True):
                call.end(failure)
            return
        stale, self.is_gone, self._has_failed = self.actor_ref, False, False
        self.is_empty = must_tell and lost not in self._known_losses
        if self.is_empty:
            amnesia = self._amnesia(agent)
            # Should no call be left to fail, the next must hear of it afresh.
            self._holder = agent.references.new_id()
        else:
            self.actor_ref = fresh
        while calls := self._take_waiting():
            for call in calls:
                if not self.is_empty:
                    call.end(None)
                    continue
                self.actor_ref, self.is_empty = fresh, False
                if not call.end(amnesia):
                    self.actor_ref, self.is_empty = stale, True

    def _ask_driver(self, agent: Agent) -> tuple[RRef[None], bool] | None:
        """Keep asking only while a call waits, since a shutdown waits for this."""
        ask = self.restarter.rpc_sync(0).replacement_for
        holder = self._holder, agent.me.incarnation
        while (answer := ask(self.actor_ref, self.restarter, holder)) is None:
            with self._lock:
                if all(call.outcome.done for call in self._waiting or ()):
                    self._waiting = None
                    break
        return answer

    def _take_waiting(self, is_last: bool = False) -> list[WaitingCall]:
        """Return the calls to end now. New ones queue behind them, unless `is_last`."""
        with self._lock:
            calls = self._waiting or []
            self._waiting = [] if calls and not is_last else None
        return calls

    def _amnesia(self, agent: Agent) -> MakeError:
        why = (
            f"the actor {self._name} has been built again, and has lost its state, "
            f"since {agent.directory.lost_error(self._worker)}. This call did not run; "
            "later ones will. To restore the state first, use on_restart"
        )
        return functools.partial(ActorRestartedError, why, self.actor_ref.owner_name())
