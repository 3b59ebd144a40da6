"""The table of torch's RPC names, and of what replaces each."""

import functools
import importlib.util
from typing import Any

from rpcbackends import autograd as native_autograd
from rpcbackends import optim, rpc
from rpcbackends.compat import (
    agent,
    autograd,
    calls,
    futures,
    gather,
    lifecycle,
    options,
    patching,
    pickler,
    profiler,
    remote_module,
    rref,
    serving,
    torchscript,
    workers,
)
from rpcbackends.rpc.extensions import register_extension
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT


def is_available() -> bool:
    return True


_EXTENSION = {
    "PyRRef": rpc.RRef,
    "RpcAgent": agent.TensorPipeAgent,
    "RpcBackendOptions": options.RpcBackendOptions,
    "TensorPipeAgent": agent.TensorPipeAgent,
    "WorkerInfo": workers.WorkerInfo,
    "_DEFAULT_INIT_METHOD": options.DEFAULT_INIT_METHOD,
    "_DEFAULT_NUM_WORKER_THREADS": options.DEFAULT_NUM_WORKER_THREADS,
    "_DEFAULT_RPC_TIMEOUT_SEC": options.DEFAULT_RPC_TIMEOUT_SEC,
    "_UNSET_RPC_TIMEOUT": UNSET_RPC_TIMEOUT,
    "_get_current_rpc_agent": agent.get_current_rpc_agent,
    "_is_current_rpc_agent_set": rpc.is_initialized,
    "_rref_context_get_debug_info": agent.rref_debug_info,
    "_set_and_start_rpc_agent": options.refuse_agents,
    "_set_rpc_timeout": agent.set_rpc_timeout,
    "enable_gil_profiling": agent.enable_gil_profiling,
    "get_rpc_timeout": agent.get_rpc_timeout,
}
_PUBLIC = {
    "AllGatherStates": gather.AllGatherStates,
    "RRef": rref.RRef,
    "get_worker_info": workers.get_worker_info,
    "remote": calls.remote,
    "rpc_async": calls.rpc_async,
    "rpc_sync": calls.rpc_sync,
    "shutdown": rpc.shutdown,
}
_AUTOGRAD_EXTENSION = {
    "DistAutogradContext": autograd.DistAutogradContext,
    "_current_context": autograd.current_context,
    "_get_debug_info": autograd.debug_info,
    "_get_max_id": autograd.max_context_id,
    "_is_valid_context": autograd.is_valid_context,
    "_new_context": autograd.new_context,
    "_release_context": autograd.release_context,
    "_retrieve_context": autograd.retrieve_context,
    "backward": autograd.backward,
    "get_gradients": native_autograd.get_gradients,
}
_TIMEOUTS = {"DEFAULT_SHUTDOWN_TIMEOUT": 0, "UNSET_RPC_TIMEOUT": UNSET_RPC_TIMEOUT}

_RPC: dict[str, dict[str, Any]] = {
    "torch._C._distributed_rpc": _EXTENSION,
    "torch._C._distributed_autograd": _AUTOGRAD_EXTENSION,
    "torch.distributed.rpc": {
        **_EXTENSION,
        **_PUBLIC,
        "BackendType": options.BackendType,
        "TensorPipeRpcBackendOptions": options.TensorPipeRpcBackendOptions,
        "_get_debug_info": agent.debug_info,
        "_init_rpc_backend": options.refuse_agents,
        "_server_process_global_profile": profiler.ServerProfile,
        "init_rpc": lifecycle.init_rpc,
        "is_available": is_available,
    },
    "torch.distributed.rpc.api": {
        **_EXTENSION,
        **_PUBLIC,
        **_TIMEOUTS,
        "_all_gather": gather.all_gather,
        "_barrier": gather.barrier,
        "_default_pickler": pickler.default_pickler,
        "_require_initialized": lifecycle.require_initialized,
        "_thread_local_var": calls.this_thread,
        "_use_rpc_pickler": pickler.use_rpc_pickler,
        "_wait_all": calls.waiting_for_all,
        "_wait_all_workers": gather.wait_all_workers,
    },
    "torch.distributed.rpc.backend_registry": {
        "BackendType": options.BackendType,
        "backend_registered": options.backend_registered,
        "construct_rpc_backend_options": options.construct_rpc_backend_options,
        "init_backend": options.refuse_agents,
        "register_backend": options.refuse_agents,
    },
    "torch.distributed.rpc.constants": {
        **_TIMEOUTS,
        "DEFAULT_INIT_METHOD": options.DEFAULT_INIT_METHOD,
        "DEFAULT_NUM_WORKER_THREADS": options.DEFAULT_NUM_WORKER_THREADS,
        "DEFAULT_RPC_TIMEOUT_SEC": options.DEFAULT_RPC_TIMEOUT_SEC,
    },
    "torch.distributed.rpc.functions": {
        "async_execution": rpc.functions.async_execution
    },
    "torch.distributed.rpc.internal": {
        "PythonUDF": pickler.PythonUDF,
        "RPCExecMode": profiler.RPCExecMode,
        "_InternalRPCPickler": pickler.RpcPickler,
        "_build_rpc_profiling_key": profiler.profiling_key,
        "_internal_rpc_pickler": pickler.default_pickler,
        "deserialize": pickler.default_pickler.deserialize,
        "serialize": pickler.default_pickler.serialize,
    },
    "torch.distributed.rpc.options": {
        "TensorPipeRpcBackendOptions": options.TensorPipeRpcBackendOptions
    },
    "torch.distributed.autograd": {
        **_AUTOGRAD_EXTENSION,
        "context": autograd.context,
        "is_available": is_available,
    },
    "torch.jit": {"wait": futures.jit_wait},
    "torch.nn.parallel.distributed": {"RPC_AVAILABLE": True, "RRef": rref.RRef},
}
_OPTIMIZER = {"DistributedOptimizer": optim.DistributedOptimizer}
_MODULE = {"RemoteModule": remote_module.RemoteModule}
# These are slow to import, and most programs never do.
_ON_DEMAND: dict[str, dict[str, dict[str, Any]]] = {
    "torch.distributed.optim": {
        "torch.distributed.optim": _OPTIMIZER,
        "torch.distributed.optim.optimizer": _OPTIMIZER,
    },
    "torch.distributed.nn": {
        "torch.distributed.nn": _MODULE,
        "torch.distributed.nn.api.remote_module": {
            **_MODULE,
            "_REMOTE_MODULE_PICKLED_ATTRIBUTES": remote_module.PICKLED_ATTRIBUTES,
            "_RemoteModule": remote_module.RemoteModule,
        },
    },
}


@functools.cache  # once
def replace_torch_names() -> None:
    patching.replace(_RPC)
    for package, modules in _ON_DEMAND.items():
        patching.when_loaded(package, functools.partial(patching.replace, modules))
    torchscript.register_with_compiler()
    pickler.apply_reducers_to_messages()
    autograd.label_nodes()
    register_extension(serving.TorchServing)
    register_extension(gather.Gathers)
    if importlib.util.find_spec(profiler.LEGACY_MODULE) is not None:
        profiler.follow_legacy_profiler()
        register_extension(profiler.Profiler)
