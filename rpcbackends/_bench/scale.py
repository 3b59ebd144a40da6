"""How costs grow. Each of `PARTS` is a function that gives one backend's rows."""

import multiprocessing
import os
import random
import re
import statistics
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from rpcbackends._bench.tables import Rows, Tables
from rpcbackends._bench.workers import (
    MeasurementError,
    cpu_seconds,
    join,
    require_known,
    reset_peak_memory,
    run_caller,
    run_ranks,
    status_field,
)
from rpcbackends._bench.workloads import PEER, Runtime, double, echo
from rpcbackends._wire.dense import dense_bytes
from rpcbackends.transports import backend_names
from rpcbackends.transports.sockets import open_sockets

PARTS = "workers", "hundreds", "work", "tensor", "pressure", "idle"
# Other backends need threads for each peer, so they take `hundreds` only when named.
_SHARING_THREADS = "hybrid", "tcp"
_MIB = 1 << 20
_GROWTH_ROUNDS = 5
_SETTLING_SECONDS = 1.0  # for the last acknowledgements


def run(
    backend: Sequence[str] = (), only: Sequence[str] = PARTS, size: float = 1.0
) -> Tables:
    require_known(backend, backend_names())
    require_known(only, PARTS)
    for part in only:
        usual = _SHARING_THREADS if part == "hundreds" else backend_names()
        yield part, [
            {"backend": name, **row}
            for name in backend or usual
            for row in globals()[part](name, size)
        ]


def _in_a_group(body: Callable[..., Any], backend: str, count: int, *args: Any) -> Any:
    barrier = multiprocessing.get_context("forkserver").Barrier(count)
    return run_ranks(body, count, backend, count, barrier, *args)


def _counts(size: float, *counts: int) -> list[int]:
    return sorted({max(round(count * size), 2) for count in counts})


def _medians(count: int, found: Rows) -> dict[str, Any]:
    row = {key: statistics.median_low(f[key] for f in found) for key in found[0]}
    return {"workers": count, **row, "most_threads": max(f["threads"] for f in found)}


def workers(backend: str, size: float) -> Rows:
    """Start, call all-to-all and shut down. Figures are the median worker's."""
    counts = _counts(size, 4, 8, 16, 32, 48)
    return [_medians(n, _in_a_group(_all_to_all, backend, n)) for n in counts]


def _all_to_all(
    rank: int, init_method: str, backend: str, count: int, barrier: Any
) -> dict[str, Any]:
    rpc, found = _start_and_call(rank, init_method, backend, barrier, range(count))
    return found | _shut_down(rpc)


def _shut_down(rpc: Any) -> dict[str, float]:
    start, cpu = time.monotonic(), cpu_seconds()
    rpc.shutdown()
    return {
        "shutdown_s": time.monotonic() - start,
        "shutdown_cpu_ms": (cpu_seconds() - cpu) * 1e3,
    }


def _start_and_call(
    rank: int, init_method: str, backend: str, barrier: Any, peers: Sequence[int]
) -> tuple[Any, dict[str, Any]]:
    memory = _private_mib()
    barrier.wait()
    start, cpu = time.monotonic(), cpu_seconds()
    rpc = join(backend, f"worker{rank}", rank, barrier.parties, init_method).rpc
    joined, cpu = time.monotonic(), cpu_seconds() - cpu
    futures = [rpc.rpc_async(peer, echo, (peer,)) for peer in peers]
    if [future.wait() for future in futures] != list(peers):
        raise MeasurementError("a call gave a wrong result")
    barrier.wait()
    time.sleep(_SETTLING_SECONDS)
    found = {
        "start_s": joined - start,
        "start_cpu_ms": cpu * 1e3,
        "threads": status_field("Threads"),
        "sockets": sum(1 for _ in open_sockets()),
        "descriptors": len(os.listdir("/dev/fd")),
        "added_mib": _private_mib() - memory,
    }
    barrier.wait()
    return rpc, found


def hundreds(backend: str, size: float) -> Rows:
    """Start, call four peers each, lose a worker and shut down."""
    counts = _counts(size, 32, 64, 128, 256)
    return [_medians(n, _in_a_group(_with_a_loss, backend, n)[:-1]) for n in counts]


def _with_a_loss(
    rank: int, init_method: str, backend: str, count: int, barrier: Any
) -> dict[str, Any]:
    peers = random.Random(rank).choices(range(count), k=4)
    rpc, found = _start_and_call(rank, init_method, backend, barrier, peers)
    found["idle_percent"] = 100 * _idle_share(min(count / 8, 5))
    has_heard = threading.Event()
    rpc.watch_membership(lambda event: has_heard.set())
    barrier.wait()
    if rank == count - 1:
        return found  # and its process ends, with no word to the others
    start = time.monotonic()
    has_heard.wait()
    found["loss_s"] = time.monotonic() - start
    return found | _shut_down(rpc)


def _private_mib() -> float:
    text = Path("/proc/self/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"Private_Dirty:\s+(\d+)", text))) / 1024


def work(backend: str, size: float) -> Rows:
    """Time some work, then ten times as much."""
    return run_caller(backend, 2, _work, size)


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
    return run_caller(backend, 2, _tensor, size)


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
    return run_caller(backend, 2, _pressure, size)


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
    for count in _counts(size, 2, 8):
        shares = _in_a_group(_idle, backend, count, 5 * size)
        rows.append({"workers": count, "percent_of_a_core": 100 * max(shares)})
    return rows


def _idle(
    rank: int, init_method: str, backend: str, count: int, barrier: Any, seconds: float
) -> float:
    rpc = join(backend, f"worker{rank}", rank, count, init_method).rpc
    barrier.wait()
    time.sleep(_SETTLING_SECONDS)
    share = _idle_share(seconds)
    barrier.wait()
    rpc.shutdown()
    return share


def _idle_share(seconds: float) -> float:
    before = cpu_seconds()
    time.sleep(seconds)
    return (cpu_seconds() - before) / seconds
