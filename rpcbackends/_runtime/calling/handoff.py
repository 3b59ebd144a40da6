"""Lets the thread that waits for a future settle it, which saves waking another."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.waiting import acquire, new_alarm


class Handovers:
    """Each call that ends is given to one of `settle_here` and `settle_later`, once."""

    def __init__(
        self,
        in_flight: Mapping[int, Any],
        settle_here: Callable[[Any], None],
        settle_later: Callable[[Any], None],
    ) -> None:
        self._in_flight = in_flight
        self._settle_here = settle_here
        self._settle_later = settle_later
        self._lock = threading.Lock()
        self._waiters: dict[int, tuple[threading.Lock, list[Any]]] = {}

    def hand_over(self, call: Any) -> None:
        with self._lock:
            if (waiter := self._waiters.pop(call.id, None)) is not None:
                waiter[1].append(call)
        if waiter is None:
            self._settle_later(call)
        else:
            waiter[0].release()

    def dismiss(self, id: int) -> None:
        """The call is being settled in another way."""
        with self._lock:
            waiter = self._waiters.pop(id, None)
        if waiter is not None:
            waiter[0].release()

    @shielded
    def wait(self, id: int) -> None:
        """Wait for the call to end, unless it has or another thread does."""
        alarm, handed = new_alarm(), list[Any]()
        if id in self._waiters:
            # This may be a signal handler, which the first waiter cannot go on before.
            self.dismiss(id)
            return
        with self._lock:
            if id not in self._in_flight or id in self._waiters:
                return
            self._waiters[id] = alarm, handed
        try:
            acquire(alarm, None)
        except BaseException:
            self.dismiss(id)
            if handed:
                self._settle_later(*handed)
            raise
        if handed:
            self._settle_here(*handed)
