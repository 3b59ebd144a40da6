"""Waiting for some of many futures, and asking whether one's own call is wanted."""

import collections
import contextlib
import functools
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from rpcbackends._arguments import check_count, check_seconds
from rpcbackends._runtime.futures import Future
from rpcbackends._runtime.jobs import current_scope
from rpcbackends._scheduling.signals import finalizer, shielded
from rpcbackends._scheduling.waiting import Notifier
from rpcbackends._torch import NativeFuture
from rpcbackends.errors import RpcTimeoutError

F = TypeVar("F")


def cancelled() -> bool:
    """In a served function, say whether the call that it serves has been cancelled.

    A cancel cannot stop a plain function, so a long one should ask from time to time.
    Once this has returned True, the function may make calls again, to clean up.
    """
    if (scope := current_scope()) is None or not scope.is_cancelled:
        return False
    scope.knows_of_cancel = True
    return True


@shielded
def wait(
    futures: Iterable[F], count: int = 1, timeout: float | None = None
) -> tuple[list[F], list[F]]:
    """Wait until `count` of the futures have ended, or for `timeout` seconds.

    Returns `(done, pending)`, each in the order given. `done` has all that have
    ended, failed ones included, so it can be longer or shorter than `count`.
    """
    listed = _checked(futures, timeout)
    check_count("count", count)
    count = min(count, len(listed))
    with contextlib.closing(_Endings(listed)) as endings:
        endings.wait_for(count, timeout)
    done: list[F] = []
    pending: list[F] = []
    for future in listed:
        (done if future.done() else pending).append(future)
    return done, pending


def as_completed(futures: Iterable[F], timeout: float | None = None) -> Iterator[F]:
    """Yield each future as it ends, whether with a value or an error.

    Raises:
        RpcTimeoutError: Some are still pending `timeout` seconds after this call.
    """
    listed = _checked(futures, timeout)
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    return _as_they_end(_Endings(listed), len(listed), deadline)


@finalizer
def _as_they_end(endings: "_Endings", total: int, deadline: float) -> Iterator[Any]:
    try:
        for left in range(total, 0, -1):
            if not endings.wait_for(1, deadline - time.monotonic()):
                raise RpcTimeoutError(
                    f"as_completed timed out with {left} of {total} futures pending"
                )
            yield endings.take()
    finally:
        endings.close()


def _checked(futures: Iterable[Any], timeout: float | None) -> list[Any]:
    if timeout is not None:
        check_seconds("timeout", timeout)
    if isinstance(futures, NativeFuture):
        raise TypeError("give a list of futures, not one future")
    listed = list(futures)
    for future in listed:
        if not isinstance(future, NativeFuture):
            raise TypeError(f"only futures can be waited for, not {future!r}")
    return listed


class _Endings:
    """Collects futures in the order that they end."""

    @shielded
    def __init__(self, futures: list[Any]) -> None:
        self.ended: collections.deque[Any] = collections.deque()
        self._changed = Notifier()
        self._watched = {}
        self._left = len(futures)  # that have not been taken
        for place, future in enumerate(futures):
            if isinstance(future, Future):
                note = functools.partial(self._note, place, future)
                self._watched[place] = future, note
                future.outcome.when_done(note)
            else:
                future.add_done_callback(functools.partial(self._note, place, future))

    def _note(self, place: int, future: Any, *_: Any) -> None:
        self._watched.pop(place, None)
        self.ended.append(future)
        self._changed.notify()

    def wait_for(self, count: int, timeout: float | None) -> bool:
        with contextlib.ExitStack() as guards:
            if count == self._left:  # all are needed, so one deadlock is enough
                for future, _ in list(self._watched.values()):
                    guards.enter_context(future.guarding(blocks=True))
            return self._changed.wait_for(lambda: len(self.ended) >= count, timeout)

    def take(self) -> Any:
        self._left -= 1
        return self.ended.popleft()

    @shielded
    def close(self) -> None:
        """Withdraw our callbacks, which a loop of waits would pile on a slow future."""
        for future, note in list(self._watched.values()):
            future.outcome.withdraw(note)
        self._watched.clear()
