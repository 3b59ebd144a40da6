"""Builds a pool's actor again, after its worker has been replaced."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from typing import Any

from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.futures import Future
from rpcbackends._scheduling.waiting import blocking
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.rpc.actors import ActorHandle
from rpcbackends.rpc.recovery import Restoring, restoring
from rpcbackends.rpc.rref import RRef

logger = RuntimeLogger(__name__)

_LOSS_NOTICE_SECONDS = 5.0


class ActorRestarter:
    """Knows the current instance of one of a pool's actors. It lives on the driver.

    Every copy of the handle asks it, by a call that belongs to no context, once the
    actor's worker is lost. The actor is built again just once for each loss.
    """

    def __init__(
        self,
        name: str,
        actor_ref: RRef[None],
        wait: Callable[[], bool],
        make: Callable[[], RRef[None]],
        on_restart: Callable[[ActorHandle], object] | None,
    ) -> None:
        self._name = name
        self._actor_ref = actor_ref
        self._wait = wait
        self._make = make
        self._on_restart = on_restart
        self._told: set[object] = set()  # the holders that know of this instance
        self._is_disabled = False
        self._lock = threading.Lock()

    def disable(self) -> None:
        """Build no more actors, because a handle has closed this one."""
        self._is_disabled = True

    def replacement_for(
        self, lost: RRef[None], myself: RRef[Any], holder: object
    ) -> tuple[RRef[None], bool] | None:
        """Return the actor that follows `lost`, and whether its holder must be told.

        Returns None, after a moment, if the worker has yet to come back.
        """
        # Whoever asks may have noticed the loss before the driver has.
        current_agent().group.changed.wait_for(
            lambda: not _is_alive(lost), _LOSS_NOTICE_SECONDS
        )
        with blocking(), self._lock:
            while not (_is_alive(self._actor_ref) or self._is_disabled):
                if not self._wait():
                    return None
                self._rebuild(myself)
            is_news = holder not in self._told and not self._is_disabled
            self._told.add(holder)
            return self._actor_ref, is_news and self._on_restart is None

    def _rebuild(self, myself: RRef[Any]) -> None:
        fresh = self._make()
        try:
            self._restore(fresh, myself)
        except Exception as error:
            if _is_alive(fresh):  # or else the loop builds another
                what = f"the constructor or the on_restart of {self._name} failed"
                logger.failure(what, error)
                error.add_note(f"This call did not run: {what}.")
                raise
        self._actor_ref, self._told = fresh, set()

    def _restore(self, fresh: RRef[None], myself: RRef[Any]) -> None:
        if self._on_restart is None:
            return
        fresh.to_here(0)  # a constructor has no timeout
        calls: list[Future[Any]] = []
        token = restoring.set(Restoring(myself._handle.id, fresh, calls))
        try:
            result = self._on_restart(ActorHandle(fresh, self._name, myself))
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
        finally:
            restoring.reset(token)
        # Its calls too must end before another worker's can start.
        for future in [*calls, result] if isinstance(result, Future) else calls:
            future.outcome.wait()
            if not getattr(future.outcome.failure, "is_read", False):
                future.wait()


def _is_alive(actor_ref: RRef[None]) -> bool:
    return current_agent().directory.is_alive(actor_ref._handle.owner.incarnation)
