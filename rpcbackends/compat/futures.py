"""torch's functions on futures, which would otherwise wait or fail in C++."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from rpcbackends._runtime.futures import Future
from rpcbackends._scheduling.signals import shielded
from rpcbackends.observe.tracebacks import summarize

_torch_collect_all = torch.futures.collect_all
_torch_jit_wait = getattr(torch.jit, "wait", None)


def collect_all(futures: Iterable[Any]) -> Any:
    """Return a future of the list, complete when all are or when one has failed."""
    futures = list(futures)
    if not any(isinstance(future, Future) for future in futures):
        return _torch_collect_all(futures)
    combined: Future[list[Any]] = Future()
    successes, endings = itertools.count(1), itertools.count()

    @shielded
    def on_done(future: Any) -> None:
        try:
            future.value()
        except BaseException as error:
            if next(endings) == 0:
                combined.set_exception(error)
        else:
            if next(successes) == len(futures):
                combined.set_result(futures)

    for future in futures:
        if isinstance(future, Future):
            # Not as a callback, whose errors and thread state torch's rules govern.
            future.outcome.when_done(functools.partial(on_done, future))
        else:
            future.add_done_callback(on_done)
    return combined


def wait_all(futures: Iterable[Any]) -> list[Any]:
    """Return the futures' values, or raise the first error as soon as it occurs."""
    return [future.wait() for future in collect_all(futures).wait()]


def jit_wait(future: Any) -> Any:
    """Wait for a future. torch's own holds the GIL, which ours need to complete."""
    if isinstance(future, Future) or _torch_jit_wait is None:
        return future.wait()
    return _torch_jit_wait(future)


def raising_runtime_errors(callback: Callable[..., Any], future: Any) -> Any:
    """Run a callback. On torch, whatever it raises comes out as a RuntimeError."""
    try:
        return callback(future)
    except RuntimeError:
        raise
    except Exception as error:
        raise RuntimeError(f"a future's callback raised {summarize(error)}") from error
