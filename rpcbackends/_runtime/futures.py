"""torch futures that can be interrupted and awaited, and that keep error types.

torch's own future waits in C++, where Ctrl-C cannot reach it, and turns a callback's
error into a `RuntimeError`. So waiting and callbacks are done here, on an `Outcome`,
and the native future is completed beside it for whatever reads it from C++.

Python has no way to mark a native future as failed: torch's `set_exception`, like
ours, completes it with a value that raises when it is unwrapped. C++'s `collect_all`
takes that for a success, so `collect_all` here stands in for it while RPC runs.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import threading
import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch

from rpcbackends._arguments import check_seconds
from rpcbackends._cuda_sync import catch_up_streams
from rpcbackends._runtime.extensions import Extension
from rpcbackends._runtime.jobs import Job, current_job, task_scope
from rpcbackends._runtime.loops import on_this_loop, until_done
from rpcbackends._runtime.modes import Modes
from rpcbackends._runtime.unread import Unread, UnreadErrors
from rpcbackends._scheduling import signals
from rpcbackends._scheduling.outcome import Forks, MakeError, Outcome
from rpcbackends._scheduling.signals import interruptible, shielded
from rpcbackends._scheduling.threads import start_thread
from rpcbackends._torch import NativeFuture, never_compiled, set_future_unwrapper
from rpcbackends._wire.failures import copy_error
from rpcbackends.errors import RpcTimeoutError
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.observe.tracebacks import attempt, traceback_of

logger = RuntimeLogger(__name__)

T = TypeVar("T")
S = TypeVar("S")
Callback = Callable[[Any], S]  # is given the future
# Surrounds a wait for a call, given the call's id and whether the wait blocks its
# thread. It raises if the call could never end.
Guard = Callable[[int, bool], contextlib.AbstractContextManager[None]]

# A long chain of `then` continues on a new thread, before it overflows the stack.
_DEEPEST_CHAIN = 40


class _Chain(threading.local):
    depth = 0


_chain = _Chain()


class FutureHost(NamedTuple):
    """What the futures of one agent need of it."""

    extensions: Mapping[str, Extension]  # which carry thread state into callbacks
    unread: UnreadErrors
    cancel_call: Callable[[int], bool]

    def bind(self, callback: Callback[S]) -> Callback[S]:
        """Return a callback that runs in the state that this thread is in now."""
        for extension in self.extensions.values():
            callback = extension.bind(callback)
        # A task that a job has started may serve others too, as may its callbacks.
        job = None if task_scope.get() else current_job.get()
        modes = Modes.of_this_thread()
        return functools.partial(_run_for, job, modes, callback)


class Future(torch.futures.Future[T]):
    """The result of a call, which may not have arrived yet.

    `rpc_async` and an actor's methods return one; do not construct it yourself. It is a
    `torch.futures.Future` that any thread may wait for, that Ctrl-C can interrupt, and
    that can be awaited or given to `asyncio.wait`. `torch.futures.wait_all` and
    `collect_all` fail as soon as one such future has, with its error.

    An error that nobody reads is logged once, when its future is dropped or at exit.
    The log record has the error's type as `unread_error`.
    """

    __slots__ = ("_await_call", "_call_id", "_guard", "_host", "outcome")

    _is_cancelled = False
    _reminders: dict[Any, Callable[[], None]] | None = None  # by asyncio's callback

    def __init__(
        self,
        host: FutureHost,
        call_id: int | None = None,
        guard: Guard | None = None,
        await_call: Callable[[int], None] | None = None,
    ) -> None:
        # `call_id` names the call that `cancel` cancels. `await_call` lets a waiter
        # complete the future itself.
        NativeFuture.__init__(self, [])
        self.outcome = Outcome()
        self._host = host
        self._call_id = call_id
        self._guard = guard
        self._await_call = await_call

    def done(self) -> bool:
        """Say whether the future has a value or an error yet."""
        return self.outcome.done

    @never_compiled
    def wait(self, timeout: float | None = None) -> T:
        """Wait for the value and return it, or raise the call's error.

        `result` is another name for this method.

        Raises:
            RpcTimeoutError: `timeout` seconds have passed. That ends only this wait,
                and the call goes on.
        """
        if timeout is not None or self._guard is not None:
            self._wait_at_most(timeout)
        elif self._await_call is not None and self.outcome.forks == Forks.count:
            self._await_call(cast(int, self._call_id))
        self.outcome.wait()
        return self.value()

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

    def guarding(self, blocks: bool) -> contextlib.AbstractContextManager[None]:
        """Surround a wait for this future, and raise if that would be a deadlock."""
        if self._guard is None or self._call_id is None or self.outcome.done:
            return contextlib.nullcontext()
        return self._guard(self._call_id, blocks)

    @shielded
    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait as `wait` does, and return the call's error, or None."""
        self._wait_at_most(timeout)
        return None if (failure := self.outcome.failure) is None else failure()

    @shielded
    def cancel(self) -> bool:
        """Cancel the call, unless it has ended, and say whether it is cancelled.

        The future fails at once with `RpcCancelledError`. This does not wait for the
        callee, so True does not prove that the function never ran. When the cancel
        reaches the callee:

        - A call that has not started never starts.
        - A plain function runs on, and can ask `rpc.cancelled()`.
        - A coroutine gets `CancelledError`, and a generator gets `GeneratorExit`.
        - The calls and streams that the function has opened are cancelled too, except
          those of `remote`. New ones are also cancelled until the function has learnt
          of the cancel in one of the ways above. After that it can make calls to clean
          up.
        - The asyncio tasks that the function has started go on, with their calls,
          unless asyncio cancels them with it, as `gather` does.

        A future from `then` cancels the call that it follows. Cancelling an asyncio
        task that awaits a future, as `asyncio.wait_for` does, leaves the call running.
        """
        if self._call_id is None or self.outcome.done:
            return self.cancelled()
        return self._host.cancel_call(self._call_id) or self.cancelled()

    def cancelled(self) -> bool:
        """Say whether the future failed because its call was cancelled."""
        return self._is_cancelled and self.outcome.failure is not None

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
        """Return the value of a future that is done, or raise its error."""
        if not self.outcome.done:
            raise RuntimeError("the future has no value yet: use wait()")
        catch_up_streams(value := self.outcome.result())
        return value

    def set_result(self, result: T) -> None:
        """Complete the future with a value, and run its callbacks."""
        self.settle(result, None)

    @shielded
    def set_exception(self, result: Any) -> None:
        """Complete the future with an error, and run its callbacks."""
        if not isinstance(result, BaseException):
            raise TypeError(f"{result!r} is not an exception")
        self.settle(None, remember(result))

    @shielded
    def settle(
        self, value: Any, failure: MakeError | None, is_cancelled: bool = False
    ) -> None:
        """Complete the future, and run its callbacks."""
        if is_cancelled:
            self._is_cancelled = True
        if not self.outcome.claim(value, failure):
            raise RuntimeError("Future can only be marked completed once")
        if _chain.depth >= _DEEPEST_CHAIN:
            with contextlib.suppress(RuntimeError):  # with no thread, go deeper
                start_thread("callbacks", self._announce, value, failure)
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
        """Like `then`, but return nothing. An error in the callback is logged."""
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
        bound = self._host.bind(callback)

        def run() -> None:
            try:
                bound(self)
            except BaseException as error:
                if not _pass_on_if_a_signal(error):
                    logger.unread("a future's callback failed", error)

        self.outcome.when_done(run)

    @shielded
    def then(self, callback: Callable[[Any], S]) -> "Future[S]":
        """Call `callback(self)` when this future ends, and return a future of that.

        The callback runs on the thread that completes the future, which for a call is
        one of the runtime's pool, or at once if the future is done. It runs in the
        grad, inference and autocast modes and the autograd context of the code that
        attached it. An error that it raises keeps its type.
        """
        bound = self._host.bind(_allowing_signals(callback))
        following: Future[S] = Future(self._host, self._call_id, self._guard)

        def run() -> None:
            try:
                value = bound(self)
            except BaseException as error:
                failure = Unread(remember(error), "a callback given to then")
                if signals.raised_by_handler(error) is None:
                    self._host.unread.watch(following, failure)
                following.settle(None, failure, self._is_cancelled)
                _pass_on_if_a_signal(error)
            else:
                following.settle(value, None)

        self.outcome.when_done(run)
        return following

    def __await__(self) -> Generator[Any, None, T]:
        with self.guarding(blocks=False):
            yield from until_done(self.outcome).__await__()
        return self.value()


def collect_all(original: Callable[[Any], Any], futures: Sequence[Any]) -> Any:
    """Return a future of the list, complete when all are or when one has failed."""
    is_list = isinstance(futures, Sequence)
    first = (
        next((f for f in futures if isinstance(f, Future)), None) if is_list else None
    )
    if first is None or not all(isinstance(f, NativeFuture) for f in futures):
        return original(futures)
    return _collect(first._host, list(futures))


@shielded
def _collect(host: FutureHost, futures: list[Any]) -> Future[list[Any]]:
    combined: Future[list[Any]] = Future(host)
    successes, failures = itertools.count(1), itertools.count(1)

    @shielded
    def on_done(future: Any) -> None:
        try:
            future.value()
        except BaseException as error:
            if next(failures) == 1:
                combined.set_exception(error)
        else:
            if next(successes) == len(futures):
                combined.set_result(futures)

    for future in futures:
        if isinstance(future, Future):
            future.outcome.when_done(functools.partial(on_done, future))
        else:
            future.add_done_callback(on_done)
    return combined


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


def _run_for(job: Job | None, modes: Modes, callback: Any, future: Any) -> Any:
    token = current_job.set(job)
    try:
        return modes.run(callback, future)
    finally:
        current_job.reset(token)
