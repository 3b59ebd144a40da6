"""`rpc_sync`, `rpc_async` and `remote`, with torch's hooks around them."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rpcbackends import rpc
from rpcbackends._runtime.futures import Future
from rpcbackends.compat.pickler import through_custom_pickler
from rpcbackends.compat.rref import RRef, adopt_created
from rpcbackends.compat.workers import destination
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT

this_thread = threading.local()  # has `future_list` inside `waiting_for_all`


def rpc_sync(
    to: Any,
    func: Callable[..., Any],
    args: Any = None,
    kwargs: Any = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Any:
    """Run `func(*args, **kwargs)` on the worker `to`, and return its result."""
    return rpc.rpc_sync(destination(to), *_call(func, args, kwargs), timeout)


def rpc_async(
    to: Any,
    func: Callable[..., Any],
    args: Any = None,
    kwargs: Any = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Future[Any]:
    """Start `func(*args, **kwargs)` on the worker `to`, and return a future."""
    future = rpc.rpc_async(destination(to), *_call(func, args, kwargs), timeout)
    if (awaited := vars(this_thread).get("future_list")) is not None:
        awaited.append(future)
    return future


def remote(
    to: Any,
    func: Callable[..., Any],
    args: Any = None,
    kwargs: Any = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> RRef[Any]:
    """Start `func(*args, **kwargs)` on the worker `to`, which keeps the result."""
    return adopt_created(
        rpc.remote(destination(to), *_call(func, args, kwargs), timeout)
    )


@contextlib.contextmanager
def waiting_for_all() -> Iterator[None]:
    """On leaving, wait for every `rpc_async` that this thread made inside."""
    this_thread.future_list = []
    try:
        yield
    finally:
        torch.futures.wait_all(vars(this_thread).pop("future_list"))


def _call(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    if args is not None and type(args) is not tuple:
        args = tuple(args)  # torch unpacks any iterable, a tensor included
    return through_custom_pickler(func, args, kwargs)
