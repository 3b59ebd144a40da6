"""Makes gloo's and NCCL's process groups in a simulated rank.

A group stays torch's own `ProcessGroup`, so its methods, DDP and the kit's checks all
still go through the dispatcher. Beneath it lies an inert backend, and the `c10d`
operators' CPU kernels are replaced by one that tells the conductor. A subclass of
`ProcessGroup` would bypass the dispatcher, and `Backend` cannot be subclassed.
"""

import collections
import functools
import inspect
import itertools
import threading
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rpctest.collectives.signatures import OPERATORS, tensors_in
from rpctest.imports import when_imported
from rpctest.simulation import group_messages as messages
from rpctest.simulation.choices import Rules
from rpctest.simulation.conducting.reductions import REDUCTIONS
from rpctest.simulation.rank import reporting, stores, works
from rpctest.simulation.rank.limits import refuse
from rpctest.simulation.rank.operands import Operands, operands_of
from rpctest.simulation.rank.scheduler import here, required
from rpctest.simulation.rank.sites import callers_site
from rpctest.watching.reporter import hide_from_compiler

c10d: Any = dist.distributed_c10d
_Inert: Any = torch._C._distributed_c10d.FakeProcessGroup
_CPU = torch.device("cpu")
_NCCL_TIMEOUT = timedelta(minutes=10)


class _Group(NamedTuple):
    number: int
    backend: str
    position: int
    size: int


# An inert backend has its group's number, from 1, as its `fake_option`.
_groups: dict[int, _Group] = {}
_launched = collections.Counter[int]()  # calls, by group
_call_ids = itertools.count()
_this_thread = threading.local()
_library = torch.library.Library("c10d", "IMPL")


@functools.cache
def _flights() -> works.Flights:
    return works.Flights(required())


def _group_of(backend: Any) -> _Group | None:
    """Return the simulated group of a backend, or of torch's own group above it."""
    if type(backend) is dist.ProcessGroup and _CPU in backend._device_types:
        backend = backend._get_backend(_CPU)
    is_inert = isinstance(backend, _Inert)
    return _groups.get(backend.options.fake_option) if is_inert else None


# Making a group


class _GlooType(type):
    def __instancecheck__(cls, backend: Any) -> bool:
        return isinstance(backend, _Inert) and _group_of(backend) is not None


class _Gloo(metaclass=_GlooType):
    """What `distributed_c10d` takes for `ProcessGroupGloo`."""

    def __new__(cls, store: Any, position: int, size: int, timeout: timedelta) -> Any:
        name, backend = _this_thread.making
        scheduler, number = required(), len(_groups) + 1
        group = _groups[number] = _Group(number, backend, position, size)
        rules = Rules.NCCL if backend == "nccl" else scheduler.plan.rules
        if getattr(_this_thread, "names_gloo", False):
            rules = Rules.GLOO
        key = stores.address_of(store), name, size
        scheduler.send(messages.Join(number, key, position, rules, backend == "gloo"))
        if backend == "gloo":  # NCCL connects at the first call
            everyone, seconds = Operands(messages.EVERYWHERE), timeout.total_seconds()
            _launch(group, messages.CONNECT, everyone, seconds).simulated_wait()
        options = _Inert.Options()
        options.fake_option, options.error_on_collective = number, True
        options._timeout = timeout
        return _Inert._create_internal(position, size, options)


def _make_group(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Have torch make a group of gloo, whichever backend was asked for."""
    bound = inspect.signature(make).bind(*args, **kwargs)
    given = bound.arguments
    asked = given["backend"]
    names = {part.rpartition(":")[2] for part in str(asked).lower().split(",")}
    if not names <= {"gloo", "nccl", "undefined"}:
        if names & {"mpi", "ucc", "xccl"}:
            refuse(required(), f"a process group of {asked}")
        return make(*args, **kwargs)
    _this_thread.making = given["group_name"], "nccl" if names == {"nccl"} else "gloo"
    given.update(backend=dist.Backend("gloo"), backend_options=None, device_id=None)
    group, store = make(*bound.args, **bound.kwargs)
    if group in c10d._world.pg_map:
        c10d._world.pg_map[group] = asked, store
        # Or DDP's logger would take the inert backend for gloo's own, and crash.
        custom = dist.ProcessGroup.BackendType.CUSTOM
        group._register_backend(_CPU, custom, group._get_backend(_CPU))
        group._set_default_backend(custom)
    return group, store


def _make_subgroup(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A subgroup that names gloo would be gloo's beside NCCL too, with its rules."""
    given = inspect.signature(make).bind(*args, **kwargs).arguments
    _this_thread.names_gloo = given.get("backend") == "gloo"
    try:
        return make(*args, **kwargs)
    finally:
        _this_thread.names_gloo = False


def _launch_as_batch(launch_each: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with works.as_one_batch():
        return launch_each(*args, **kwargs)


# Calls


def _launch(
    group: _Group,
    operation: str,
    tensors: Operands,
    timeout: float,
    result: Any = None,
    peer: int | None = None,
    tag: int = 0,
    reduction: str | None = None,
) -> works.Work:
    call = messages.Call(
        next(_call_ids),
        group.number,
        operation,
        tensors.flow,
        peer,
        tag,
        reduction,
        tuple(str(tensor.dtype).removeprefix("torch.") for tensor in tensors.inputs),
        timeout,
        callers_site(),
    )
    work = works.Work(call, tensors, result, group.backend, group.position)
    _launched[group.number] += 1
    _flights().launch(work)
    return work


def _kernel(name: str, schema: Any, native: Any, keys: Any, *args: Any) -> Any:
    __tracebackhide__ = True
    arguments = dict(zip((each.name for each in schema.arguments), args, strict=False))
    backend = dist.ProcessGroup.unbox(arguments["process_group"])._get_backend(_CPU)
    if (group := _group_of(backend)) is None:
        return native.call_boxed(keys, *args)
    with torch._C.DisableTorchFunction():
        tensors = operands_of(name, arguments, group.position, group.size)
    peer = arguments.get("root_rank", arguments.get("dst", arguments.get("src")))
    if peer is not None and peer not in range(group.size):
        raise RuntimeError(f"invalid rank {peer}, in a group of {group.size}")
    if (timeout := arguments.get("timeout", -1) / 1000) < 0:
        timeout = backend.options._timeout.total_seconds()
    operation, result, tag = (
        OPERATORS[name][0],
        tensors_in(args[0]),
        arguments.get("tag", 0),
    )
    reduction = _reduction_of(arguments, tensors)
    work = _launch(group, operation, tensors, timeout, result, peer, tag, reduction)
    if not schema.returns:
        work.simulated_wait()
        return None
    return work.boxed() if len(schema.returns) == 1 else (args[0], work.boxed())


def _reduction_of(arguments: dict[str, Any], tensors: Operands) -> str | None:
    if "reduce_op" not in arguments:
        return None
    name = dist.ReduceOp.RedOpType(arguments["reduce_op"].op()).name
    if name not in REDUCTIONS:
        refuse(required(), f"the reduction {name}")
    if name.startswith("B") and any(t.is_floating_point() for t in tensors.inputs):
        raise RuntimeError(f"Cannot use ReduceOp.{name} with non-integral dtype")
    if tensors.inputs[0].is_sparse:
        if name != "SUM":
            raise RuntimeError("a sparse all_reduce supports only ReduceOp.SUM")
        return None  # each rank gets all the tensors, and adds them up itself
    return name


# Taking torch over


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(c10d, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if here() is None:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    for module in (c10d, dist):
        if vars(module).get(name) is original:
            setattr(module, name, wrapped)


def _disguise_inert_backends() -> None:
    """Have each answer as the backend that it stands for."""

    def disguise(owner: Any, name: str, answer: Callable[[_Group], Any]) -> None:
        native = inspect.getattr_static(owner, name)
        is_property = isinstance(native, property)

        def method(backend: Any) -> Any:
            if (group := _group_of(backend)) is not None:
                return answer(group)
            return native.fget(backend) if is_property else native.__get__(backend)()

        setattr(owner, name, property(method) if is_property else method)

    for owner in (_Inert, dist.ProcessGroup):
        disguise(owner, "name", lambda group: group.backend)
        disguise(owner, "_get_backend_name", lambda group: group.backend)
        disguise(owner, "_set_sequence_number_for_group", lambda group: None)
        disguise(owner, "_get_sequence_number_for_group", lambda g: _launched[g.number])
    for name in ("supports_coalescing", "supports_splitting"):
        disguise(_Inert, name, lambda group: False)


def _replace_kernels() -> None:
    targets = [(name, "CPU") for name in OPERATORS] + [("allreduce_", "SparseCPU")]
    with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
        for name, key in targets:
            operator = getattr(torch.ops.c10d, name).default
            native = torch.library.get_kernel(operator, key)
            kernel = functools.partial(_kernel, name, operator._schema, native)
            _library.impl(name, kernel, key, with_keyset=True)
    hide_from_compiler(_kernel)


def install() -> None:
    stores.install()
    works.install()
    _replace_kernels()
    _disguise_inert_backends()
    when_imported("torch.nn.parallel.distributed", reporting.name_backends_in_ddps_log)
    c10d.ProcessGroupGloo = _Gloo
    # A build without NCCL has none of these, which torch asks of a group of that name.
    c10d.default_pg_nccl_timeout = _NCCL_TIMEOUT
    vars(torch._C).setdefault("_nccl_version", int)
    vars(torch._C).setdefault("_nccl_version_suffix", bytes)
    _wrap("_new_process_group_helper", _make_group)
    _wrap("_new_group_with_tag", _make_subgroup)
    # TORCH_DISTRIBUTED_DEBUG's checks lie beneath the dispatcher, so would not run.
    _wrap("_create_process_group_wrapper", lambda _, wrapped_pg, **__: wrapped_pg)
    _wrap("batch_isend_irecv", _launch_as_batch)
