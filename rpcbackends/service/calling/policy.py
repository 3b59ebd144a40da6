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
    """What a call sends, and what it does with the answer.

    Give one to a client, or give its fields as keywords to `TensorClient.module` or
    `ClientPool.forward`.

    Attributes:
        timeout: The seconds that a Forward may take.
        backward_timeout: The seconds that a Backward may take. None means `timeout`.
        send_gradients: With False, no Backward is sent, and the inputs get zeros.
        gradients: What to do with the gradients that come back. `"use"` takes them as
            they are, and `"clip"` clips them. With `"discard"` the inputs get zeros,
            and the Backward goes on in the background, until the client is closed.
        max_gradient_norm: The joint norm to which `"clip"` clips them.
        on_failure: `"raise"` raises a `ServiceError`. `"zeros"` gives zeros in place of
            the output or the gradients, with the code in the result. Zeros take their
            shape from the schema, so a server that was never reached needs one from
            you. Without a shape, the call raises. No Backward follows a failed Forward.
        non_finite: What to do with NaN and infinity in outputs and gradients. `"raise"`
            fails the call, `"zero"` replaces those values, and `"allow"` keeps them.
        compression: `"float16"` or `"bfloat16"` sends float32 and float64 tensors in
            that type, both ways. A tensor that would overflow travels whole.
        evaluation: Ask for evaluation mode, as `eval()` on a `RemoteHandler` does. A
            pool has only this way to ask.
    """

    timeout: float = 30.0
    backward_timeout: float | None = None
    send_gradients: bool = True
    gradients: Literal["use", "clip", "discard"] = "use"
    max_gradient_norm: float = 1.0
    on_failure: Literal["raise", "zeros"] = "raise"
    non_finite: Literal["raise", "zero", "allow"] = "raise"
    compression: Compression = None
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
    """When a client skips a server that keeps failing.

    A skipped call fails with `BACKOFF`. After a pause, one call goes through, and if
    that fails too, the pause doubles. Each pause is shortened by up to a fifth, at
    random. Errors that the caller's own input could explain do not count.

    Attributes:
        failures: How many failures in a row start the first pause.
        initial: The first pause, in seconds.
        maximum: The longest pause, in seconds.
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
