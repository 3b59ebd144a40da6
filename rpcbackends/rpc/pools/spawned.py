"""What a process of `rpc.spawn` does between its fork and its life as a worker.

The forker imports this module, so whatever it imports is loaded once for all workers.
"""

import multiprocessing
import multiprocessing.spawn
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy.random
import torch

import rpcbackends.transports.hybrid  # noqa: F401 (the default backend)
from rpcbackends._options import RpcBackendOptions
from rpcbackends.errors import WorkerLostError
from rpcbackends.rpc.lifecycle import init_rpc
from rpcbackends.rpc.pools.worker import PoolWorker


class Settings(NamedTuple):
    """The same for all of a pool's workers. It may name things of the script."""

    backend: str
    options: RpcBackendOptions
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]


class Orders(NamedTuple):
    name: str
    rank: int
    ticket: int
    threads: int | None  # for torch's operators
    variables: dict[str, str]  # those that the forker lacks
    preparation: dict[str, Any]  # by which multiprocessing imports the script
    settings: bytes


def main(data: bytes) -> int:
    orders: Orders = pickle.loads(data)
    os.environ.update(orders.variables)
    # A fork would draw the same numbers as its siblings. `random` sees to itself.
    torch.default_generator.seed()
    numpy.random.seed()
    worker = PoolWorker()
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # by which an unguarded script is found out
    multiprocessing.spawn.prepare(orders.preparation)
    del process._inheriting
    if orders.threads is not None:
        torch.set_num_threads(orders.threads)
    settings: Settings = pickle.loads(orders.settings)
    if settings.initializer is not None:
        settings.initializer(*settings.initargs)
    _join(orders, settings)
    return worker.serve(orders.ticket)


def _join(orders: Orders, settings: Settings) -> None:
    """Try again if turned away, as a joiner is while a member holds its GIL."""
    deadline = time.monotonic() + settings.options.init_timeout
    while True:
        try:
            init_rpc(orders.name, settings.backend, orders.rank, None, settings.options)
            return
        except WorkerLostError as error:
            if time.monotonic() >= deadline:
                raise
            print(f"could not join, and will try again: {error}", file=sys.stderr)
            time.sleep(1)
