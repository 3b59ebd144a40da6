"""Rebuilds a pool's actor after its worker has been replaced."""

import threading
from collections.abc import Callable

from rpcbackends._runtime.current import current_agent
from rpcbackends._scheduling.waiting import blocking
from rpcbackends.rpc.rref import RRef

_LOSS_NOTICE_SECONDS = 5.0


class ActorRestarter:
    """Knows the current instance of one of a pool's actors. It lives on the driver.

    Every copy of the handle asks it, from a pool thread, once the actor's worker is
    lost. The actor is built again just once for each loss.
    """

    def __init__(
        self,
        actor_ref: RRef[None],
        make: Callable[[], RRef[None]],
        wait: Callable[[], None],
    ) -> None:
        self._actor_ref = actor_ref
        self._make = make
        self._wait = wait
        self._is_disabled = False
        self._lock = threading.Lock()

    def disable(self) -> None:
        """Build no more actors, because a handle has closed this one."""
        self._is_disabled = True

    def replacement_for(self, lost: RRef[None]) -> RRef[None]:
        """Return the actor that follows `lost`, and build it if no caller has yet."""
        agent = current_agent()
        directory, dead = agent.directory, lost._handle.owner.incarnation
        # Whoever asks may have noticed the loss before the driver has.
        agent.group.changed.wait_for(
            lambda: not directory.is_alive(dead), _LOSS_NOTICE_SECONDS
        )
        with blocking(), self._lock:
            owner = self._actor_ref._handle.owner.incarnation
            if not (directory.is_alive(owner) or self._is_disabled):
                self._wait()
                self._actor_ref = self._make()
            return self._actor_ref
