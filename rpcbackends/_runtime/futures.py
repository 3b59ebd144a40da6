"""torch futures that can be interrupted and awaited, and that keep error types."""

import concurrent.futures
import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import torch

from rpcbackends._arguments import check_seconds
from rpcbackends._runtime.jobs import Job, served
from rpcbackends._runtime.loops import on_this_loop, until_done
from rpcbackends._runtime.modes import Modes
from rpcbackends._runtime.unread import Unread, UnreadErrors
from rpcbackends._scheduling import signals
from rpcbackends._scheduling.outcome import Forks, MakeError, Outcome
from rpcbackends._scheduling.signals import interruptible, shielded
from rpcbackends._torch import NativeFuture, never_compiled, set_future_unwrapper
from rpcbackends._wire.failures import copy_error
from rpcbackends.errors import RpcTimeoutError
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.observe.tracebacks import attempt, traceback_of

logger = RuntimeLogger(__name__)

T = TypeVar("T")
S = TypeVar("S")
Binder = Callable[[Callable[..., Any]], Callable[..., Any]]
# Surrounds a wait, given whether that blocks its thread, and raises if it cannot end.
Guard = Callable[[bool], contextlib.AbstractContextManager[Any]]

# A long chain of `then` continues on a new thread, before it overflows the stack.
_DEEPEST_CHAIN = 40

# Each wraps a callback so that it runs with the attaching thread's state. They are
# those of the running agent's extensions.
binders: list[Binder] = []
# The running agent's, for the errors of callbacks, which belong to no call.
unread_errors: list[UnreadErrors] = []


class _Chain(threading.local):
    depth = 0


_chain = _Chain()


class Future(torch.futures.Future[T]):
    """Waiting and callbacks are ours. The native future is completed beside them,
    for `collect_all`, `wait_all` and whatever else reads it from C++.
    """

    __slots__ = ("await_call", "call_id", "cancel_call", "outcome")

    call_id: int
    guard: Guard | None = None
    is_cancelled = False
    _reminders: dict[Any, Callable[[], None]] | None = None  # by asyncio's callback

    def __init__(self) -> None:
        NativeFuture.__init__(self, [])
        self.outcome = Outcome()
        self.await_call: Callable[[int], None] | None = None
        self.cancel_call: Callable[[int], bool] | None = None

    def done(self) -> bool:
        return self.outcome.done

    @never_compiled
    def wait(self, timeout: float | None = None) -> T:
        """Return the value. After `timeout` seconds it raises, and the call goes on."""
        if timeout is not None or self.guard is not None:
            self._wait_at_most(timeout)
        elif self.await_call is not None and self.outcome.forks == Forks.count:
            self.await_call(self.call_id)
        self.outcome.wait()
        return self.outcome.result()

    result = wait

    @shielded
    def _wait_at_most(self, timeout: float | None) -> None:
        if timeout is not None:
            check_seconds("timeout", timeout)
        with self.guarding(blocks=True):
            if not self.outcome.wait(timeout):
                raise RpcTimeoutError(
                    f"the wait for a future timed out after {timeout:g} s"
                )

    def guarding(self, blocks: bool) -> contextlib.AbstractContextManager[Any]:
        if self.guard is None or self.outcome.done:
            return contextlib.nullcontext()
        return self.guard(blocks)

    @shielded
    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait, and return the error or None."""
        self._wait_at_most(timeout)
        return None if (failure := self.outcome.failure) is None else failure()

    @shielded
    def cancel(self) -> bool:
        """Fail with `RpcCancelledError` and tell the callee, unless the call has ended.

        A future from `then` cancels the call that it follows.
        """
        if self.cancel_call is not None and not self.outcome.done:
            was_cancelled = self.is_cancelled
            self.is_cancelled = True  # already, for the callbacks that this runs
            self.is_cancelled = self.cancel_call(self.call_id) or was_cancelled
        return self.is_cancelled

    def cancelled(self) -> bool:
        return self.is_cancelled and self.outcome.failure is not None

    @shielded
    def as_concurrent(self) -> "concurrent.futures.Future[T]":
        """Return a `concurrent.futures.Future` that ends, and cancels, with this."""
        other: concurrent.futures.Future[T] = concurrent.futures.Future()

        def copy_outcome() -> None:
            if self.cancelled():
                other.cancel()
            if other.set_running_or_notify_cancel():
                if (failure := self.outcome.failure) is None:
                    other.set_result(self.outcome.result())
                else:
                    other.set_exception(failure())

        other.add_done_callback(lambda _: other.cancelled() and self.cancel())
        self.outcome.when_done(copy_outcome)
        return other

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
        # `asyncio.wait` takes any future, but counts on being called back on its loop.
        if getattr(callback, "__module__", None) == "asyncio.tasks":
            remind = functools.partial(on_this_loop(callback), self)
            self._reminders = {**(self._reminders or {}), callback: remind}
            self.outcome.when_done(remind)
        else:
            self.add_own_callback(_allowing_signals(callback))

    @shielded
    def remove_done_callback(self, callback: Callable[[Any], None]) -> int:
        """For `asyncio.wait`, which can remove its own callbacks alone."""
        remind = (self._reminders or {}).pop(callback, None)
        return int(remind is not None and self.outcome.withdraw(remind))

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
        if self.cancel_call is not None:
            following.call_id, following.cancel_call = self.call_id, self.cancel_call
        if self.guard is not None:
            following.guard = self.guard

        def run() -> None:
            try:
                value = bound(self)
            except BaseException as error:
                failure = Unread(remember(error), "a callback given to then")
                if signals.raised_by_handler(error) is None:
                    for unread in unread_errors:
                        unread.watch(following, failure)
                following.settle(None, failure)
                _pass_on_if_a_signal(error)
            else:
                following.settle(value, None)

        self.outcome.when_done(run)
        return following

    def __await__(self) -> Generator[Any, None, T]:
        with self.guarding(blocks=False):
            yield from until_done(self.outcome).__await__()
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
    return functools.partial(_run_for, served.get(), Modes.of_this_thread(), callback)


def _run_for(job: Job | None, modes: Modes, callback: Any, future: Any) -> Any:
    token = served.set(job)
    try:
        return modes.run(callback, future)
    finally:
        served.reset(token)
