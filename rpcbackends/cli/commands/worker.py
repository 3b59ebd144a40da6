"""Join a group and serve its calls, as a process of torchrun, Slurm or Kubernetes.

In a group of fixed size it ends when the others have shut down; in a dynamic one, at
SIGTERM, once its calls have ended. With --pool it serves a driver that calls
`rpc.connect`, and ends with that. It reads the RPCBACKENDS_* variables.
"""

import argparse
import importlib
import os
import queue
import signal
import sys

from rpcbackends import _environment
from rpcbackends.cli.arguments import BACKENDS

_RANKS = "RANK", "SLURM_PROCID", "JOB_COMPLETION_INDEX"
_SIZES = "WORLD_SIZE", "SLURM_NTASKS"
_USAGE_ERROR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--name",
        default="worker{rank}",
        help="this worker's name (default: %(default)s)",
    )
    add("--rank", type=int, help=f"its rank (default: ${', or $'.join(_RANKS)})")
    add(
        "--first-rank",
        type=int,
        default=0,
        metavar="N",
        help="added to the rank, to leave room for a driver that starts elsewhere",
    )
    size = parser.add_mutually_exclusive_group().add_argument
    size(
        "--world-size",
        type=int,
        metavar="N",
        help=f"the size of the group (default: ${', or $'.join(_SIZES)}, plus "
        "--first-rank; with neither, the group is dynamic)",
    )
    size(
        "--dynamic",
        action="store_true",
        help="join a dynamic group, whatever size the launcher gives",
    )
    size("--pool", action="store_true", help="be a worker of rpc.connect")
    add(
        "--init-method",
        default="env://",
        metavar="URL",
        help="where the workers meet: tcp://HOST:PORT, file://PATH, or env:// for "
        "$MASTER_ADDR and $MASTER_PORT (default: %(default)s)",
    )
    add("--backend", metavar="NAME", help=f"{BACKENDS} (default: hybrid)")
    add(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import it before joining; repeatable",
    )


def run(arguments: argparse.Namespace) -> int:
    from rpcbackends import rpc
    from rpcbackends._launching.keeper import end_descendants
    from rpcbackends._scheduling.waiting import take
    from rpcbackends.rpc.pools.output import OutputRelay
    from rpcbackends.rpc.pools.worker import PoolWorker

    worker = PoolWorker(OutputRelay()) if arguments.pool else None
    sys.path.insert(0, os.getcwd())  # as `python -m` does, for the callers' modules
    try:
        size = _join(arguments)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"rpcbackends worker: {error}", file=sys.stderr)
        return _USAGE_ERROR
    serving = f"{rpc.get_worker_info().name} serves at {rpc.get_address()}"
    # Whoever reads that line may send SIGTERM at once, so the handler comes first.
    if worker is not None:
        signal.signal(
            signal.SIGTERM, lambda n, _: worker.end("it got SIGTERM", 128 + n)
        )
        print(serving, file=sys.__stdout__, flush=True)
        try:
            return worker.serve(None)
        finally:
            end_descendants()
    if size is None:
        signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        end_now = signal.signal(signal.SIGTERM, lambda n, _: signals.put(n))
        print(serving, flush=True)
        take(signals)
        signal.signal(signal.SIGTERM, end_now)  # for a second one
    else:
        print(serving, flush=True)
    rpc.shutdown()
    return 0


def _join(arguments: argparse.Namespace) -> int | None:
    from rpcbackends import rpc

    rank = _first_number(_RANKS) if arguments.rank is None else arguments.rank
    if rank is None:
        raise ValueError(f"give --rank, or set one of {', '.join(_RANKS)}")
    rank += arguments.first_rank
    size = arguments.world_size
    if arguments.dynamic or arguments.pool:
        os.environ.pop("WORLD_SIZE", None)  # which env:// would read
    elif size is None and (size := _first_number(_SIZES)) is not None:
        size += arguments.first_rank
    for module in arguments.modules:
        importlib.import_module(module)
    options = rpc.RpcBackendOptions(init_method=arguments.init_method)
    name = arguments.name.replace("{rank}", str(rank))
    # A pool's driver has rank 0, and its workers are named from 0 all the same.
    rpc.init_rpc(name, arguments.backend, rank + arguments.pool, size, options)
    return size


def _first_number(variables: tuple[str, ...]) -> int | None:
    for name in variables:
        if text := _environment.text(name):
            if not text.isdecimal():
                raise ValueError(f"{name} must be an integer, not {text!r}")
            return int(text)
    return None
