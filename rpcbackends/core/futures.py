"""torch futures that can be interrupted and awaited, and that keep error types."""

import asyncio
import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import torch

from rpcbackends.core.modes import Modes
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.observe.tracebacks import attempt, traceback_of
from rpcbackends.scheduling import signals
from rpcbackends.scheduling.outcome import MakeError, Outcome
from rpcbackends.scheduling.signals import interruptible, shielded
from rpcbackends.torch_adapter import NativeFuture, never_compiled, set_future_unwrapper
from rpcbackends.wire.failures import copy_error

logger = RuntimeLogger(__name__)

T = TypeVar("T")
S = TypeVar("S")
Binder = Callable[[Callable[..., Any]], Callable[..., Any]]

# A long chain of `then` continues on a new thread, before it overflows the stack.
_DEEPEST_CHAIN = 40

# Each wraps a callback so that it runs with the attaching thread's state. They are
# those of the running agent's extensions.
binders: list[Binder] = []


class _Chain(threading.local):
    depth = 0


_chain = _Chain()


class Future(torch.futures.Future[T]):
    """Waiting and callbacks are ours. The native future is completed beside them,
    for `collect_all`, `wait_all` and whatever else reads it from C++.
    """

    __slots__ = ("outcome",)

    def __init__(self) -> None:
        NativeFuture.__init__(self, [])
        self.outcome = Outcome()

    def done(self) -> bool:
        return self.outcome.done

    @never_compiled
    def wait(self) -> T:
        self.outcome.wait()
        return self.outcome.result()

    def value(self) -> T:
        if not self.outcome.done:
            raise RuntimeError("the future has no value yet: use wait()")
        return self.outcome.result()

    def set_result(self, result: T) -> None:
        self.settle(result, None)

    @shielded
    def set_exception(self, result: Any) -> None:
        if not isinstance(result, BaseException):
            raise TypeError(f"{result!r} is not an exception")
        self.settle(None, remember(result))

    @shielded
    def settle(self, value: Any, failure: MakeError | None) -> None:
        if not self.outcome.claim(value, failure):
            raise RuntimeError("Future can only be marked completed once")
        if _chain.depth >= _DEEPEST_CHAIN:
            with contextlib.suppress(RuntimeError):  # with no thread, go deeper
                threading.Thread(
                    target=self._announce,
                    args=(value, failure),
                    name="rpcbackends-callbacks",
                    daemon=True,
                ).start()
                return
        self._announce(value, failure)

    def _announce(self, value: Any, failure: MakeError | None) -> None:
        _chain.depth += 1
        try:
            # First, so that a callback finds it complete from C++ too.
            if failure is not None:
                set_future_unwrapper(self, _raise)
            NativeFuture.set_result(self, value if failure is None else failure)
        finally:
            try:
                self.outcome.notify()
            finally:
                _chain.depth -= 1

    @shielded
    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self.add_own_callback(_allowing_signals(callback))

    def add_own_callback(self, callback: Callable[[Any], None]) -> None:
        """Like `add_done_callback`, for the runtime's code, which no signal skips."""
        bound = _with_this_thread_state(callback)

        def run() -> None:
            try:
                bound(self)
            except BaseException as error:
                if not _pass_on_if_a_signal(error):
                    logger.failure("a future's callback failed", error)

        self.outcome.when_done(run)

    @shielded
    def then(self, callback: Callable[[Any], S]) -> "Future[S]":
        bound = _with_this_thread_state(_allowing_signals(callback))
        following: Future[S] = Future()

        def run() -> None:
            try:
                value = bound(self)
            except BaseException as error:
                following.settle(None, remember(error))
                _pass_on_if_a_signal(error)
            else:
                following.settle(value, None)

        self.outcome.when_done(run)
        return following

    def __await__(self) -> Generator[Any, None, T]:
        if not self.outcome.done:
            loop = asyncio.get_running_loop()
            finished = asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(finished.set)

            self.outcome.when_done(wake)
            yield from finished.wait().__await__()
        return self.outcome.result()


def remember(error: BaseException) -> MakeError:
    """Keep an exception for raising later, with its traceback as text."""
    template = copy_error(error)

    def note_origin() -> None:
        if not getattr(template, "__notes__", None):
            frames = "".join(traceback.format_tb(traceback_of(error))).rstrip()
            template.add_note(f"First raised at:\n{frames}")

    if traceback_of(error) is not None and template is not error:
        attempt(note_origin, None)
    return functools.partial(copy_error, template)


def _raise(failure: MakeError) -> None:
    raise failure()


def _pass_on_if_a_signal(error: BaseException) -> bool:
    """A Ctrl-C that lands in a callback is meant for the program too."""
    if (raised := signals.raised_by_handler(error)) is not None:
        signals.raise_later(raised)
    return raised is not None


def _allowing_signals(callback: Callable[[Any], S]) -> Callable[[Any], S]:
    if not callable(callback):
        raise TypeError(
            f"incompatible function arguments: {callback!r} is not callable"
        )
    return functools.partial(interruptible, callback)


def _with_this_thread_state(callback: Callable[[Any], S]) -> Callable[[Any], S]:
    for bind in binders:
        callback = bind(callback)
    return functools.partial(Modes.of_this_thread().run, callback)
