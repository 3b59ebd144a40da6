"""Remote calls, references, actors and pools.

The names that `torch.distributed.rpc` also has keep its signatures. The rules below
hold for every kind of call.

**How tensors and arrays arrive.** A value may hold any number of RRefs, and up to
500,000 tensors or arrays of over 16 KiB.

- A tensor keeps its dtype, layout, `requires_grad` and Python attributes, and is
  writable. Above 16 KiB its storage may be unable to grow, so `clone()` it before
  `resize_`. Under compat, as in torch, only subclasses keep their attributes.
- A view brings only its visible elements. A non-contiguous one stays so, though a
  strided slice may have other strides. Overlapping windows, as from `unfold`, are no
  larger than their storage, and the elements between them are zero.
- A tensor that appears twice arrives as one object. Tensors that overlap in memory,
  such as tied weights, are sent once and overlap in the same way. So do NumPy arrays,
  unless they hold objects or are of a subclass. Views of one storage that share no
  element arrive apart.
- A subclass of `Tensor` or `Parameter` keeps its class and attributes, or uses its own
  pickling if it has one.
- A jagged tensor keeps its ragged dimension. Those that share offsets still fit each
  other, also across calls and on their way back.
- A quantized tensor arrives whole. A view of packed values (`quint4x2`, `quint2x4`) is
  refused.
- The result of a pending collective arrives complete, as a plain tensor.
- A DTensor arrives as the sender's shard, which can communicate only in the sender's
  process. Send `full_tensor()` for the whole.
- A dual tensor, or one inside a `torch.func` transform, is refused.
- A read-only NumPy array arrives writable.

**How functions and classes arrive.** One that can be imported, from a script's
`__main__` too, goes by name, and the callee uses its own, with its own globals. A
lambda, closure or local class is copied, with the globals that it uses. The script of a
driver that calls `connect` is treated like a notebook.

- For a notebook's definition, the callee uses its own if it has the same one, because
  it was forked from the notebook or ran the same cells. "The same" covers the code, its
  default values and class attributes, and every function and class of the notebook that
  it uses. Other globals are not compared, so such a worker does not see a later
  `lr = 0.1`.
- Otherwise the callee gets a copy, and the copies from one notebook share their
  globals. Every call takes along the values of the function's globals. While a value
  stays the same at the sender, the callee keeps its own object, with whatever earlier
  calls did to it. A new value replaces it for the calls that follow. So if a loop
  changes a global between calls, each call sees the value that it was sent with, unless
  the function has a `global` statement.
- A global that cannot be pickled is an error only if the callee needs the copy.
- Receiving an instance never changes a class that the receiver defined. A copy of a
  class follows later changes to the original. Tracebacks through a copy show its
  source, if the sender has that.
- Code is copied only between workers whose Python has the same bytecode, which in
  practice means the same minor version. Otherwise the call raises, and names both
  versions.

**Coroutines.** Any call takes an `async def` function. Those of plain calls share one
event loop on each worker, so they must `await` futures and RRefs: `wait()` and
`rpc_sync` would stop the loop. While it is suspended, each task keeps its own grad,
inference and autocast modes, default device, function and dispatch modes, and
saved-tensor hooks if torch can read those, as 2.13 can. Tasks share the thread's other
state, such as its current CUDA stream.

**CUDA.** A CUDA tensor is copied to host memory at the call, after the work queued on
the caller's stream, and to its device on arrival. If the callee lacks that device, the
call fails with `SerializationError`. Served functions, backward passes and optimizer
steps use each device's default stream. A thread on another stream is ordered with them,
without blocking the host, at `RRef(value)`, `local_value`, the owner's `to_here`,
`backward` and `DistributedOptimizer.step`. The value's tensors are also recorded on the
stream that takes them, so that their memory is not reused early. A function that uses
streams of its own must join them before it returns, or return a `torch.futures.Future`
that names its `devices`.

`pytest tests/cuda` checks the copies and the ordering. It has passed on each backend on
one H200, with Python 3.12 and torch 2.11. Nothing has been run on several GPUs, and the
recording of tensors on streams has been checked only against torch's source.

**Signals.** Ctrl-C, or any exception from a signal handler, may land in any call, wait,
backward pass or shutdown, and the group goes on working. An interrupted call may still
run on its callee. A handler may itself make calls, or shut down. In any threaded Python
program on Linux, a thread that is starting can take a signal meant for the main thread,
and the handler then runs only when the main thread's current wait ends. The runtime's
own threads make that rare by holding back while a signal is pending. To rule it out,
wait in short steps.

**Forks.** A forked child, such as a `DataLoader` worker, does not disturb its parent's
group and cannot use it. It can call `init_rpc` itself, unless both it and its parent
need gRPC, in which case it must be started by `spawn`.

**Finalizers.** Do not make calls from `__del__`, since the garbage collector can run it
on a thread that the call needs.
"""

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
