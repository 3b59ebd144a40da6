"""Remote calls and references, with the API of `torch.distributed.rpc`."""

from rpcbackends.core.options import RpcBackendOptions
from rpcbackends.rpc import functions
from rpcbackends.rpc.calls import rpc_async, rpc_sync
from rpcbackends.rpc.debug import CallInfo, calls_in_flight, debug_counters
from rpcbackends.rpc.lifecycle import (
    BackendType,
    init_rpc,
    is_initialized,
    session,
    shutdown,
)
from rpcbackends.rpc.rref import RRef, remote
from rpcbackends.rpc.workers import WorkerInfo, get_worker_info, get_worker_infos
from rpcbackends.transports import Tls

__all__ = [
    "BackendType",
    "CallInfo",
    "RRef",
    "RpcBackendOptions",
    "Tls",
    "WorkerInfo",
    "calls_in_flight",
    "debug_counters",
    "functions",
    "get_worker_info",
    "get_worker_infos",
    "init_rpc",
    "is_initialized",
    "remote",
    "rpc_async",
    "rpc_sync",
    "session",
    "shutdown",
]
