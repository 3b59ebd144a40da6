"""Keeps a failing observer, such as a metrics exporter, from breaking the job."""

import functools
import inspect
import logging
import threading
import time
import traceback
import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeVar, cast, overload

__all__ = ["Guard", "GuardStatus", "guard_statuses"]

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

_guards: "weakref.WeakSet[Guard]" = weakref.WeakSet()
_guards_lock = threading.Lock()


@dataclass(frozen=True)
class GuardStatus:
    """A guard's state. The counts run from its creation or its last reset.

    Attributes:
        name: The guard's name.
        enabled: Whether the guard is on, so that its functions run.
        strict: Whether it was made with `strict=True`.
        failures: How many calls raised.
        skipped: How many calls were skipped while it was off.
        last_error: The type and text of the latest error, or None.
    """

    name: str
    enabled: bool
    strict: bool
    failures: int
    skipped: int
    last_error: str | None


class Guard:
    """A decorator that keeps a failing observer from breaking the job.

    A guarded function that raises returns its fallback instead, and the first such
    error is logged. After `budget` failures the guard is off, and its functions are
    skipped. Other guards are unaffected. `KeyboardInterrupt`, `SystemExit` and task
    cancellation always pass through. The runtime's own metrics and a session's reporter
    run behind guards. Guard only an observer's own code, never the computation that it
    watches::

        exporter = Guard("exporter", budget=2)

        @exporter(fallback=False)
        def export(metrics): ...

    The decorator takes plain functions, coroutine functions and generator functions,
    and these keywords:

    - `fallback` is the value to return in place of a result, by default None.
      `fallback_factory` makes a fresh one each time, and `fallback_from` computes one
      from the call's arguments. A generator that fails ends early, and yields its
      fallback's items if it had yielded nothing.
    - `cleanup=True` runs the function even when the guard is off.

    Args:
        name: The observer's name, for logs and `guard_statuses`.
        strict: Set it for an observer that the user asked for. Its errors are then
            counted and raised, and it is never switched off. It may also be a function,
            which is given each error and says whether to treat that one so.
        budget: The number of failures after which the guard is off.
        cooldown: The seconds after which it is on again. With None, it stays off until
            `reset`.
        on_disable: A function that gets the `GuardStatus` when the guard goes off.
    """

    def __init__(
        self,
        name: str,
        *,
        strict: bool | Callable[[Exception], object] = False,
        budget: int = 1,
        cooldown: float | None = None,
        on_disable: Callable[[GuardStatus], object] | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError('a guard needs a name, as in @Guard("metrics")')
        if budget < 1:
            raise ValueError(f"budget must be at least 1, not {budget}")
        if cooldown is not None and not cooldown > 0:
            raise ValueError(f"cooldown must be positive or None, not {cooldown}")
        if callable(strict) and not _takes_one_argument(strict):
            raise TypeError("strict must be a bool, or a function of the error")
        self.name = name
        self._strict = strict
        self._budget = budget
        self._cooldown = cooldown
        self._on_disable = on_disable
        self._lock = threading.Lock()
        self.reset()
        with _guards_lock:
            _guards.add(self)

    @overload
    def __call__(self, function: Function, /) -> Function: ...

    @overload
    def __call__(
        self,
        /,
        *,
        fallback: Any = None,
        fallback_factory: Callable[[], Any] | None = None,
        fallback_from: Callable[..., Any] | None = None,
        cleanup: bool = False,
    ) -> Callable[[Function], Function]: ...

    def __call__(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        fallback: Any = None,
        fallback_factory: Callable[[], Any] | None = None,
        fallback_from: Callable[..., Any] | None = None,
        cleanup: bool = False,
    ) -> Any:
        """Guard a function. The class describes the keywords."""
        if sum(f is not None for f in (fallback, fallback_factory, fallback_from)) > 1:
            raise TypeError(
                "give fallback or fallback_factory, not both, or fallback_from alone"
            )

        def factory(*args: Any, **kwargs: Any) -> Any:
            if fallback_from is not None:
                return fallback_from(*args, **kwargs)
            return fallback if fallback_factory is None else fallback_factory()

        def decorate(function: Function) -> Function:
            wrapper = _wrapper_for(function)(_Guarded(self, function, factory, cleanup))
            return cast(Function, functools.wraps(function)(wrapper))

        return decorate if function is None else decorate(function)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a plain function once behind the guard. The fallback is None."""
        if self._admit():
            try:
                return function(*args, **kwargs)
            except Exception as error:
                self._fail(error)
        return None

    def status(self) -> GuardStatus:
        """Return a snapshot of the guard's state."""
        with self._lock:
            return GuardStatus(
                name=self.name,
                enabled=self._is_on(),
                strict=not callable(self._strict) and self._strict,
                failures=self._failures,
                skipped=self._skipped,
                last_error=self._last_error,
            )

    def reset(self) -> None:
        """Switch the guard on, with its whole budget and its counts at zero."""
        with self._lock:
            self._off_since: float | None = None
            self._budget_left = self._budget
            self._failures = 0
            self._has_warned = False
            self._skipped = 0
            self._last_error: str | None = None

    def _is_on(self) -> bool:
        if self._off_since is None:
            return True
        off_for = time.monotonic() - self._off_since
        if self._cooldown is None or off_for < self._cooldown:
            return False
        self._off_since = None
        self._budget_left = self._budget
        return True

    def _admit(self) -> bool:
        if self._off_since is None:  # Observers sit on hot paths: skip the lock.
            return True
        with self._lock:
            admitted = self._is_on()
            self._skipped += not admitted
            return admitted

    def _is_strict_about(self, error: Exception) -> bool:
        if not callable(self._strict):
            return self._strict
        try:
            return bool(self._strict(error))
        except Exception:
            logger.warning("strict of %r failed", self.name, exc_info=True)
            return False

    def _fail(self, error: Exception) -> None:
        # Keep only the text: the exception would keep its frames' tensors alive.
        text = "".join(traceback.format_exception_only(error)).strip()
        is_strict = self._is_strict_about(error)
        with self._lock:
            self._failures += 1
            self._last_error = text
            if is_strict:
                raise error
            is_first, self._has_warned = not self._has_warned, True
            self._budget_left -= 1
            switched_off = self._budget_left == 0
            if switched_off:
                self._off_since = time.monotonic()
        if is_first:
            outcome = "is" if switched_off else f"after {self._budget} failures will be"
            logger.warning(
                "The observer %r failed, and %s switched off. The job goes on.",
                self.name,
                outcome,
                exc_info=error,
            )
        if switched_off and self._on_disable is not None:
            try:
                self._on_disable(self.status())
            except Exception:
                logger.warning("on_disable of %r failed", self.name, exc_info=True)


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # some built-ins do not say
        pass
    return True


def guard_statuses() -> list[GuardStatus]:
    """Return the status of every guard alive in this process, sorted by name."""
    with _guards_lock:
        guards = list(_guards)
    return sorted((guard.status() for guard in guards), key=lambda item: item.name)


@dataclass(frozen=True)
class _Guarded:
    """One function under a guard."""

    guard: Guard
    function: Callable[..., Any]
    factory: Callable[..., Any]
    cleanup: bool

    def may_run(self) -> bool:
        return self.cleanup or self.guard._admit()

    def fail(self, error: Exception) -> None:
        self.guard._fail(error)

    def fallback(self, args: Any, kwargs: Any) -> Any:
        try:
            return self.factory(*args, **kwargs)
        except Exception as error:
            self.fail(error)
            return None


def _wrapper_for(
    function: Callable[..., Any],
) -> Callable[[_Guarded], Callable[..., Any]]:
    # For a callable object, the kind is that of its __call__.
    for candidate in (function, type(function).__call__):
        if inspect.iscoroutinefunction(candidate):
            return _wrap_coroutine
        if inspect.isgeneratorfunction(candidate):
            return _wrap_generator
        if inspect.isasyncgenfunction(candidate):
            return _wrap_async_generator
    return _wrap_plain


def _wrap_plain(guarded: _Guarded) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if guarded.may_run():
            try:
                return guarded.function(*args, **kwargs)
            except Exception as error:
                guarded.fail(error)
        return guarded.fallback(args, kwargs)

    return wrapper


def _wrap_coroutine(guarded: _Guarded) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        if guarded.may_run():
            try:
                return await guarded.function(*args, **kwargs)
            except Exception as error:
                guarded.fail(error)
        return guarded.fallback(args, kwargs)

    return wrapper


# The generator wrappers step by hand. An exception thrown in at a yield, as
# `contextlib.contextmanager` throws that of its block, belongs to the user:
# it must come out again whatever the observer does with it.


def _wrap_generator(guarded: _Guarded) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        has_yielded = False
        thrown: BaseException | None = None
        if guarded.may_run():
            try:
                inner = guarded.function(*args, **kwargs)
                item = next(inner)
                has_yielded = True
                while True:
                    try:
                        sent = yield item
                    except BaseException as error:
                        thrown = error
                        inner.throw(error)
                        raise
                    item = inner.send(sent)
            except StopIteration as stop:
                if thrown is None:
                    return stop.value
            except Exception as error:
                if error is not thrown:
                    guarded.fail(error)
        if thrown is not None:
            raise thrown
        if not has_yielded:
            yield from guarded.fallback(args, kwargs) or ()
        return None

    return wrapper


def _wrap_async_generator(guarded: _Guarded) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        has_yielded = False
        thrown: BaseException | None = None
        if guarded.may_run():
            try:
                inner = guarded.function(*args, **kwargs)
                item = await anext(inner)
                has_yielded = True
                while True:
                    try:
                        sent = yield item
                    except BaseException as error:
                        thrown = error
                        await inner.athrow(error)
                        raise
                    item = await inner.asend(sent)
            except StopAsyncIteration:
                if thrown is None:
                    return
            except Exception as error:
                if error is not thrown:
                    guarded.fail(error)
        if thrown is not None:
            raise thrown
        if not has_yielded:
            for item in guarded.fallback(args, kwargs) or ():
                yield item

    return wrapper
