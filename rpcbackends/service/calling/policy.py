"""How far a caller trusts a peer, how long it waits, and when it skips one."""

import random
import threading
import time
from dataclasses import dataclass
from typing import Literal

from rpcbackends._arguments import check_choice, check_positive
from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.serializer import COMPRESSIONS, Compression


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What a call sends, and what it does with the answer. Times are in seconds."""

    timeout: float = 30.0
    # None means the same as `timeout`.
    backward_timeout: float | None = None
    send_gradients: bool = True
    # For the gradients that come back. "discard" does not wait for them.
    gradients: Literal["use", "clip", "discard"] = "use"
    max_gradient_norm: float = 1.0
    on_failure: Literal["raise", "zeros"] = "raise"
    # For NaN and infinity, in outputs and in gradients.
    non_finite: Literal["raise", "zero", "allow"] = "raise"
    compression: Compression = None
    # Ask for evaluation mode, as `eval()` on a `RemoteHandler` does.
    evaluation: bool = False

    def __post_init__(self) -> None:
        if self.timeout is None:
            raise ValueError("a call to a stranger needs a timeout")
        check_positive(
            timeout=self.timeout,
            backward_timeout=self.backward_timeout,
            max_gradient_norm=self.max_gradient_norm,
        )
        check_choice("gradients", self.gradients, ("use", "clip", "discard"))
        check_choice("on_failure", self.on_failure, ("raise", "zeros"))
        check_choice("non_finite", self.non_finite, ("raise", "zero", "allow"))
        check_choice("compression", self.compression, COMPRESSIONS)
        if self.gradients == "clip" and self.non_finite == "allow":
            raise ValueError('gradients="clip" cannot bound NaN: do not "allow" it')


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
    """One peer's circuit breaker, as `Backoff` describes. Any thread may use it."""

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
