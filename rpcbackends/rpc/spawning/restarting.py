"""Rebuilds a pool's actor after its worker has been replaced."""

import threading
from collections.abc import Callable

from rpcbackends._runtime.current import current_agent
from rpcbackends._scheduling.waiting import blocking
from rpcbackends.rpc.rref import RRef

_NEWS_SECONDS = 5.0


class Successors:
    """On the driver: the actor that a pool's handle now leads to, wherever it is."""

    def __init__(
        self, life: RRef[None], make: Callable[[], RRef[None]], wait: Callable[[], None]
    ) -> None:
        self._life = life
        self._make = make
        self._wait = wait
        self._is_renounced = False
        self._lock = threading.Lock()

    def renounce(self) -> None:
        self._is_renounced = True

    def after(self, lost: RRef[None]) -> RRef[None]:
        agent = current_agent()
        directory, dead = agent.directory, lost._handle.owner.incarnation
        # Whoever asks may have noticed the loss before the driver has.
        agent.group.changed.wait_for(
            lambda: not directory.is_alive(dead), _NEWS_SECONDS
        )
        with blocking(), self._lock:
            owner = self._life._handle.owner.incarnation
            if not (directory.is_alive(owner) or self._is_renounced):
                self._wait()
                self._life = self._make()
            return self._life
