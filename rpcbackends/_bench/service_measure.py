"""The clients of the service's benchmark, and what they measure."""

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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import grpc
import torch

from rpcbackends._bench import service_servers
from rpcbackends.service import Identity, ReturnCode, ServiceError, TensorClient

MIB = 1 << 20
FAVOURED_CLIENTS = 2

Call = Callable[[], object]
Rows = list[dict[str, Any]]


@dataclass
class Plan:
    rounds: int
    seconds: float
    clients: int
    widths: list[int]


class Server:
    """A server's process."""

    def __init__(self, target: Callable[..., None], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=target, args=(theirs, *args))
        self._process.start()
        theirs.close()

    @functools.cached_property
    def address(self) -> str:
        return self._pipe.recv()

    def usage(self) -> tuple[float, int]:
        """Return its CPU seconds and its peak memory in bytes."""
        self._pipe.send(self.address)
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.close()
        self._process.join(10)
        self._process.kill()


@dataclass
class Servers:
    bare: Server
    service: Server


@contextlib.contextmanager
def servers(plan: Plan) -> Iterator[Servers]:
    torch.set_num_threads(1)
    with (
        contextlib.closing(Server(service_servers.serve_bare)) as bare,
        contextlib.closing(
            Server(service_servers.serve_models, plan.widths)
        ) as service,
    ):
        yield Servers(bare, service)


@dataclass
class Round:
    median_ms: float
    calls_per_second: float
    cpu_ms: float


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
        server = Server(service_servers.serve_slowly, favoured)
        stack.callback(server.close)
        clients = [
            stack.enter_context(TensorClient(server.address, identity=i, backoff=None))
            for i in identities
        ]
        calls = [functools.partial(call, client) for client in clients]
        rows = []
        idle_bytes = server.usage()[1]
        for half in "first", "second":
            times.clear()
            _run_round(server, calls, plan.rounds * plan.seconds / 2)
            for is_favoured in True, False:
                served = times.get((is_favoured, True), [])
                rows.append(
                    {
                        "callers": f"{'high' if is_favoured else 'low'}, {half} half",
                        "served": len(served),
                        "refused": len(times.get((is_favoured, False), [])),
                        "median_ms": (
                            statistics.median(served) * 1e3 if served else None
                        ),
                        "server_peak_growth_mib": (server.usage()[1] - idle_bytes)
                        / MIB,
                    }
                )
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
    row = torch.randn(1, width)
    return [functools.partial(client.module(name), row) for client in clients]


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

    cpu_before = server.usage()[0] + time.process_time()
    with ThreadPoolExecutor(len(calls)) as threads:
        runs = list(threads.map(repeat, calls))
    cpu = server.usage()[0] + time.process_time() - cpu_before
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
