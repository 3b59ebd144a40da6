"""Has the profiler and DDP's log tell of a simulated group as of a real one."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rpctest.simulation.group_messages import CONNECT, MONITORED_BARRIER, Call, Flow
from rpctest.simulation.rank.operands import Operands

# A backend gives all the forms of a collective one name.
_FORMS = "_coalesced", "_into_tensor", "_tensor", "_single"
_GLOO_VARIABLES = "GLOO_SOCKET_IFNAME", "GLOO_DEVICE_TRANSPORT"


def start_event(
    backend: str, call: Call, tensors: Operands
) -> Callable[[], None] | None:
    """If this thread is profiled, open the call's event. Return what closes it."""
    is_unnamed = call.operation in (CONNECT, MONITORED_BARRIER)
    if is_unnamed or not torch.autograd._profiler_enabled():
        return None
    name = functools.reduce(str.removesuffix, _FORMS, call.operation)
    if call.flow is Flow.RECEIVE and call.peer is None:
        name = "recvAnySource"
    shown = tensors.whole_inputs or tensors.inputs or tensors.outputs
    event = torch.autograd._record_function_with_args_enter(f"{backend}:{name}", *shown)
    # Unlike a plain exit, this takes the profiler's state along to the other thread.
    end: torch.futures.Future[None] = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, end)
    return functools.partial(end.set_result, None)


def name_backends_in_ddps_log(ddp: Any) -> None:
    """Its logger is native, and so sees the inert backend."""
    native = ddp.DistributedDataParallel._get_ddp_logging_data

    @functools.wraps(native)
    def logging_data(model: Any) -> dict[str, Any]:
        data = native(model) | {"backend_name": model.process_group.name()}
        if data["backend_name"] == "gloo":
            data |= {name.lower(): os.getenv(name, "N/A") for name in _GLOO_VARIABLES}
            gloo: Any = dist.ProcessGroupGloo
            data["gloo_num_threads"] = gloo._Options()._threads
        return data

    ddp.DistributedDataParallel._get_ddp_logging_data = logging_data
