"""Logs an error, once, if whatever holds it goes without anyone having read it."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

from rpcbackends._scheduling.outcome import MakeError
from rpcbackends._scheduling.signals import finalize
from rpcbackends.errors import RpcCancelledError, ShutdownError
from rpcbackends.observe.logs import RuntimeLogger

logger = RuntimeLogger(__name__)


Witness = Callable[[BaseException], None]


@dataclasses.dataclass
class Witnessed:
    """A failure whose exception is shown to a witness when the program gets it."""

    failure: MakeError
    witness: Witness

    def __call__(self) -> BaseException:
        self.witness(error := self.failure())
        return error


class Unread:
    """A failure that notes whether its exception was ever made, and so read."""

    def __init__(self, failure: MakeError, what: str, function: str = "") -> None:
        self.is_read = False
        self._failure = failure
        self._what = what
        self._function = function

    def __call__(self) -> BaseException:
        self.is_read = True
        return self._failure()

    def peek(self) -> BaseException:
        """Read it on the program's behalf, which no witness counts as its knowing."""
        self.is_read, failure = True, self._failure
        return (failure.failure if isinstance(failure, Witnessed) else failure)()

    def log_if_unread(self) -> None:
        if not self.is_read:
            error = self.peek()
            # The program itself asked for these.
            if not issubclass(type(error), RpcCancelledError | ShutdownError):
                headline = f"nobody read the error of {self._what}"
                logger.unread(headline, error, self._function)


class UnreadErrors:
    """Watches the futures and values that hold failures. Any thread may use it."""

    def __init__(self, when_dropped: Callable[[Any, Callable[[], Any]], None]) -> None:
        self._when_dropped = when_dropped
        self._holders: dict[Unread, weakref.ref[Any]] = {}
        self._is_closed = False

    def watch(self, holder: Any, failure: Unread) -> None:
        if self._is_closed:
            finalize(holder, failure.log_if_unread)
            return
        self._holders[failure] = weakref.ref(holder)
        self._when_dropped(holder, lambda: self._check(failure))

    def close(self) -> None:
        """A future can be read after a shutdown, so it has until the process exits."""
        self._is_closed = True
        for failure, reference in self._holders.copy().items():
            if (holder := reference()) is None or failure.is_read:
                self._check(failure)
            elif self._holders.pop(failure, None) is not None:
                finalize(holder, failure.log_if_unread)

    def _check(self, failure: Unread) -> None:
        if self._holders.pop(failure, None) is not None:
            failure.log_if_unread()
