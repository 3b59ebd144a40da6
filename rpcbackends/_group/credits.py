"""Back-pressure: a caller may have only so much waiting to start on a callee.

A caller spends credits on each request, and is held back when it has none left. The
callee repays them when the call starts or is dropped. It does not wait for the call to
end, so calls that wait for later calls cannot deadlock.
"""

import math
import threading

from rpcbackends._scheduling.waiting import Notifier

WINDOW_BYTES = 128 << 20
_BATCH_BYTES = WINDOW_BYTES // 4  # repaid together, to save messages
_CALL_OVERHEAD = 2048  # roughly what a queued call costs in objects, on both sides


class Credits:
    """The accounts of both directions between this worker and one peer."""

    def __init__(self, repaid: Notifier) -> None:
        self._lock = threading.Lock()
        self._repaid = repaid
        self._spent = self._owed = 0
        self._window: float = WINDOW_BYTES
        self.is_left = True

    # As the peer's caller.

    def spend(self, size: int) -> None:
        with self._lock:
            self._spent += size + _CALL_OVERHEAD
            self.is_left = self._spent < self._window

    def on_repaid(self, amount: int) -> None:
        with self._lock:
            self._spent -= amount
            self.is_left = self._spent < self._window
        self._repaid.notify()

    def close(self) -> None:
        """Hold no caller back from now on."""
        self._window = math.inf
        self.on_repaid(0)

    # As the peer's callee.

    def release(self, size: int, at_once: bool) -> int:
        """Note that a call has left the queue, and return the amount to repay now."""
        with self._lock:
            self._owed += size + _CALL_OVERHEAD
            if self._owed < (1 if at_once else _BATCH_BYTES):
                return 0
            amount, self._owed = self._owed, 0
            return amount

    def reclaim(self, size: int) -> None:
        """Undo `release`, for a call that is queued again."""
        with self._lock:
            self._owed -= size + _CALL_OVERHEAD
