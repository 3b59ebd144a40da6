"""The parts of the scale benchmark. Each returns rows for one backend."""

import gc
import multiprocessing
import os
import re
import statistics
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rpcbackends.bench.workers import (
    MeasurementError,
    cpu_seconds,
    join,
    reset_peak_memory,
    run_ranks,
    status_field,
)
from rpcbackends.bench.workloads import PEER, Runtime, double, echo
from rpcbackends.transports.sockets import open_sockets
from rpcbackends.wire.dense import dense_bytes

Rows = list[dict[str, Any]]
_MIB = 1 << 20
_GROWTH_ROUNDS = 5


def workers(backend: str, size: float) -> Rows:
    """Start, call all-to-all and shut down. Figures are the median worker's."""
    rows = []
    for count in sorted({max(round(n * size), 2) for n in (4, 8, 16, 32)}):
        barrier = multiprocessing.get_context("forkserver").Barrier(count)
        found = run_ranks(_all_to_all, count, backend, count, barrier)
        medians = {
            key: statistics.median_low(f[key] for f in found) for key in found[0]
        }
        rows.append({"workers": count, **medians})
    return rows


def _all_to_all(
    rank: int, init_method: str, backend: str, count: int, barrier: Any
) -> dict[str, Any]:
    memory = _private_mib()
    barrier.wait()
    start = time.monotonic()
    rpc = join(backend, f"worker{rank}", rank, count, init_method).rpc
    joined = time.monotonic()
    futures = [rpc.rpc_async(peer, echo, (peer,)) for peer in range(count)]
    if [future.wait() for future in futures] != list(range(count)):
        raise MeasurementError("a call gave a wrong result")
    barrier.wait()
    found = {
        "start_s": joined - start,
        "threads": status_field("Threads"),
        "sockets": sum(1 for _ in open_sockets()),
        "descriptors": len(os.listdir("/dev/fd")),
        "added_mib": _private_mib() - memory,
    }
    barrier.wait()
    start = time.monotonic()
    rpc.shutdown()
    return {**found, "shutdown_s": time.monotonic() - start}


def _private_mib() -> float:
    text = Path("/proc/self/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"Private_Dirty:\s+(\d+)", text))) / 1024


def _on_a_pair(
    backend: str, body: Callable[[Runtime, float], Rows], size: float
) -> Rows:
    return run_ranks(_one_of_a_pair, 2, backend, body, size)[0]


def _one_of_a_pair(
    rank: int, init_method: str, backend: str, body: Any, size: float
) -> Rows:
    runtime = join(backend, ("caller", PEER)[rank], rank, 2, init_method)
    gc.freeze()
    rows = [] if rank else body(runtime, size)
    runtime.rpc.shutdown()
    return rows


def work(backend: str, size: float) -> Rows:
    """Time some work, then ten times as much."""
    return _on_a_pair(backend, _work, size)


def _work(runtime: Runtime, size: float) -> Rows:
    rpc = runtime.rpc

    def calls(count: int) -> None:
        for future in [rpc.rpc_async(PEER, echo, (n,)) for n in range(count)]:
            future.wait()

    def rrefs(count: int) -> None:
        held = [rpc.remote(PEER, echo, (n,)) for n in range(count)]
        for future in [rref.rpc_async().bit_length() for rref in held]:
            future.wait()

    def graph(count: int) -> None:
        with runtime.autograd.context() as context:
            y = torch.zeros(4, requires_grad=True)
            for _ in range(count):
                y = y + 1
            runtime.autograd.backward(context, [rpc.rpc_sync(PEER, double, (y,)).sum()])

    rows = []
    for name, job in {"calls": calls, "RRefs": rrefs, "graph nodes": graph}.items():
        count = max(round(3000 * size), 1)
        # Ten small jobs against one large one, so that both meet the same noise.
        rounds = [
            (_seconds(job, count, 10) / 10, _seconds(job, 10 * count, 1))
            for _ in range(_GROWTH_ROUNDS)
        ]
        few, many = map(statistics.median, zip(*rounds, strict=True))
        growth = statistics.median(large / small for small, large in rounds)
        times = {"ms": few * 1e3, "tenfold_ms": many * 1e3, "growth": growth}
        rows.append({"what": name, "count": count, **times})
    return rows


def _seconds(job: Callable[[int], None], count: int, times: int) -> float:
    start = time.perf_counter()
    for _ in range(times):
        job(count)
    return time.perf_counter() - start


def tensor(backend: str, size: float) -> Rows:
    """Send 2.5 GiB. Memory is the peak beyond the tensor itself, in copies of it."""
    return _on_a_pair(backend, _tensor, size)


def checksum(value: torch.Tensor) -> int:
    return zlib.crc32(dense_bytes(value))


def _tensor(runtime: Runtime, size: float) -> Rows:
    rpc = runtime.rpc
    value = torch.arange(round(2560 * _MIB * size) // 8)
    expected, kib = checksum(value), value.nbytes / 1024
    before = reset_peak_memory(), rpc.rpc_sync(PEER, reset_peak_memory)
    start = time.monotonic()
    if rpc.rpc_sync(PEER, checksum, (value,)) != expected:
        raise MeasurementError("the tensor arrived changed")
    seconds = time.monotonic() - start
    peaks = status_field("VmHWM"), rpc.rpc_sync(PEER, status_field, ("VmHWM",))
    extra = (peaks[0] - before[0]) / kib, (peaks[1] - before[1]) / kib - 1
    copies = {"sender_copies": extra[0], "receiver_copies": max(extra[1], 0.0)}
    return [{"gib": kib / _MIB, "seconds": seconds, **copies}]


def pressure(backend: str, size: float) -> Rows:
    """Send 4 GiB in 4 MiB calls as fast as possible, to a slow callee."""
    return _on_a_pair(backend, _pressure, size)


def dawdle(value: torch.Tensor) -> None:
    time.sleep(0.04)


def _pressure(runtime: Runtime, size: float) -> Rows:
    rpc, value = runtime.rpc, torch.ones(_MIB)
    count = max(round(1024 * size), 1)
    before = reset_peak_memory(), rpc.rpc_sync(PEER, reset_peak_memory)
    for future in [rpc.rpc_async(PEER, dawdle, (value,)) for _ in range(count)]:
        future.wait()
    peaks = status_field("VmHWM"), rpc.rpc_sync(PEER, status_field, ("VmHWM",))
    sender, receiver = ((b - a) / 1024 for a, b in zip(before, peaks, strict=True))
    return [{"sent_mib": count * 4, "sender_mib": sender, "receiver_mib": receiver}]


def idle(backend: str, size: float) -> Rows:
    """Measure the CPU of the busiest worker of a group that does nothing."""
    rows = []
    for count in sorted({max(round(n * size), 2) for n in (2, 8)}):
        barrier = multiprocessing.get_context("forkserver").Barrier(count)
        shares = run_ranks(_idle, count, backend, count, barrier, 5 * size)
        rows.append({"workers": count, "percent_of_a_core": 100 * max(shares)})
    return rows


def _idle(
    rank: int, init_method: str, backend: str, count: int, barrier: Any, seconds: float
) -> float:
    rpc = join(backend, f"worker{rank}", rank, count, init_method).rpc
    barrier.wait()
    time.sleep(seconds / 5)  # for the last acknowledgements of the start-up
    before = cpu_seconds()
    time.sleep(seconds)
    used = cpu_seconds() - before
    barrier.wait()
    rpc.shutdown()
    return used / seconds
