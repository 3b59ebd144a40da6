"""Sees every collective of a rank, and tells the judge without waiting for it.

Calls are caught in torch's dispatcher, which those from C++ pass too: DDP's and the
functional collectives'. torch's flight recorder keeps no reduction, and its debug
wrapper makes asynchronous calls block, so neither can serve.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rpctest.checks import Check
from rpctest.collectives import calls
from rpctest.collectives.signatures import OPERATORS, signature_of, tensors_in
from rpctest.usercode import user_stack
from rpctest.watching.buffers import Buffers
from rpctest.watching.origins import Origins
from rpctest.watching.replicas import ReplicaWatcher
from rpctest.watching.reporter import Reporter, hide_from_compiler

# The others, such as "fake" and "threaded", have no peers in other processes.
_REAL_BACKENDS = {"gloo", "nccl", "xccl", "ucc", "mpi"}


class Interceptor:
    """A process's kernels for the `c10d` operators, which run on the caller's thread.

    `strike` is given each call's name first, and may delay it or end the process.
    """

    def __init__(
        self,
        reporter: Reporter,
        checks: Collection[Check],
        strike: Callable[[str], None],
    ) -> None:
        self.is_recording = False
        self.replicas = ReplicaWatcher(reporter) if Check.REPLICAS in checks else None
        self._buffers = Buffers(reporter) if Check.BUFFERS in checks else None
        self._origins = Origins()
        self._reporter = reporter
        self._strike = strike
        self._ids = itertools.count()
        # Every call passes this key, after autograd, tensor subclasses and tracing.
        key = torch._C.DispatchKey.BackendSelect
        below = torch._C._dispatch_keyset_full_after(key)
        self._library = torch.library.Library("c10d", "IMPL")
        for name in OPERATORS:
            operator = getattr(torch.ops.c10d, name).default
            kernel = functools.partial(self._call, name, operator, below)
            self._library.impl(name, kernel, key.name, with_keyset=True)
        work: Any = dist.Work
        work.wait = self._watched(work.wait)
        hide_from_compiler(self._call, work.wait)

    def forget(self) -> None:
        """Drop all that belongs to a default group that is gone."""
        self.is_recording = False
        for part in (self.replicas, self._buffers, self._origins):
            if part:
                part.forget()

    def tell_new_group(self, ranks: list[int], timeout: timedelta | None) -> None:
        """Every rank must make every group, in one order, as torch numbers them."""
        call = calls.Call(
            next(self._ids),
            group="0",
            backend=calls.NEW_GROUP,
            members=tuple(range(dist.get_world_size())),
            position=dist.get_rank(),
            signature=calls.Signature(calls.NEW_GROUP, ranks=tuple(ranks)),
            stack=user_stack(),
            timeout=timeout.total_seconds() if timeout else float("inf"),
            handling=_error_being_handled(),
        )
        self._reporter.tell(call)
        self._reporter.tell(calls.Launched(call.id))

    def _call(self, name: str, operator: Any, below: Any, keys: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        call, tell = None, self._reporter.tell
        if self._reporter.is_open:
            self._strike(OPERATORS[name][0])
            names = (argument.name for argument in operator._schema.arguments)
            arguments = dict(zip(names, args, strict=False))
            with torch._C.DisableTorchFunction():
                call = self._describe(name, arguments)
        if call is None:
            return operator.redispatch(keys & below, *args)
        if buffers := self._buffers:
            with torch._C.DisableTorchFunction():
                launcher = sys._getframe().f_back  # none, on a native thread
                if launcher and buffers.is_followed(launcher, arguments):
                    call = call._replace(is_deferred=True)
                buffers.check_launch(call, arguments)
        tell(call)
        blocks = name == "monitored_barrier_"
        if blocks:
            tell(calls.Launched(call.id))
        try:
            result = operator.redispatch(keys & below, *args)
        except Exception:
            tell(calls.WaitFailed() if blocks else calls.Refused(call.id))
            raise
        tell(calls.Launched(call.id))
        if buffers and call.is_deferred:
            work = result[-1] if isinstance(result, tuple) else result
            buffers.launched(call, arguments, work)
        return result

    def _describe(self, name: str, arguments: Mapping[str, Any]) -> calls.Call | None:
        if not self.is_recording:
            return None
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        members = dist.distributed_c10d._world.pg_group_ranks.get(group)
        tensors = tensors_in([v for k, v in arguments.items() if _holds_tensors(k)])
        served = {device.type for device in group._device_types}
        if not members or not tensors or tensors[0].device.type not in served:
            return None
        backend = group._get_backend(tensors[0].device)
        backend = getattr(backend, "wrapped_pg", backend)
        if backend.name() not in _REAL_BACKENDS:
            return None
        timeout = arguments.get("timeout", -1) / 1000
        if timeout <= 0:
            options = getattr(backend, "options", None)
            timeout = options._timeout.total_seconds() if options else float("inf")
        layer, layer_name = self._origins.fsdp_layer()
        if layer and self.replicas:
            self.replicas.note_fsdp_layer(layer)
        elif name.startswith("allreduce") and self.replicas:
            self.replicas.note_reduction(tensors)
        return calls.Call(
            next(self._ids),
            group.group_name,
            backend.name(),
            tuple(sorted(members, key=members.__getitem__)),
            group.rank(),
            signature_of(name, arguments, len(members)),
            user_stack(),
            timeout,
            _error_being_handled(),
            layer=layer_name,
            bucket=self._origins.ddp_bucket(),
        )

    def _watched(self, wait: Callable[..., bool]) -> Callable[..., bool]:
        def _wait_for_work(work: Any, timeout: timedelta = timedelta(0)) -> bool:
            __tracebackhide__ = True
            try:
                return wait(work, timeout)
            except Exception:
                self._reporter.tell(calls.WaitFailed())
                raise
            finally:
                if self._buffers:
                    self._buffers.land(work)

        return _wait_for_work


def _error_being_handled() -> str | None:
    error = sys.exception()
    return f"{type(error).__name__}: {error}".partition("\n")[0] if error else None


def _holds_tensors(argument: str) -> bool:
    return (
        argument.startswith(("tensor", "input", "output")) and "split" not in argument
    )
