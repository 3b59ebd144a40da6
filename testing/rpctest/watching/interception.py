"""Sees every collective of a rank, and tells the driver without waiting for it.

Calls are caught in torch's dispatcher, which those from C++ pass too: DDP's and the
functional collectives'. torch's flight recorder keeps no reduction, and its debug
wrapper makes asynchronous calls block, so neither can serve.
"""

import functools
import itertools
import os
import sys
import sysconfig
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any

from rpctest.collectives import calls
from rpctest.collectives.faults import CollectiveFaults
from rpctest.collectives.signatures import OPERATORS, signature_of, tensors_in
from rpctest.imports import when_imported

# The others, such as "fake" and "threaded", have no peers in other processes.
_REAL_BACKENDS = {"gloo", "nccl", "xccl", "ucc", "mpi"}
_LIBRARIES = tuple(
    {str(Path(__file__).parent), "<"}
    | {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}
)


class Interceptor:
    """Stays out of torch until a default process group starts, or a fault is set."""

    def __init__(
        self, tell: Callable[[calls.Event], None], die: Callable[[], None], test: str
    ) -> None:
        self.faults = CollectiveFaults(self._intercept, die)
        self._tell = tell
        self._test_file = test
        self._pid = os.getpid()
        self._ids = itertools.count()
        self._is_recording = False
        self._library: Any = None

    def record(self) -> None:
        when_imported("torch.distributed.distributed_c10d", self._watch_default_group)

    def _watch_default_group(self, c10d: Any) -> None:
        update = c10d._update_default_pg

        def update_and_tell(group: Any) -> None:
            update(group)
            if os.getpid() != self._pid:
                return
            backend = c10d._world.pg_map.get(group, ["fake"])[0]
            self._is_recording = backend not in ("fake", "threaded")
            if self._is_recording:
                self._intercept()
                self._tell(calls.Joined(group.rank(), group.size()))

        c10d._update_default_pg = update_and_tell

    def _intercept(self) -> None:
        if self._library is not None:
            return
        import torch

        # Every call passes this key, after autograd, tensor subclasses and tracing.
        key = torch._C.DispatchKey.BackendSelect
        below = torch._C._dispatch_keyset_full_after(key)
        self._library = torch.library.Library("c10d", "IMPL")
        for name in OPERATORS:
            operator = getattr(torch.ops.c10d, name).default
            kernel = functools.partial(self._call, name, operator, below)
            self._library.impl(name, kernel, key.name, with_keyset=True)
        work: Any = torch.distributed.Work
        work.wait = self._watched(work.wait)
        # Or `torch.compile` would take these frames for the model's.
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        for function in (self._call, work.wait):
            strategy = frames._FrameExecStrategy(skip, skip)
            frames.set_code_exec_strategy(function.__code__, strategy)

    def _call(self, name: str, operator: Any, below: Any, keys: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        call = None
        if os.getpid() == self._pid:
            self.faults._strike(OPERATORS[name][0])
            names = (argument.name for argument in operator._schema.arguments)
            with sys.modules["torch"]._C.DisableTorchFunction():
                call = self._describe(name, dict(zip(names, args, strict=False)))
        if call is None:
            return operator.redispatch(keys & below, *args)
        self._tell(call)
        blocks = name == "monitored_barrier_"
        if blocks:
            self._tell(calls.Launched(call.id))
        try:
            result = operator.redispatch(keys & below, *args)
        except Exception:
            self._tell(calls.WaitFailed() if blocks else calls.Refused(call.id))
            raise
        self._tell(calls.Launched(call.id))
        return result

    def _describe(self, name: str, arguments: Mapping[str, Any]) -> calls.Call | None:
        import torch.distributed as dist

        if not self._is_recording:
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
        error = sys.exception()
        handling = (
            f"{type(error).__name__}: {error}".partition("\n")[0] if error else None
        )
        return calls.Call(
            next(self._ids),
            group.group_name,
            backend.name(),
            tuple(sorted(members, key=members.__getitem__)),
            signature_of(name, arguments, len(members)),
            self._location(),
            timeout,
            handling,
        )

    def _location(self) -> str:
        """Return the closest line that is the user's, or else the closest of all."""
        frames = []
        frame: FrameType | None = sys._getframe()
        while frame and "/_pytest/" not in frame.f_code.co_filename:
            frames.append(frame)
            frame = frame.f_back
        outside = [f for f in frames if f.f_globals.get("__package__") != __package__]
        users = (
            frame
            for frame in outside
            if frame.f_code.co_filename == self._test_file
            or frame.f_code.co_name.startswith("test")
            or not frame.f_code.co_filename.startswith(_LIBRARIES)
        )
        found = next(itertools.chain(users, outside), None)
        if found is None:
            return "a native thread"
        return f"{found.f_code.co_filename}:{found.f_lineno}"

    def _watched(self, wait: Callable[..., bool]) -> Callable[..., bool]:
        def _wait_for_work(work: Any, timeout: timedelta = timedelta(0)) -> bool:
            __tracebackhide__ = True
            try:
                return wait(work, timeout)
            except Exception:
                if os.getpid() == self._pid:
                    self._tell(calls.WaitFailed())
                raise

        return _wait_for_work


def is_waiting_in(frame: FrameType) -> bool:
    """Say whether a thread's innermost frame waits for a collective without limit."""
    is_wait = frame.f_code.co_name == "_wait_for_work" and frame.f_globals is globals()
    return is_wait and not frame.f_locals["timeout"]


def _holds_tensors(argument: str) -> bool:
    return (
        argument.startswith(("tensor", "input", "output")) and "split" not in argument
    )
