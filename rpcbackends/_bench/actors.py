"""Times actors, streams and broadcasts, and checks what each of them delivers."""

import contextlib
import functools
import multiprocessing
import statistics
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.managers import BaseManager
from typing import Any

import torch
import torch.distributed as dist

from rpcbackends import rpc
from rpcbackends._bench import workers
from rpcbackends._bench.comparing import compare, row_of, timer
from rpcbackends._bench.tables import Rows, Tables
from rpcbackends._bench.workloads import Runtime, echo
from rpcbackends.transports import backend_names

PARTS = "actor", "stream", "broadcast"
_CALLS, _TENSORS, _RECEIVERS = 200, 192, 4
# By name, how many items a stream has, and the elements of each. None is a number.
_STREAMS = {"4,000 numbers": (4000, None), "200 tensors of 1 MiB": (200, 1 << 18)}
_weights: list[torch.Tensor] = []


class _Echo:
    def echo(self, value: Any) -> Any:
        return value


class _Manager(BaseManager):
    echoer: Any


_Manager.register("echoer", _Echo)


def run(
    backend: Sequence[str] = ("hybrid",),
    only: Sequence[str] = PARTS,
    rounds: int = 5,
    mib: int = 256,
) -> Tables:
    workers.require_known(backend, backend_names())
    workers.require_known(only, PARTS)
    for name in backend:
        rows = []
        if "actor" in only:
            rows += workers.run_caller(name, 2, _compare_actors, rounds)
        if "stream" in only:
            rows += workers.run_caller(name, 2, _compare_streams, rounds)
        if "broadcast" in only:
            rows += _compare_broadcasts(name, rounds, mib)
        yield "results" if len(backend) == 1 else name, rows


def _compare_actors(_runtime: Runtime, rounds: int) -> Rows:
    actor, numbers = rpc.actor(1, _Echo), list(range(_CALLS))
    name = f"{_CALLS} calls of an actor"
    ours = timer(lambda: [actor.echo(n).wait() for n in numbers], numbers)
    plain = timer(lambda: [rpc.rpc_sync(1, echo, (n,)) for n in numbers], numbers)
    with _Manager(ctx=multiprocessing.get_context("spawn")) as manager:
        proxy = manager.echoer()
        managed = timer(lambda: list(map(proxy.echo, numbers)), numbers)
        return [
            compare(name, ours, "rpc_sync", plain, rounds),
            compare(name, ours, "a multiprocessing manager", managed, rounds),
        ]


def _items(count: int, size: int | None) -> Iterator[Any]:
    for number in range(count):
        yield number if size is None else torch.full((size,), float(number))


def _total(items: Iterator[Any]) -> int:
    return sum(item if type(item) is int else int(item[-1]) for item in items)


def _fill_pipe(pipe: Connection) -> None:
    torch.set_num_threads(1)
    while shape := pipe.recv():
        for item in _items(*shape):
            pipe.send(item)


@contextlib.contextmanager
def _pipe_from_a_producer() -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (producer := context.Process(target=_fill_pipe, args=(theirs,))).start()
    try:
        yield ours
    finally:
        ours.send(None)
        producer.join()


def _compare_streams(_runtime: Runtime, rounds: int) -> Rows:
    def by_stream(count: int, size: int | None) -> int:
        return _total(rpc.stream(1, _items, (count, size)))

    def by_pipe(count: int, size: int | None) -> int:
        pipe.send((count, size))
        return _total(pipe.recv() for _ in range(count))

    rows = []
    with _pipe_from_a_producer() as pipe:
        for name, shape in _STREAMS.items():
            ours, piped = (
                timer(functools.partial(way, *shape), sum(range(shape[0])))
                for way in (by_stream, by_pipe)
            )
            peer = "a multiprocessing pipe"
            rows.append(compare(f"Streaming {name}", ours, peer, piped, rounds))
    return rows


def _compare_broadcasts(backend: str, rounds: int, mib: int) -> Rows:
    size = _RECEIVERS + 1
    pairs = [
        (
            workers.run_caller(backend, size, _broadcast_by_call, mib),
            workers.run_ranks(_broadcast_by_gloo, size, mib)[0],
        )
        for _ in range(rounds)
    ]
    return [row_of(f"Broadcasting {mib} MiB to {_RECEIVERS}", "gloo", pairs)]


def _make_weights(mib: int) -> list[torch.Tensor]:
    return [torch.zeros((mib << 18) // _TENSORS) for _ in range(_TENSORS)]


def _load(weights: list[torch.Tensor]) -> float:
    if not _weights:
        _weights.extend(map(torch.empty_like, weights))
    for own, new in zip(_weights, weights, strict=True):
        own.copy_(new)
    return float(_weights[-1][-1])


def _median_once_warm(step: Any) -> float:
    return statistics.median([timer(step, True)() for _ in range(5)][2:])


def _broadcast_by_call(_runtime: Runtime, mib: int) -> float:
    weights = _make_weights(mib)

    def step() -> bool:
        version = float(weights[-1].add_(1)[-1])
        futures = rpc.broadcast(range(1, _RECEIVERS + 1), _load, (weights,))
        return [future.wait() for future in futures] == [version] * _RECEIVERS

    return _median_once_warm(step)


def _broadcast_by_gloo(rank: int, init_method: str, mib: int) -> float:
    dist.init_process_group("gloo", init_method, rank=rank, world_size=_RECEIVERS + 1)
    weights, versions = _make_weights(mib), iter(range(1, 100))

    def step() -> bool:
        version = next(versions)
        if rank == 0:
            weights[-1].fill_(version)
        for weight in weights:
            dist.broadcast(weight, 0)
        dist.barrier()
        return bool(weights[-1][-1] == version)

    return _median_once_warm(step)
