"""Times the tensor service beside a bare grpcio echo server.

The bare server and its client each hash the request and the reply, as the service must.
Servers and clients run in separate processes, and their rounds alternate.
"""

import contextlib
import functools
import hashlib
import itertools
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import grpc
import torch

from rpcbackends._bench import service_servers, workers
from rpcbackends._bench.tables import Rows, Tables
from rpcbackends.service import Identity, ReturnCode, ServiceError, TensorClient

PARTS = "latency", "throughput", "overload"
MIB = 1 << 20
FAVOURED_CLIENTS = 2

Call = Callable[[], object]


class Plan(NamedTuple):
    rounds: int
    seconds: float
    clients: int
    widths: Sequence[int]


class Server(NamedTuple):
    process: ProcessPoolExecutor
    address: str

    def ask(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.process.submit(function, *args).result()


class Servers(NamedTuple):
    bare: Server
    service: Server


class Round(NamedTuple):
    median_ms: float
    calls_per_second: float
    cpu_ms: float


def run(
    only: Sequence[str] = PARTS,
    rounds: int = 7,
    seconds: float = 1.0,
    clients: int = 32,
    width: Sequence[int] = (256, 1024, 2048),
) -> Tables:
    workers.require_known(only, PARTS)
    torch.set_num_threads(1)
    plan = Plan(rounds, seconds, clients, width)
    with (
        _started(service_servers.serve_bare) as bare,
        _started(service_servers.serve_models, width) as service,
    ):
        for part in only:
            yield part, globals()[part](Servers(bare, service), plan)


@contextlib.contextmanager
def _started(serve: Callable[..., str], *args: Any) -> Iterator[Server]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield Server(process, process.submit(serve, *args).result())


def latency(servers: Servers, plan: Plan) -> Rows:
    """One client's round trip, with as many bytes back as were sent."""
    rows = []
    with _clients(servers, 1) as (channels, clients):
        for label, size in ("1 KiB", 1024), ("1 MiB", MIB):
            bare, ours, signed = _compare(
                plan,
                (servers.bare, _bare_calls(channels, size)),
                (servers.service, _service_calls(clients, "echo", size // 4)),
                (servers.bare, _signed_calls(channels, size)),
            )
            rows.append(
                {
                    "payload": label,
                    "bare_ms": _median(bare, "median_ms"),
                    "service_ms": _median(ours, "median_ms"),
                    "ratio": _median_ratio(ours, bare, "median_ms"),
                    "signed_bare_ms": _median(signed, "median_ms"),
                    "bare_cpu_ms": _median(bare, "cpu_ms"),
                    "service_cpu_ms": _median(ours, "cpu_ms"),
                }
            )
    return rows


def throughput(servers: Servers, plan: Plan) -> Rows:
    """Calls a second, each client waiting for one reply before it sends again."""
    with _clients(servers, plan.clients) as (channels, clients):
        pairs = {
            "1 KiB echo, over bare grpcio": (
                (servers.bare, _bare_calls(channels, 1024)),
                (servers.service, _service_calls(clients, "echo", 256)),
            ),
            "1 KiB echo, over bare grpcio with signatures": (
                (servers.bare, _signed_calls(channels, 1024)),
                (servers.service, _service_calls(clients, "echo", 256)),
            ),
        }
        for width in plan.widths:
            pairs[f"batched MLP {width} wide, over unbatched"] = (
                (servers.service, _service_calls(clients, f"plain{width}", width)),
                (servers.service, _service_calls(clients, f"batched{width}", width)),
            )
        rows = []
        for label, pair in pairs.items():
            base, ours = _compare(plan, *pair)
            rows.append(
                {
                    "case": label,
                    "base_per_s": _median(base, "calls_per_second"),
                    "per_s": _median(ours, "calls_per_second"),
                    "ratio": _median_ratio(ours, base, "calls_per_second"),
                    "base_cpu_ms": _median(base, "cpu_ms"),
                    "cpu_ms": _median(ours, "cpu_ms"),
                }
            )
    return rows


def overload(_servers: Servers, plan: Plan) -> Rows:
    """More clients than the queue has places, each sending 1 MiB without a pause."""
    identities = [Identity.generate() for _ in range(FAVOURED_CLIENTS + plan.clients)]
    favoured = [identity.public_key for identity in identities[:FAVOURED_CLIENTS]]
    tensor = torch.randn(MIB // 4)
    times: dict[tuple[bool, bool], list[float]] = {}

    def call(client: TensorClient) -> None:
        started, served = time.perf_counter(), True
        try:
            client.module("slow")(tensor)
        except ServiceError as error:
            if error.code is not ReturnCode.OVERLOADED:
                raise
            served = False
        key = client.identity.public_key in favoured, served
        times.setdefault(key, []).append(time.perf_counter() - started)

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(_started(service_servers.serve_slowly, favoured))
        clients = [
            stack.enter_context(TensorClient(server.address, identity=i, backoff=None))
            for i in identities
        ]
        calls = [functools.partial(call, client) for client in clients]
        rows = []
        idle_kib = server.ask(workers.status_field, "VmHWM")
        for half in "first", "second":
            times.clear()
            _run_round(server, calls, plan.rounds * plan.seconds / 2)
            growth_kib = server.ask(workers.status_field, "VmHWM") - idle_kib
            for is_favoured in True, False:
                served = times.get((is_favoured, True), [])
                row = {
                    "callers": f"{'high' if is_favoured else 'low'}, {half} half",
                    "served": len(served),
                    "refused": len(times.get((is_favoured, False), [])),
                    "median_ms": statistics.median(served) * 1e3 if served else None,
                    "server_peak_growth_mib": growth_kib / 1024,
                }
                rows.append(row)
    return rows


@contextlib.contextmanager
def _clients(
    servers: Servers, count: int
) -> Iterator[tuple[list[grpc.Channel], list[TensorClient]]]:
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with contextlib.ExitStack() as stack:
        channels = [
            stack.enter_context(grpc.insecure_channel(servers.bare.address, options))
            for _ in range(count)
        ]
        address = servers.service.address
        yield channels, [stack.enter_context(TensorClient(address)) for _ in channels]


def _bare_calls(
    channels: Sequence[grpc.Channel],
    size: int,
    method: str = service_servers.BARE_METHOD,
) -> list[Call]:
    payload = os.urandom(size)

    def call(stub: Any) -> None:
        hashlib.sha256(payload).digest()
        hashlib.sha256(stub(payload, timeout=30)).digest()

    return [functools.partial(call, c.unary_unary(method)) for c in channels]


def _signed_calls(channels: Sequence[grpc.Channel], size: int) -> list[Call]:
    signatures = service_servers.Signatures()

    def signed(call: Call) -> None:
        signatures.sign()
        call()
        signatures.verify()

    calls = _bare_calls(channels, size, service_servers.SIGNED_METHOD)
    return [functools.partial(signed, call) for call in calls]


def _service_calls(
    clients: Sequence[TensorClient], name: str, width: int
) -> list[Call]:
    return [functools.partial(c.module(name), torch.randn(1, width)) for c in clients]


def _compare(plan: Plan, *sides: tuple[Server, list[Call]]) -> list[list[Round]]:
    """Warm each side up, then take their rounds in turn."""
    for side in sides:
        _run_round(*side, plan.seconds / 4)
    rounds: list[list[Round]] = [[] for _ in sides]
    for number in range(plan.rounds):
        for index in range(len(sides))[:: -1 if number % 2 else 1]:
            rounds[index].append(_run_round(*sides[index], plan.seconds))
    return rounds


def _run_round(server: Server, calls: Sequence[Call], seconds: float) -> Round:
    ready = threading.Barrier(len(calls))

    def repeat(call: Call) -> list[float]:
        ready.wait()
        stamps = [time.perf_counter()]
        with torch.no_grad():
            while stamps[-1] < stamps[0] + seconds:
                call()
                stamps.append(time.perf_counter())
        return stamps

    cpu_before = server.ask(time.process_time) + time.process_time()
    with ThreadPoolExecutor(len(calls)) as threads:
        runs = list(threads.map(repeat, calls))
    cpu = server.ask(time.process_time) + time.process_time() - cpu_before
    times = [end - start for run in runs for start, end in itertools.pairwise(run)]
    elapsed = max(run[-1] for run in runs) - min(run[0] for run in runs)
    count = len(times)
    return Round(statistics.median(times) * 1e3, count / elapsed, cpu / count * 1e3)


def _median(rounds: list[Round], figure: str) -> float:
    return statistics.median(getattr(one, figure) for one in rounds)


def _median_ratio(tops: list[Round], bottoms: list[Round], figure: str) -> float:
    return statistics.median(
        getattr(top, figure) / getattr(bottom, figure)
        for top, bottom in zip(tops, bottoms, strict=True)
    )
