"""The part of `torch.distributed.rpc` that this runtime has. Calls never time out."""

import types
from typing import Any, NamedTuple

from tinyrpc.futures import Future
from tinyrpc.worker import CallInfo, Worker, WorkerInfo

_worker: Worker | None = None


class Options(NamedTuple):
    init_method: str  # file://...


def init_rpc(
    name: str, backend: str, rank: int, world_size: int, rpc_backend_options: Options
) -> None:
    global _worker
    store_file = rpc_backend_options.init_method.removeprefix("file://")
    _worker = Worker(WorkerInfo(name, rank), world_size, store_file)
    _worker.start_serving()


def is_initialized() -> bool:
    return _worker is not None


def shutdown(graceful: bool = True) -> None:
    global _worker
    if graceful:
        _running().wait_for_the_others()
    _running().close()
    _worker = None


def get_worker_info(worker: str | int | WorkerInfo | None = None) -> WorkerInfo:
    if worker is None:
        return _running().me
    for info in _running().addresses:
        if worker in (info, info.name, info.id):
            return info
    raise ValueError(f"there is no worker {worker!r}")


def rpc_async(
    to: Any, func: Any, args: Any = None, kwargs: Any = None, timeout: float = 0
) -> Future:
    return _running().call(get_worker_info(to), func, args or (), kwargs or {})


def rpc_sync(
    to: Any, func: Any, args: Any = None, kwargs: Any = None, timeout: float = 0
) -> Any:
    return rpc_async(to, func, args, kwargs, timeout).wait()


def calls_in_flight() -> list[CallInfo]:
    return list(_running().calls.values())


def _async_execution(func: Any) -> Any:
    func.answers_with_a_future = True
    return func


functions = types.SimpleNamespace(async_execution=_async_execution)


def _running() -> Worker:
    if _worker is None:
        raise RuntimeError("RPC has not been initialized: call init_rpc first")
    return _worker
