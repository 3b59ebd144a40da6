"""The object that torch calls the agent, and torch's debug information."""

import time
from typing import Any

from rpcbackends._arguments import check_seconds
from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.current import current_agent
from rpcbackends.compat import autograd, rref
from rpcbackends.compat.options import DeviceMap, TensorPipeRpcBackendOptions
from rpcbackends.compat.workers import WorkerInfo, get_worker_info


class _GilProbe:
    """Measures how long a thread that lets go of the GIL waits to have it back."""

    def __init__(self) -> None:
        self.enabled = False
        self._seconds = 0.0
        self._samples = 0

    def sample(self) -> None:
        start = time.perf_counter()
        time.sleep(0)
        self._seconds += time.perf_counter() - start
        self._samples += 1

    def average_microseconds(self) -> float:
        self.sample()
        return 1e6 * self._seconds / self._samples


gil_probe = _GilProbe()


class TensorPipeAgent:
    """A view of the running worker. No TensorPipe is involved."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.is_static_group = not agent.is_dynamic

    def get_worker_info(self, worker: str | int | None = None) -> WorkerInfo:
        return get_worker_info(worker)

    def get_worker_infos(self) -> list[WorkerInfo]:
        return [WorkerInfo(m.name, m.rank) for m in self._agent.directory.members()]

    def get_debug_info(self) -> dict[str, str]:
        agent = self._agent
        size, serving = agent.options.num_worker_threads, len(agent.jobs.unanswered)
        info: dict[str, float] = {
            "agent.thread_pool_size": size,
            "agent.num_idle_threads": max(size - serving, 0),
            "agent.client_active_calls": len(agent.pending.table),
            "agent.server_active_calls": serving,
        }
        if gil_probe.enabled:
            info["agent.gil_average_wait_time_us"] = gil_probe.average_microseconds()
        return _as_text(info)

    get_metrics = get_debug_info

    def _get_device_map(self, worker: WorkerInfo) -> DeviceMap:
        return dict(self._agent.device_maps.forward.get(worker.name, {}))

    def _get_backend_options(self) -> TensorPipeRpcBackendOptions:
        options = self._agent.options
        return TensorPipeRpcBackendOptions(
            num_worker_threads=options.num_worker_threads,
            rpc_timeout=options.rpc_timeout,
            init_method=options.init_method,
            device_maps=options.device_maps,
        )


def get_current_rpc_agent() -> TensorPipeAgent:
    return TensorPipeAgent(current_agent())


def get_rpc_timeout() -> float:
    return current_agent().options.rpc_timeout


def set_rpc_timeout(rpc_timeout: float) -> None:
    check_seconds("rpc_timeout", rpc_timeout)
    current_agent().options.rpc_timeout = rpc_timeout


def enable_gil_profiling(flag: bool) -> None:
    gil_probe.enabled = flag


def rref_debug_info() -> dict[str, str]:
    references = current_agent().references
    return _as_text(
        {
            "num_owner_rrefs": references.counters()["owned_rrefs"],
            "num_forks": references.count_copies(),
            # Only the answer to `remote` is ever awaited on behalf of an RRef.
            "num_pending_users": len(rref.unconfirmed),
            "num_pending_futures": len(rref.unconfirmed),
        }
    )


def debug_info() -> dict[str, Any]:
    agent_info = get_current_rpc_agent().get_debug_info()
    return {**rref_debug_info(), **agent_info, **autograd.debug_info()}


def _as_text(counts: dict[str, float]) -> dict[str, str]:
    return {name: str(count) for name, count in counts.items()}
