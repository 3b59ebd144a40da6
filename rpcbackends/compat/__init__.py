"""Runs programs that were written for `torch.distributed.rpc` on this runtime.

**Options.** `init_rpc` takes a native `RpcBackendOptions` or torch's
`TensorPipeRpcBackendOptions`. With torch's, other settings come from the `RPCBACKENDS_`
variables.

- `rpc_timeout` is for calls only. Start-up has its own limit, of 30 minutes.
- `init_method` is `env://`, `tcp://` or `file://`. Custom rendezvous handlers are not
  used. With `env://` and no `world_size`, the group is fixed if `WORLD_SIZE` is set,
  where torch's is dynamic.
- `num_worker_threads` bounds the functions that run at once, and the pool grows while
  they are blocked.
- Of `device_maps`, only the source devices are checked at start-up. A CUDA tensor with
  no map arrives on the device of the same index, where torch refuses it.
- `devices`, `set_devices`, `_transports` and `_channels` have no effect.
  `TP_SOCKET_IFNAME` and `GLOO_SOCKET_IFNAME` choose the interface.

**Where it imitates torch.** These also apply to native calls in the same process.

- A function that fails prints its traceback on the callee's stderr.
- An error becomes a `RuntimeError` if it comes from a `then` callback, a scripted
  function or a backward function, if it is an operator's complaint about its arguments,
  or if its class cannot be built from a message.
- `torch.jit.wait` is replaced, as torch's own holds the GIL.
- torch's `init_rpc` refuses a string as `backend`. Its `RemoteModule` refuses
  `state_dict` and the other methods that torch's refuses. `rref.remote().method()`
  waits for the value to exist.
- The autograd nodes that join workers are labelled `SendRpcBackward` and
  `RecvRpcBackward`.
- Calls, with the operators that ran on the callee, appear in
  `torch.autograd.profiler_legacy.profile`, and not in `torch.profiler.profile`.

**Where it differs from torch.**

- A group always has a secret, unless `RPCBACKENDS_IF_UNPROTECTED=allow` is set.
- Scripted code cannot hold an RRef, make calls or read a context's gradients. Scripted
  functions can be called remotely, and a scripted `RemoteModule` calls back into
  Python.
- `register_backend` raises, since there is no C++ agent to add.
- Only the visible elements of a view travel, and two views still share memory only if
  they overlap. torch sends the whole storage.
- Arguments are captured at the call, and `rpc_async` blocks while too many of its calls
  wait at the callee. torch queues without limit, and may send a tensor as it was
  changed later.
- Lambdas and closures are sent by value, where torch refuses them.
- Remote errors also keep their attributes. The runtime's own are subclasses of
  `RuntimeError`, with other text than torch's.
- A dead worker fails only what involves it, and cannot hang the others' shutdown.
- `_barrier` raises on a failure, where torch's logs it. `_ignore_rref_leak` has no
  effect, since shutdown frees every value.
- `str(rref)` is `RRef(owner=..., id=...)`.
- An `nn.Parameter` that is passed as an argument gets its gradient. An unused result
  does not hang `backward`, and the leaves behind an unused output get no gradient,
  where torch gives them zeros.
- `DistributedOptimizer` runs the class that it is given, and not a TorchScript version.
- A `RemoteModule` runs the remote module's hooks, obeys `train(False)`, takes its
  caller's grad and autocast modes, and warns if it changes an argument in place.
- Profiles leave out the work of `then` callbacks, and place remote events from the
  start of their call.
- `agent.gil_average_wait_time_us` is the time to retake the GIL after letting go,
  sampled at each served call.

**Private names that work.** Any other leads to torch's C++ agent, which is not running.

- In `rpc`, `rpc.api` and `torch._C._distributed_rpc`: `PyRRef`, `TensorPipeAgent`,
  `_get_current_rpc_agent`, `_is_current_rpc_agent_set`, `get_rpc_timeout`,
  `_set_rpc_timeout`, `_rref_context_get_debug_info` and `enable_gil_profiling`.
- In `rpc`: `_get_debug_info` and `_server_process_global_profile`.
- In `rpc.api`: `_all_gather`, `_barrier`, `_wait_all`, `_wait_all_workers`,
  `_require_initialized`, `_use_rpc_pickler`, `AllGatherStates` and `UNSET_RPC_TIMEOUT`.
- In `rpc.internal`: `_InternalRPCPickler`, `_internal_rpc_pickler` (with
  `_register_reducer`), `serialize`, `deserialize`, `PythonUDF` and `RPCExecMode`.
- On `RRef`: `_get_type`, `_get_future` and `_get_profiling_future`.
- In `autograd`: `DistAutogradContext`, `_new_context`, `_release_context`,
  `_retrieve_context`, `_current_context`, `_is_valid_context`, `_get_max_id` and
  `_get_debug_info`.
- In `nn.api.remote_module`: `_RemoteModule`, with `_module_interface_cls`.

In the native API, `get_worker_infos`, `is_initialized` and `debug_counters` take the
place of `_get_current_rpc_agent().get_worker_infos`, `_is_current_rpc_agent_set` and
`_get_debug_info`.
"""

__all__ = ["install"]


def install(backend: str | None = None) -> None:
    """Make `torch.distributed.rpc`, and what is built on it, run on this runtime.

    Call it before `init_rpc`, in every process. Names that were already imported from
    torch are rebound, and a torch that has no RPC modules is given them. It starts no
    thread and opens no socket, so a process may fork afterwards. It cannot be undone.

    Args:
        backend: The backend that stands in for TensorPipe. The default is `hybrid`, or
            the one that `rpcbackends run` or an earlier call chose.
    """
    # Here, so that the launcher can import this package without loading torch.
    from rpcbackends.compat import lifecycle, names

    lifecycle.prepare(backend)
    names.replace_torch_names()
