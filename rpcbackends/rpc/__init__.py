"""Remote calls and references, with the API of `torch.distributed.rpc`."""

from rpcbackends._options import RpcBackendOptions
from rpcbackends._runtime.status import CallInfo
from rpcbackends.rpc import functions
from rpcbackends.rpc.actors import ActorHandle, actor
from rpcbackends.rpc.broadcasts import broadcast
from rpcbackends.rpc.calls import rpc_async, rpc_sync
from rpcbackends.rpc.debug import (
    calls_in_flight,
    debug_counters,
    get_address,
    metrics,
    prometheus_collector,
)
from rpcbackends.rpc.lifecycle import (
    BackendType,
    init_rpc,
    is_initialized,
    session,
    shutdown,
)
from rpcbackends.rpc.pools.actor_list import ActorList
from rpcbackends.rpc.pools.pool import Pool
from rpcbackends.rpc.pools.starting import connect, spawn
from rpcbackends.rpc.rref import RRef, remote
from rpcbackends.rpc.streams import Stream, stream
from rpcbackends.rpc.tracing import trace
from rpcbackends.rpc.waiting import as_completed, cancelled, wait
from rpcbackends.rpc.workers import (
    MembershipEvent,
    WorkerInfo,
    get_worker_info,
    get_worker_infos,
    watch_membership,
)
from rpcbackends.transports import Tls

__all__ = [
    "ActorHandle",
    "ActorList",
    "BackendType",
    "CallInfo",
    "MembershipEvent",
    "Pool",
    "RRef",
    "RpcBackendOptions",
    "Stream",
    "Tls",
    "WorkerInfo",
    "actor",
    "as_completed",
    "broadcast",
    "calls_in_flight",
    "cancelled",
    "connect",
    "debug_counters",
    "functions",
    "get_address",
    "get_worker_info",
    "get_worker_infos",
    "init_rpc",
    "is_initialized",
    "metrics",
    "prometheus_collector",
    "remote",
    "rpc_async",
    "rpc_sync",
    "session",
    "shutdown",
    "spawn",
    "stream",
    "trace",
    "wait",
    "watch_membership",
]
