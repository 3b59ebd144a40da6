"""Checks that the tensors of an asynchronous collective are left alone until `wait`.

Comparing results would find only the runs that lost the race. So a call counts as in
flight from its launch to its `wait`, however soon it really ends, and every operator
that the launching thread runs meanwhile is checked against the call's memory.

The operators are seen through a dispatch key that is on only while a call is in flight.
A `TorchDispatchMode` would do the same, but modes form a stack, which launches and
waits do not follow, and `torch.compile` stands aside while one is on. Inputs are also
checksummed, for changes that no operator makes, as through NumPy.

Only calls that a program makes through `torch.distributed`, on CPU tensors, are
followed. torch's own may be waited for in C++, and a GPU's streams order calls too.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch

from rpctest.checks import Check
from rpctest.checks.events import Finding
from rpctest.collectives import calls
from rpctest.collectives.signatures import tensors_in
from rpctest.usercode import closest, frames, user_stack
from rpctest.watching import memory
from rpctest.watching.reporter import Reporter, hide_from_compiler

# torch keeps it for tests, and it lies above autograd, modes and tensor subclasses.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_NAMESPACES = ("_", "aten", "_c10d_functional")
_TAKE_ONLY_THE_SHAPE = ("is_", "sym_", "new_", "_has_", "record_stream", "set_")
# torch turns their results into subclasses, which it cannot once Python has seen them.
_UNSEEN = ("detach", "alias", "lift_fresh", "empty", "empty_strided")
# After any of these, it is out of sight when the call ends.
_HANDOVERS = ("get_future", "get_future_result", "boxed", "synchronize", "result")
# gloo takes the memory of these as it lies, and NCCL refuses a view with gaps.
_TAKE_RAW_MEMORY = {
    "all_reduce": ("tensors",),
    "broadcast": ("tensors",),
    "reduce": ("tensors",),
    "scatter": ("output_tensors", "input_tensors"),
    "reduce_scatter": ("output_tensors",),
    "all_to_all_single": ("output", "input"),
}


@dataclass
class _Buffer:
    tensor: torch.Tensor
    elements: np.ndarray
    is_result: bool
    checksum: int | None = None


@dataclass
class _Flight:
    call: calls.Call
    work: Any  # held, so that the program gets this same object
    buffers: list[_Buffer]
    is_reported: bool = False


class Buffers:
    """The calls that one process has in flight. Any thread may launch or wait."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._flights: dict[int, _Flight] = {}  # by the id of the work
        self._key: Any = torch._C._parse_dispatch_key(_KEY_NAME)
        self._libraries: list[torch.library.Library] = []
        self._watch_waits()

    def forget(self) -> None:
        self._flights.clear()

    def is_followed(self, launcher: FrameType, arguments: Mapping[str, Any]) -> bool:
        """Say whether a call that `launcher` makes is the program's to wait for."""
        if _module_of(launcher) != "torch.distributed.distributed_c10d":
            return False
        is_transfer = launcher.f_code.co_name in ("isend", "irecv")
        if not (is_transfer or launcher.f_locals.get("async_op")):
            return False
        wrappers = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_log")
        modules = map(_module_of, frames(launcher))
        caller = next((name for name in modules if not name.startswith(wrappers)), "")
        is_torchs = caller.startswith("torch.") and "testing" not in caller
        return not is_torchs and all(
            tensor.is_cpu for tensor, _ in _roles("", arguments, is_root=False)
        )

    def check_launch(self, call: calls.Call, arguments: Mapping[str, Any]) -> None:
        operation = call.signature.operation
        if self._flights:
            for tensor, is_result in _roles(operation, arguments, _is_root(call)):
                self._check_use(tensor, is_result, operation)
        if call.backend == "gloo" and len(call.members) > 1:
            self._check_layouts(call, arguments)

    def launched(
        self, call: calls.Call, arguments: Mapping[str, Any], work: Any
    ) -> None:
        buffers = [
            _Buffer(tensor, memory.elements(tensor), is_result)
            for tensor, is_result in _roles(
                call.signature.operation, arguments, _is_root(call)
            )
            if memory.is_plain(tensor)
        ]
        results = [buffer.elements for buffer in buffers if buffer.is_result]
        for buffer in buffers:
            if not any(np.may_share_memory(buffer.elements, r) for r in results):
                buffer.checksum = memory.checksum(buffer.tensor)
        work = torch.distributed.Work.unbox(work)
        self._flights[id(work)] = _Flight(call, work, buffers)
        self._follow_flights()

    def land(self, work: object) -> None:
        """End the flight of `work`, if it has one."""
        if (flight := self._flights.pop(id(work), None)) is None:
            return
        self._follow_flights()
        self._reporter.tell(calls.Waited(flight.call.id))
        for buffer in flight.buffers:
            tensor = buffer.tensor
            with torch._C.DisableTorchFunction():
                address = memory.is_plain(tensor) and tensor.data_ptr()
            if address != buffer.elements.ctypes.data:
                self._report(flight, "frees or replaces a tensor", "wait")
            elif buffer.checksum not in (None, memory.checksum(tensor)):
                self._report(flight, "changes the input", "wait")

    def _watch_waits(self) -> None:
        """`Work.wait` is the interceptor's, which calls `land`."""
        work: Any = torch.distributed.Work
        for name in _HANDOVERS:
            setattr(work, name, self._landing(getattr(work, name), lambda _: True))
        work.is_completed = self._landing(work.is_completed, bool)
        run_backward = torch.autograd._engine_run_backward

        # The engine undoes what a gradient's hook does to the thread's dispatch keys.
        def run_backward_and_follow(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = run_backward(*args, **kwargs)
            self._follow_flights()
            return result

        torch.autograd._engine_run_backward = run_backward_and_follow

    def _landing(self, method: Any, has_landed: Callable[[Any], bool]) -> Any:
        def call_and_land(work: Any) -> Any:
            if has_landed(result := method(work)):
                self.land(work)
            return result

        hide_from_compiler(call_and_land)
        return call_and_land

    def _follow_flights(self) -> None:
        """Turn this thread's dispatch key on while anything is in flight."""
        if self._flights and not self._libraries:
            self._register()
        if self._libraries:
            is_on = bool(self._flights)
            torch._C._dispatch_tls_set_dispatch_key_included(self._key, is_on)

    def _register(self) -> None:
        """A Python fallback cannot take tensor subclasses, so each gets a kernel."""
        self._libraries = [torch.library.Library(n, "IMPL") for n in _NAMESPACES]
        others, *libraries = self._libraries
        others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
        by_namespace = {library.ns: library for library in libraries}
        for full_name in torch._C._dispatch_get_all_op_names():
            namespace, _, name = full_name.partition("::")
            if namespace in by_namespace and _may_use_values(full_name, name):
                kernel = functools.partial(self._run_operator, full_name)
                by_namespace[namespace].impl(name, kernel, _KEY_NAME)
        to_list = torch.Tensor.tolist

        def tolist(tensor: torch.Tensor) -> Any:  # it runs no operator
            if self._flights:
                self._check_use(tensor, False, "tolist")
            return to_list(tensor)

        torch.Tensor.tolist = tolist  # type: ignore[method-assign,assignment]
        hide_from_compiler(self._run_operator, tolist)

    def _run_operator(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        operator, keys = _operator(name), torch._C.DispatchKeySet(self._key)
        with torch._C._ExcludeDispatchKeyGuard(keys), torch._C.DisableTorchFunction():
            if self._flights:
                self._check_operator(operator, args, kwargs)
            else:  # another thread has waited
                self._follow_flights()
            return operator(*args, **kwargs)

    def _check_operator(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        name = operator._opname
        if name == "wait_tensor":  # it waits for the works registered for its tensor
            for flight, _ in list(self._overlapping(args[0])):
                self.land(flight.work)
        if torch.Tag.inplace_view in operator.tags:
            return
        for number, argument in enumerate(operator._schema.arguments):
            value = args[number] if number < len(args) else kwargs.get(argument.name)
            alias = argument.alias_info
            if alias is None or alias.is_write:  # or else it only makes a view
                for tensor in tensors_in(value):
                    self._check_use(tensor, alias is not None, name)

    def _overlapping(self, tensor: Any) -> Iterator[tuple[_Flight, _Buffer]]:
        tensor = getattr(tensor, "_local_tensor", tensor)
        if memory.is_plain(tensor) and tensor.is_cpu:
            elements = memory.elements(tensor)
            for flight in list(self._flights.values()):
                for buffer in flight.buffers:
                    if np.shares_memory(elements, buffer.elements):
                        yield flight, buffer

    def _check_use(self, tensor: Any, is_write: bool, operator: str) -> None:
        for flight, buffer in self._overlapping(tensor):
            if is_write:
                what = "the result" if buffer.is_result else "the input"
                self._report(flight, f"changes {what}", operator)
            elif buffer.is_result and not _is_own_part(flight, tensor):
                self._report(flight, "reads the result", operator)

    def _check_layouts(self, call: calls.Call, arguments: Mapping[str, Any]) -> None:
        operation = call.signature.operation
        tensors = [
            tensor
            for name in _TAKE_RAW_MEMORY.get(operation, ())
            for tensor in tensors_in(arguments[name])
            if memory.is_plain(tensor)
        ]
        orders = list(map(memory.memory_order, tensors))
        if None in orders:
            odd, problem = tensors[orders.index(None)], "a view with gaps"
        elif len({order == sorted(order, reverse=True) for order in orders}) > 1:  # type: ignore[arg-type]
            odd = next(tensor for tensor in tensors if not tensor.is_contiguous())
            problem = "a transposed view beside a contiguous tensor"
        else:
            return
        text = (
            f"passes {problem} to {operation} at {closest(call.stack)}\n\n"
            f"Its shape is {list(odd.shape)}, and its strides {list(odd.stride())}. "
            "gloo ignores strides here, and so takes the wrong elements. Pass a "
            "contiguous tensor."
        )
        self._reporter.tell(Finding(Check.BUFFERS, text, call.stack))

    def _report(self, flight: _Flight, misuse: str, by: str) -> None:
        if flight.is_reported:
            return
        flight.is_reported = True
        call, stack = flight.call, user_stack()
        text = (
            f"{misuse} of an asynchronous {call.signature.operation} before wait()\n\n"
            f"  started at {closest(call.stack)}\n"
            f"  seen in {by} at {closest(stack)}"
        )
        self._reporter.tell(Finding(Check.BUFFERS, text, stack))


def _may_use_values(full_name: str, name: str) -> bool:
    """A composite operator is seen by the operators that it calls."""
    base = name.partition(".")[0]
    return not (
        base.startswith(_TAKE_ONLY_THE_SHAPE)
        or base.endswith("_like")
        or base in _UNSEEN
        or torch._C._dispatch_has_kernel_for_dispatch_key(
            full_name, "CompositeImplicitAutograd"
        )
    )


@functools.cache
def _operator(full_name: str) -> Any:
    namespace, _, name = full_name.partition("::")
    base, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _is_root(call: calls.Call) -> bool:
    return call.signature.root == call.position


def _roles(
    operation: str, arguments: Mapping[str, Any], is_root: bool
) -> Iterator[tuple[torch.Tensor, bool]]:
    """Yield a call's tensors, each with whether the call writes to it."""
    only_sends = operation == calls.SEND or (operation == "broadcast" and is_root)
    for name, value in arguments.items():
        if name.startswith(("tensors", "input", "output")) and "split" not in name:
            for tensor in tensors_in(value):
                yield tensor, not (only_sends or name.startswith("input"))


def _is_own_part(flight: _Flight, tensor: torch.Tensor) -> bool:
    """A gather in place leaves the rank's own part of the result as it is."""
    return "gather" in flight.call.signature.operation and any(
        not buffer.is_result
        and buffer.tensor.data_ptr() <= tensor.data_ptr()
        and tensor.data_ptr() + tensor.nbytes
        <= buffer.tensor.data_ptr() + buffer.tensor.nbytes
        for buffer in flight.buffers
    )
