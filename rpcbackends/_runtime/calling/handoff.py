"""Lets the thread that waits for a future settle it, which saves waking another.

That takes a fifth off the round trip of a call to an actor.
"""

import threading
from collections.abc import Callable, Mapping

from rpcbackends._runtime.calling.pending import PendingCall
from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.waiting import acquire, new_wakeup_lock


class WaiterHandoff:
    """Each call that ends is given to one of `settle_here` and `settle_later`, once."""

    def __init__(
        self,
        in_flight: Mapping[int, PendingCall],
        settle_here: Callable[[PendingCall], None],
        settle_later: Callable[[PendingCall], None],
    ) -> None:
        self._in_flight = in_flight
        self._settle_here = settle_here
        self._settle_later = settle_later
        self._lock = threading.Lock()
        self._waiters: dict[int, tuple[threading.Lock, list[PendingCall]]] = {}

    def hand_over(self, call: PendingCall) -> None:
        with self._lock:
            if (waiter := self._waiters.pop(call.id, None)) is not None:
                waiter[1].append(call)
        if waiter is None:
            self._settle_later(call)
        else:
            waiter[0].release()

    def dismiss(self, id: int) -> None:
        """Wake the call's waiter with nothing to settle."""
        with self._lock:
            waiter = self._waiters.pop(id, None)
        if waiter is not None:
            waiter[0].release()

    @shielded
    def wait(self, id: int) -> None:
        """Wait for the call and settle it, unless it has ended or has a waiter."""
        wakeup, handed = new_wakeup_lock(), list[PendingCall]()
        if id in self._waiters:
            # This may be a signal handler, during which the first waiter cannot run.
            self.dismiss(id)
            return
        with self._lock:
            if id not in self._in_flight or id in self._waiters:
                return
            self._waiters[id] = wakeup, handed
        try:
            acquire(wakeup, None)
        except BaseException:
            self.dismiss(id)
            if handed:
                self._settle_later(*handed)
            raise
        if handed:
            self._settle_here(*handed)
