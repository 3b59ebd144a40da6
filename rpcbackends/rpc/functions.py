"""Decorators for functions that are called remotely."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rpcbackends.core.jobs import RETURNS_FUTURE

__all__ = ["async_execution"]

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
