"""The outcome of work that may not have finished."""

from collections.abc import Callable
from typing import Any

from rpcbackends._process import on_fork
from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.waiting import acquire, new_wakeup_lock
from rpcbackends.errors import ShutdownError

# A failure is kept as a way to make an exception. One kept and raised would pin the
# frames of whoever waited for it, with their RRefs.
MakeError = Callable[[], BaseException]


@shielded
def _make(failure: MakeError) -> BaseException:
    return failure()  # which forgives an exception's class anything, Ctrl-C included


class Forks:
    """How many lie behind this process. The threads of the parent do not come along."""

    count = 0

    @classmethod
    def note(cls) -> None:
        cls.count += 1

    @classmethod
    def refuse_since(cls, count: int) -> None:
        if count != cls.count:
            raise ShutdownError("a forked child cannot wait for its parent's RPC")


on_fork(in_child=Forks.note)


class Outcome:
    """Set once, from any thread. Each step is atomic, so it needs no lock."""

    __slots__ = ("__weakref__", "_callbacks", "_outcomes", "forks")

    def __init__(self) -> None:
        self._outcomes: list[tuple[Any, MakeError | None]] = []
        self._callbacks: list[Callable[[], Any]] = []
        self.forks = Forks.count

    @property
    def done(self) -> bool:
        return bool(self._outcomes)

    @property
    def has_callbacks(self) -> bool:
        return bool(self._callbacks)

    @property
    def failure(self) -> MakeError | None:
        return self._outcomes[0][1] if self._outcomes else None

    def settle(self, value: Any = None, failure: MakeError | None = None) -> bool:
        """Set the outcome and run the callbacks. Returns False if it was set."""
        if not self.claim(value, failure):
            return False
        self.notify()
        return True

    def claim(self, value: Any, failure: MakeError | None) -> bool:
        outcome = (value, failure)
        self._outcomes.append(outcome)
        return self._outcomes[0] is outcome

    def notify(self) -> None:
        callbacks = self._callbacks
        while callbacks:
            try:
                callback = callbacks.pop(0)
            except IndexError:
                return
            callback()

    def when_done(self, callback: Callable[[], Any]) -> None:
        """Call back once: now if it is set, or else on the thread that sets it."""
        self._callbacks.append(callback)
        if self._outcomes and self.withdraw(callback):
            callback()

    def wait(self, timeout: float | None = None) -> bool:
        return bool(self._outcomes) or self._wait(timeout)

    @shielded
    def _wait(self, timeout: float | None) -> bool:
        Forks.refuse_since(self.forks)
        wakeup = new_wakeup_lock()
        wake = wakeup.release
        self._callbacks.insert(0, wake)  # waiters do not queue behind callbacks
        try:
            return bool(self._outcomes) or acquire(wakeup, timeout)
        finally:
            self.withdraw(wake)

    def result(self) -> Any:
        value, failure = self._outcomes[0]
        if failure is not None:
            raise _make(failure)
        return value

    def withdraw(self, callback: Callable[[], Any]) -> bool:
        try:
            self._callbacks.remove(callback)
        except ValueError:  # `notify` took it
            return False
        return True
