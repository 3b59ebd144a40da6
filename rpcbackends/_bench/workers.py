"""Fresh worker processes for a measurement, on our runtime or on torch's."""

import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import re
import resource
import tempfile
import traceback
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from rpcbackends import compat
from rpcbackends._bench.workloads import HELPERS, Runtime

TENSORPIPE, TENSORPIPE_TCP = "tensorpipe", "tensorpipe-tcp"
# Suffixes for one of our backends.
NO_METRICS, COMPAT = "-no-metrics", "-compat"

_PRELOADED = [
    "rpcbackends._bench.workers",
    "rpcbackends.optim",
    "torch._dynamo",
    "sympy",
]


class MeasurementError(RuntimeError):
    """A name is unknown, or a worker failed or gave a wrong result."""


def require_known(chosen: Sequence[str], known: Collection[str]) -> None:
    for name in chosen:
        if name not in known:
            raise MeasurementError(f"{name!r} is not one of {', '.join(known)}")


def has_tensorpipe() -> bool:
    return hasattr(torch._C, "_rpc_init")


def variants_of(backends: list[str]) -> list[str]:
    return [name + suffix for suffix in (COMPAT, NO_METRICS) for name in backends]


def _without_suffix(backend: str) -> str:
    return backend.removesuffix(NO_METRICS).removesuffix(COMPAT)


def join(backend: str, name: str, rank: int, size: int, init_method: str) -> Runtime:
    if backend.endswith(COMPAT):
        compat.install(_without_suffix(backend))
    as_torch = backend.startswith(TENSORPIPE) or backend.endswith(COMPAT)
    package = "torch.distributed" if as_torch else "rpcbackends"
    runtime = Runtime(
        *(importlib.import_module(f"{package}.{m}") for m in Runtime._fields)
    )
    settings: dict[str, Any] = {"init_method": init_method, "rpc_timeout": 600}
    if as_torch:
        warnings.showwarning = lambda *_, **__: None  # of torch's own deprecated calls
        if backend == TENSORPIPE_TCP:
            settings.update(_transports=["uv"], _channels=["basic"])
        options, chosen = runtime.rpc.TensorPipeRpcBackendOptions(**settings), None
    else:
        metrics = not backend.endswith(NO_METRICS)
        options = runtime.rpc.RpcBackendOptions(**settings, metrics=metrics)
        chosen = _without_suffix(backend)
    runtime.rpc.init_rpc(name, chosen, rank, size, options)
    return runtime


def run_caller(backend: str, size: int, body: Callable[..., Any], *args: Any) -> Any:
    """Return `body(runtime, *args)` from rank 0 of a group whose other ranks serve."""
    return run_ranks(_call_or_serve, size, backend, size, body, args, first_only=True)[
        0
    ]


def _call_or_serve(
    rank: int, init_method: str, backend: str, size: int, body: Any, args: Any
) -> Any:
    name = ("caller", *HELPERS, "fourth")[rank]
    runtime = join(backend, name, rank, size, init_method)
    gc.freeze()  # or a full collection would walk all of torch, on every backend
    result = None if rank else body(runtime, *args)
    # TensorPipe's shutdown can hang after the backward passes of three stages.
    if rank or not backend.startswith(TENSORPIPE):
        runtime.rpc.shutdown()
    return result


def run_ranks(
    body: Callable[..., Any], size: int, *args: Any, first_only: bool = False
) -> Sequence[Any]:
    """Return what `body(rank, init_method, *args)` gives on each of `size` ranks.

    With `first_only`, the others are killed once rank 0 has returned.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    processes, pipes, results = [], {}, {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(size):
                reader, writer = context.Pipe(duplex=False)
                shared = (writer, body, rank, f"file://{folder}/rendezvous", *args)
                processes.append(context.Process(target=_report, args=shared))
                processes[-1].start()
                writer.close()
                pipes[reader] = rank
            while pipes and not (first_only and 0 in results):
                ready: Any = multiprocessing.connection.wait(pipes)[0]
                rank = pipes.pop(ready)
                try:
                    failure, results[rank] = ready.recv()
                except EOFError:
                    failure = "it died"
                if failure:
                    raise MeasurementError(f"rank {rank} failed: {failure}")
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
    return [results[rank] for rank in range(1 if first_only else size)]


def _report(pipe: Any, body: Callable[..., Any], *args: Any) -> None:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        pipe.send((None, body(*args)))
    except Exception:
        pipe.send((traceback.format_exc(), None))


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime


def status_field(name: str) -> int:
    """Return a number from /proc/self/status. Sizes there are in KiB."""
    found = re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) if found else 0


def reset_peak_memory() -> int:
    """Return the resident KiB, from which `VmHWM` now starts again."""
    Path("/proc/self/clear_refs").write_text("5")
    return status_field("VmRSS")
