"""torch futures that can be interrupted and awaited, and that keep error types."""

import asyncio
import contextlib
import functools
import logging
import threading
import traceback
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import torch

from rpcbackends.core.current import find_agent
from rpcbackends.scheduling.outcome import MakeError, Outcome
from rpcbackends.wire.failures import copy_error

logger = logging.getLogger(__name__)

T = TypeVar("T")
S = TypeVar("S")

# A long chain of `then` continues on a new thread, before it overflows the stack.
_DEEPEST_CHAIN = 40
_NativeFuture: Any = torch._C.Future


class _Chain(threading.local):
    depth = 0


_chain = _Chain()


class Future(torch.futures.Future[T]):
    """Waiting and callbacks are ours. The native future is completed beside them,
    for `collect_all`, `wait_all` and whatever else reads it from C++.
    """

    __slots__ = ("_cell",)

    def __init__(self) -> None:
        _NativeFuture.__init__(self, [])
        self._cell = Outcome()

    def done(self) -> bool:
        return self._cell.done

    def wait(self) -> T:
        self._cell.wait()
        return self._cell.result()

    def value(self) -> T:
        if not self._cell.done:
            raise RuntimeError("the future has no value yet: use wait()")
        return self._cell.result()

    def set_result(self, result: T) -> None:
        self.settle(result, None)

    def set_exception(self, result: Any) -> None:
        if not isinstance(result, BaseException):
            raise TypeError(f"{result!r} is not an exception")
        self.settle(None, remember(result))

    def settle(self, value: Any, failure: MakeError | None) -> None:
        if not self._cell.claim(value, failure):
            raise RuntimeError("Future can only be marked completed once")
        if _chain.depth < _DEEPEST_CHAIN:
            self._announce(value, failure)
        else:
            threading.Thread(
                target=self._announce,
                args=(value, failure),
                name="rpcbackends-callbacks",
                daemon=True,
            ).start()

    def _announce(self, value: Any, failure: MakeError | None) -> None:
        _chain.depth += 1
        try:
            self._cell.notify()
            if failure is not None:
                _NativeFuture._set_unwrap_func(self, _raise)
            _NativeFuture.set_result(self, value if failure is None else failure)
        finally:
            _chain.depth -= 1

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        bound = _with_this_thread_state(callback)

        def run() -> None:
            try:
                bound(self)
            except Exception:
                logger.exception("a future's callback failed")

        self._cell.when_done(run)

    def then(self, callback: Callable[[Any], S]) -> "Future[S]":
        bound = _with_this_thread_state(callback)
        following: Future[S] = Future()

        def run() -> None:
            try:
                outcome: tuple[Any, MakeError | None] = bound(self), None
            except BaseException as error:
                outcome = None, remember(error)
            following.settle(*outcome)

        self._cell.when_done(run)
        return following

    def __await__(self) -> Generator[Any, None, T]:
        if not self._cell.done:
            loop = asyncio.get_running_loop()
            finished = asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(finished.set)

            self._cell.when_done(wake)
            yield from finished.wait().__await__()
        return self._cell.result()


def remember(error: BaseException) -> MakeError:
    """Keep an exception for raising later, with its traceback as text."""
    template = copy_error(error)
    if error.__traceback__ is not None and template is not error:
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        if not getattr(template, "__notes__", None):
            template.add_note(f"First raised at:\n{frames}")
    return functools.partial(copy_error, template)


def _raise(failure: MakeError) -> None:
    raise failure()


def _with_this_thread_state(callback: Callable[[Any], S]) -> Callable[[Any], S]:
    if not callable(callback):
        raise TypeError(
            f"incompatible function arguments: {callback!r} is not callable"
        )
    grad_enabled = torch.is_grad_enabled()
    if (agent := find_agent()) is not None:
        for extension in agent.extensions.values():
            callback = extension.bind(callback)

    def bound(future: Any) -> S:
        with torch.set_grad_enabled(grad_enabled):
            return callback(future)

    return bound
