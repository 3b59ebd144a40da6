"""Decorators for functions that are called remotely."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rpcbackends._runtime.jobs import RETURNS_FUTURE
from rpcbackends._runtime.modes import Modes

__all__ = ["async_execution", "in_these_modes"]

F = TypeVar("F", bound=Callable[..., Any])


def async_execution(fn: F) -> F:
    """Mark a function that returns a future, whose value is the call's result.

    No thread of the callee waits for it. With `staticmethod` or `classmethod`, this
    is the inner decorator.
    """

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    setattr(wrapper, RETURNS_FUTURE, fn)
    return cast(F, wrapper)


def in_these_modes(fn: F) -> F:
    """Return `fn` bound to this thread's present grad, inference and autocast modes.

    A plain call does not take its caller's modes, but
    `rpc_sync(to, in_these_modes(fn), args)` does. A worker with an allowlist refuses
    such a call.
    """
    bound = functools.partial(_run_in, tuple(Modes.of_this_thread()), fn)
    for name in "__module__", "__qualname__", RETURNS_FUTURE:
        if hasattr(fn, name):
            setattr(bound, name, getattr(fn, name))
    return cast(F, bound)


def _run_in(modes: tuple[Any, ...], fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return Modes(*modes).run(functools.partial(fn, *args, **kwargs))
