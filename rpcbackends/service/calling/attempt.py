"""One call in progress."""

import time
from dataclasses import dataclass, field
from typing import Any

from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.stats import Usage


@dataclass
class Attempt:
    """One call's deadline and usage, and the means for another thread to cancel it."""

    usage: Usage
    deadline: float
    is_cancellable: bool = False
    is_cancelled: bool = False
    _rpc: Any = field(default=None, repr=False)

    def cancel(self) -> None:
        self.is_cancelled = True
        if (rpc := self._rpc) is not None:
            rpc.cancel()

    def follow(self, rpc: Any) -> None:
        self._rpc = rpc
        if self.is_cancelled and rpc is not None:
            rpc.cancel()

    def seconds_left(self) -> float:
        if self.is_cancelled:
            raise ServiceError(ReturnCode.CANCELLED, "the caller stopped waiting")
        if (left := self.deadline - time.monotonic()) <= 0:
            allowed = self.deadline - self.usage.started
            raise ServiceError(ReturnCode.TIMEOUT, f"no reply within {allowed:.3g} s")
        return left
