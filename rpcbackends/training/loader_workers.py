"""Sets up the worker processes of a trial's loaders. Nothing else is changed.

torchrun and Slurm send SIGTERM to every process of a rank, and the step under way still
needs its batches. So a worker that gets the signal goes on until the run has ended.

A worker's random state cannot be saved, as it runs ahead of the batches that were used.
A fresh worker's follows from a seed. So a persistent one is seeded for each epoch too.
"""

import contextlib
import ctypes
import functools
import inspect
import multiprocessing
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from rpcbackends import _process, _torch
from rpcbackends.training import randomness

_SIGTERM = {signal.SIGTERM}
_POLL_SECONDS = 0.1


class Shared(ctypes.Structure):
    """What a loader and its workers know of each other, in memory that they share."""

    _fields_ = [
        ("seed", ctypes.c_int64),  # for persistent workers' next epoch, unless 0
        ("has_drawn", ctypes.c_bool),  # whether a batch has taken random numbers
    ]


class _ThisThread(threading.local):
    runs_a_trial = False


this_thread = _ThisThread()


@functools.cache
def _is_running() -> Any:
    """Whether this process is in a run, in memory that its workers share."""
    return multiprocessing.RawValue(ctypes.c_bool)


@contextlib.contextmanager
def during_run() -> Iterator[None]:
    _is_running().value = True
    try:
        yield
    finally:
        _is_running().value = False


@contextlib.contextmanager
def set_up(loader: DataLoader[Any], shared: Shared) -> Iterator[None]:
    """Set up the workers that the block starts for this loader."""
    own, context = loader.worker_init_fn, loader.multiprocessing_context
    method = (context or multiprocessing).get_start_method()
    with contextlib.ExitStack() as undo:
        if method != "fork":
            # A fork server would die of the signal, and take its workers with it.
            undo.callback(setattr, loader, "multiprocessing_context", context)
            loader.multiprocessing_context = "spawn"
            resource_tracker.ensure_running()  # whose start unblocks the signal
            # Every thread of a worker inherits the mask.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGTERM)
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        undo.callback(setattr, loader, "worker_init_fn", own)
        loader.worker_init_fn = functools.partial(
            _start_worker, _is_running(), shared, own
        )
        yield


def _start_worker(
    is_running: Any, shared: Shared, own: Callable[[int], None] | None, id: int
) -> None:
    _outlive_sigterm(is_running)
    if own is not None:
        own(id)
    _torch.wrap_fetchers(functools.partial(_start_epoch, shared, id))


def _start_epoch(shared: Shared, id: int, fetcher: Any) -> None:
    """In a worker, before it fetches the batches of an epoch."""
    if shared.seed:
        random.seed(seed := shared.seed + id)
        np.random.seed(divmod(seed, 1 << 32))
        torch.manual_seed(seed)
    fetch = fetcher.fetch
    before = randomness.fingerprint(fetcher.dataset)

    def watched_fetch(indices: Any) -> Any:
        batch = fetch(indices)
        if not shared.has_drawn and randomness.fingerprint(fetcher.dataset) != before:
            shared.has_drawn = True
        return batch

    fetcher.fetch = watched_fetch


def _outlive_sigterm(is_running: Any) -> None:
    """torch sets its own handler in a worker, so the signal is blocked and awaited."""

    def wait() -> None:
        signal.sigwait(_SIGTERM)
        while is_running.value:
            time.sleep(_POLL_SECONDS)
        os._exit(0)  # as torch's handler does when the parent sends the signal

    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGTERM)
    threading.Thread(target=wait, name="rpcbackends-sigterm", daemon=True).start()


def _after_fork() -> None:
    """Covers a worker from its first moment, whichever loader the trial has made."""
    frame = inspect.currentframe() if this_thread.runs_a_trial else None
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(
            frame.f_locals.get("self"), _torch.LoaderIterator
        ):
            return _outlive_sigterm(_is_running())
        frame = frame.f_back


_process.on_fork(in_child=_after_fork)
