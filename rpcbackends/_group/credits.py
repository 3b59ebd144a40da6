"""Back-pressure: a caller may have only so much waiting in a callee's queue."""

import math
import threading

from rpcbackends._scheduling.waiting import Notifier

WINDOW_BYTES = 128 << 20
_CALL_OVERHEAD = 2048  # roughly what a queued call costs in objects, on both sides


class Credits:
    """Both directions between this worker and one peer.

    A call is paid back when it starts to run, not when it ends, so calls that wait
    for later calls cannot deadlock.
    """

    def __init__(self, repaid: Notifier) -> None:
        self._lock = threading.Lock()
        self._repaid = repaid
        self._spent = self._owed = 0
        self._window: float = WINDOW_BYTES
        self.is_left = True

    def spend(self, size: int) -> None:
        with self._lock:
            self._spent += size + _CALL_OVERHEAD
            self.is_left = self._spent < self._window

    def owe(self, size: int) -> int:
        """Note that one of the peer's calls started; return what to pay back now."""
        with self._lock:
            self._owed += size + _CALL_OVERHEAD
            if self._owed < WINDOW_BYTES // 4:
                return 0
            amount, self._owed = self._owed, 0
            return amount

    def repay(self, amount: int) -> None:
        with self._lock:
            self._spent -= amount
            self.is_left = self._spent < self._window
        self._repaid.notify()

    def close(self) -> None:
        self._window = math.inf
        self.repay(0)
