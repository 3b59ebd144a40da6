"""A timed circuit breaker, which spares a failing peer and its caller's time."""

import random
import threading
import time
from dataclasses import dataclass

from rpcbackends._arguments import check_positive
from rpcbackends.service.codes import ReturnCode, ServiceError

# Codes that the caller's own input or settings cannot explain.
PEER_FAULTS = frozenset(
    {
        ReturnCode.NO_RETURN,
        ReturnCode.TIMEOUT,
        ReturnCode.UNAVAILABLE,
        ReturnCode.INVALID_RESPONSE,
        ReturnCode.RESPONSE_SHAPE,
        ReturnCode.RESPONSE_DESERIALIZATION,
        ReturnCode.HANDLER_TIMEOUT,
        ReturnCode.OVERLOADED,
        ReturnCode.WRONG_RESPONSE_VERSION,
        ReturnCode.RATE_LIMITED,
        ReturnCode.MISADDRESSED,
        ReturnCode.UNKNOWN_ERROR,
    }
)

# Drawing from the global generator would disturb a seeded program.
_jitter = random.SystemRandom()


@dataclass(frozen=True, kw_only=True)
class Backoff:
    """After `failures` peer faults in a row, skip the peer for `initial` seconds.

    Then one call goes through. If it fails too, the pause doubles, up to `maximum`.
    Each pause is shortened by up to a fifth, at random.
    """

    failures: int = 3
    initial: float = 1.0
    maximum: float = 60.0

    def __post_init__(self) -> None:
        check_positive(**vars(self))


class Breaker:
    def __init__(self, backoff: Backoff | None) -> None:
        self._backoff = backoff
        self._lock = threading.Lock()
        self._faults = 0
        self._last_fault = ReturnCode.NO_RETURN
        self._pause = 0.0
        self._reopens = 0.0
        self._is_probing = False

    def enter(self) -> bool:
        """Raise if the peer is being skipped; say whether this call is the probe."""
        with self._lock:
            if not self._pause:
                return False
            left = self._reopens - time.monotonic()
            if left > 0 or self._is_probing:
                raise ServiceError(
                    ReturnCode.BACKOFF,
                    f"skipped for {max(left, 0):.3g} s more, after {self._faults} "
                    f"failures, the last with {self._last_fault.name}",
                )
            self._is_probing = True
            return True

    def leave(self, is_probe: bool, code: ReturnCode, is_fault: bool) -> None:
        if (backoff := self._backoff) is None:
            return
        with self._lock:
            if is_probe:
                self._is_probing = False
            if code is ReturnCode.SUCCESS:
                self._faults, self._pause = 0, 0.0
            elif is_fault:
                self._faults += 1
                self._last_fault = code
                if is_probe or (not self._pause and self._faults >= backoff.failures):
                    pause = max(2 * self._pause, backoff.initial)
                    self._pause = min(pause, backoff.maximum)
                    jittered = self._pause * _jitter.uniform(0.8, 1)
                    self._reopens = time.monotonic() + jittered
