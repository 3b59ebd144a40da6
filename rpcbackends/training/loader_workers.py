"""Keeps a DataLoader's workers alive through the SIGTERM that asks a job to stop.

torchrun and Slurm signal every process of a rank, and the step under way still needs
its batches. A signal that the rank itself does not get ends a worker as usual.
"""

import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

_FORKSERVER_MODULE = "rpcbackends.training.in_forkserver"
_IDLE, _RUNNING, _STOPPING = range(3)
_GRACE_SECONDS = 10.0  # for the rank's main thread to get to its own handler


@functools.cache
def _phase() -> Any:
    """Of this rank, in memory that its workers share."""
    return multiprocessing.RawValue("i", _IDLE)


@contextlib.contextmanager
def during_run() -> Iterator[None]:
    _phase().value = _RUNNING
    try:
        yield
    finally:
        _phase().value = _IDLE


def spare() -> None:
    """The rank has been signalled too, and needs its workers until the run ends."""
    _phase().value = _STOPPING


@contextlib.contextmanager
def shielded(loader: DataLoader[Any]) -> Iterator[None]:
    """Protect the workers that the block starts."""
    if not loader.num_workers:
        yield
        return
    preloaded = multiprocessing.forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
    if _FORKSERVER_MODULE not in preloaded:
        multiprocessing.set_forkserver_preload([*preloaded, _FORKSERVER_MODULE])
    own = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_start_worker, _phase(), own)
    # A worker inherits the mask, which holds the signal back until it has its handler.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        loader.worker_init_fn = own


def on_sigterm_in_child(phase: Any = None, *_: Any) -> None:
    phase = _phase() if phase is None else phase  # only a fork inherits it

    def exit_unless(*spared: int) -> None:
        if phase.value not in spared:
            os._exit(0)  # as torch's handler does when the parent sends it

    exit_unless(_RUNNING, _STOPPING)
    timer = threading.Timer(_GRACE_SECONDS, exit_unless, [_STOPPING])
    timer.daemon = True
    timer.start()


def _start_worker(phase: Any, own: Callable[[int], None] | None, worker: int) -> None:
    signal.signal(signal.SIGTERM, functools.partial(on_sigterm_in_child, phase))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    if own is not None:
        own(worker)
