"""Finds the tensors that are declared equal across ranks, and tells their checksums.

A set is checksummed just before each optimizer step, not after it: by the next step,
whatever follows a step has happened too, such as ZeRO's broadcast or an averaging. It
is checksummed once more when its owner goes or the run ends. No checksum passes through
the program's process groups, so the check adds no collective, and no rank waits for it.
"""

import gc
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from rpctest.checks.events import Checksums, Replicas, ReplicasMayDiffer
from rpctest.imports import when_imported
from rpctest.usercode import closest, frames, user_stack
from rpctest.watching import memory
from rpctest.watching.reporter import Reporter, hide_from_compiler, surround

Tensors = Mapping[str, torch.Tensor]

# Their gradients stay on the rank, or in a part of the group.
_LOCAL_HOOKS = ("post_localSGD_hook", "noop_hook")


class _Set:
    """Holds its tensors, and not their owner, whose death is the set's end."""

    def __init__(
        self,
        replicas: Replicas,
        number: int,
        owner: object,
        tensors_of: Callable[[Any], Tensors],
    ) -> None:
        self.replicas = replicas
        self.number = number
        self.stack = user_stack()
        self.steps: Counter[str] = Counter()
        self.first_sums: dict[str, tuple[int, int]] | None = None
        self.weights: dict[int, torch.Tensor] = {}  # of the last step, by address
        self.version_at_forward: int | None = None  # of a DDP wrapper
        self._owner = weakref.ref(owner)
        self._tensors_of = tensors_of
        self._tensors = tensors_of(owner)

    @property
    def is_uneven(self) -> bool:
        """Under `Join`, the ranks' steps do not correspond, and only the end counts."""
        return getattr(getattr(self._owner(), "_join_config", None), "enable", False)

    def note_forward(self, wrapper: object) -> None:
        if self._owner() is wrapper:
            self.version_at_forward = _version_of(self._tensors)

    def tensors(self) -> Tensors:
        if (owner := self._owner()) is not None:
            self._tensors = self._tensors_of(owner)
        return self._tensors

    def sums(self, tensors: Tensors) -> dict[str, tuple[int, int]]:
        return {
            name: (self.steps[name], memory.checksum(local))
            for name, tensor in tensors.items()
            if memory.is_plain(local := _local(tensor))
        }


class ReplicaWatcher:
    """The replicas of one process. A set may end on any thread, in a finalizer."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._sets: dict[_Set, weakref.finalize[Any, Any]] = {}
        self._numbers: Counter[Replicas] = Counter()
        self._known_owners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._explicit: list[object] = []
        self._collecting_thread: int | None = None
        gc.callbacks.append(self._note_collection)
        when_imported("torch.nn.parallel.distributed", self._watch_ddp)
        when_imported("torch.distributed.tensor._api", self._watch_from_local)
        when_imported("torch.optim.optimizer", self._watch_steps)
        when_imported(
            "torch.distributed.algorithms.model_averaging.averagers",
            lambda module: surround(module.ModelAverager, "__init__", self._may_differ),
        )

    def declare(self, tensors: torch.nn.Module | Tensors, group: Any) -> None:
        members = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
        replicas = Replicas("declare_replicas", members, is_explicit=True)
        if isinstance(tensors, torch.nn.Module):
            self._add(replicas, tensors, lambda m: dict(m.named_parameters()))
        else:
            named = dict(tensors)
            self._explicit.append(owner := torch.nn.Module())  # it lasts until the end
            self._add(replicas, owner, lambda _: named)

    def note_fsdp_layer(self, layer: Any) -> None:
        """Follow the parameters of a `FSDPParamGroup`, which HSDP replicates."""
        if layer not in self._known_owners:
            self._known_owners.add(layer)
            self._add_dtensors(layer, _parameters_of_fsdp, "fully_shard's mesh")

    def note_reduction(self, tensors: list[torch.Tensor]) -> None:
        """A program that reduces its weights, and not their gradients, is local SGD."""
        for tracked in list(self._sets):
            for tensor in filter(memory.is_plain, tensors if tracked.weights else ()):
                weight = tracked.weights.get(tensor.data_ptr())
                if weight is not None and weight.data_ptr() == tensor.data_ptr():
                    self._may_differ()

    def end_all(self) -> None:
        for tracked in list(self._sets):
            self._end(tracked)
        self.forget()

    def forget(self) -> None:
        for finalizer in list(self._sets.values()):
            finalizer.detach()
        for known in (self._sets, self._numbers, self._known_owners, self._explicit):
            known.clear()

    def _add(
        self, replicas: Replicas, owner: object, tensors_of: Callable[[Any], Tensors]
    ) -> _Set | None:
        if not self._reporter.is_open or len(replicas.members) < 2:
            return None
        tracked = _Set(replicas, self._numbers[replicas], owner, tensors_of)
        self._numbers[replicas] += 1
        self._sets[tracked] = finalizer = weakref.finalize(owner, self._end, tracked)
        finalizer.atexit = False
        return tracked

    def _end(self, tracked: _Set) -> None:
        if (finalizer := self._sets.pop(tracked, None)) is None:
            return
        finalizer.detach()
        tensors = tracked.tensors()
        sums = tracked.sums(tensors)
        if tracked.first_sums not in (None, sums):  # it was only room for a value
            sums = {}
        version, changes = _version_of(tensors), None
        if tracked.version_at_forward is not None:
            dtypes = frozenset(str(tensor.dtype) for tensor in tensors.values())
            changes = version - tracked.version_at_forward, dtypes
        is_untimely = self._collecting_thread == threading.get_ident()
        self._reporter.tell_later(
            Checksums(
                tracked.replicas,
                tracked.number,
                sums,
                tracked.stack,
                is_last=True,
                is_untimely=is_untimely,
                version=version,
                changes=changes,
            )
        )

    def _note_collection(self, phase: str, _: object) -> None:
        self._collecting_thread = threading.get_ident() if phase == "start" else None

    def _may_differ(self, *_: object, **__: object) -> None:
        self._reporter.tell(ReplicasMayDiffer())

    def _watch_ddp(self, module: Any) -> None:
        def note_wrapper(wrapper: Any, *_: object, **__: object) -> None:
            if self._reporter.is_open:
                name = f"DistributedDataParallel({type(wrapper.module).__name__})"
                group = dist.distributed_c10d._world.pg_group_ranks.get(
                    wrapper.process_group, ()
                )
                self._add(
                    Replicas(name, tuple(group), False), wrapper, _parameters_of_ddp
                )

        def note_hook(_: object, state: object, hook: Any) -> None:
            if getattr(hook, "__name__", "") in _LOCAL_HOOKS:
                self._may_differ()

        def note_forward(wrapper: object, /, *_: object, **__: object) -> None:
            if not torch.compiler.is_compiling():
                for tracked in list(self._sets):
                    tracked.note_forward(wrapper)

        ddp = module.DistributedDataParallel
        surround(ddp, "_pre_forward", before=note_forward)
        surround(ddp, "__init__", after=note_wrapper)
        surround(ddp, "__setstate__", after=note_wrapper)
        surround(ddp, "register_comm_hook", after=note_hook)

    def _watch_from_local(self, module: Any) -> None:
        """`from_local` takes the caller's word that a tensor is the same everywhere."""
        function = module._FromTorchTensor
        forward = function.forward

        def forward_and_note(
            context: Any, local: Any, *args: Any, **kwargs: Any
        ) -> Any:
            __tracebackhide__ = True
            result = forward(context, local, *args, **kwargs)
            # On a GPU, equal computations need not give equal bits.
            if self._reporter.is_open and memory.is_plain(local) and local.is_cpu:
                self._note_from_local(result)
            return result

        function.forward = staticmethod(forward_and_note)
        hide_from_compiler(forward_and_note)

    def _note_from_local(self, dtensor: Any) -> None:
        if not (groups := list(_replica_groups(dtensor))) or _is_torchs_own_use():
            return
        tensors = {f"a DTensor of shape {list(dtensor.shape)}": dtensor._local_tensor}
        # Ranks need not make the same DTensors, but those from one line correspond.
        declaration = f"The placement Replicate, given at {closest(user_stack())},"
        for members in groups:
            replicas = Replicas(declaration, members, False)
            if tracked := self._add(replicas, dtensor, lambda _: tensors):
                tracked.first_sums = tracked.sums(tensors)

    def _add_dtensors(
        self, owner: Any, tensors_of: Callable[[Any], Tensors], declaration: str
    ) -> None:
        names_by_members: dict[tuple[int, ...], list[str]] = {}
        for name, tensor in tensors_of(owner).items():
            for members in _replica_groups(tensor):
                names_by_members.setdefault(members, []).append(name)
        for members, names in names_by_members.items():

            def chosen(owner: Any, names: list[str] = names) -> Tensors:
                tensors = tensors_of(owner)
                return {name: tensors[name] for name in names if name in tensors}

            described = f"The placement Replicate, in {declaration},"
            self._add(Replicas(described, members, False), owner, chosen)

    def _watch_steps(self, module: Any) -> None:
        def before_step(optimizer: Any, *_: object) -> None:
            if not torch.compiler.is_compiling():
                self._before_step(optimizer)

        module.register_optimizer_step_pre_hook(before_step)
        hide_from_compiler(before_step)

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._reporter.is_open or _is_inner_step():
            return
        parameters = {id(p): p for g in optimizer.param_groups for p in g["params"]}
        if optimizer not in self._known_owners:
            self._known_owners.add(optimizer)
            self._note_optimizer(optimizer, parameters)
        for tracked in list(self._sets):
            if tracked.is_uneven:
                continue
            tensors = tracked.tensors().items()
            if stepped := {n: t for n, t in tensors if id(t) in parameters}:
                sums = tracked.sums(stepped)
                tracked.steps.update(stepped.keys())
                plain = filter(memory.is_plain, stepped.values())
                tracked.weights = {weight.data_ptr(): weight for weight in plain}
                self._reporter.tell(
                    Checksums(tracked.replicas, tracked.number, sums, tracked.stack)
                )

    def _note_optimizer(self, optimizer: Any, parameters: dict[int, Any]) -> None:
        """Follow the replicated DTensors that nothing else has declared."""
        # A second optimizer may train a model whose wrapper is garbage, in a cycle.
        if any(
            tracked.steps[name] and id(tensor) in parameters
            for tracked in list(self._sets)
            for name, tensor in tracked.tensors().items()
        ):
            gc.collect()
        known = {id(t) for s in list(self._sets) for t in s.tensors().values()}
        new = {
            key: tensor
            for key, tensor in parameters.items()
            if key not in known and any(_replica_groups(tensor))
        }
        if new:
            named = _with_names(new)
            self._add_dtensors(optimizer, lambda _: named, "an optimizer's parameters")


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def _version_of(tensors: Tensors) -> int:
    with torch._C.DisableTorchFunction():
        return sum(t._version for t in tensors.values() if not t.is_inference())


def _replica_groups(tensor: Any) -> Iterator[tuple[int, ...]]:
    """Yield the ranks along each dimension of a mesh that replicates `tensor`."""
    if _local(tensor) is tensor or tensor.device_mesh.get_coordinate() is None:
        return
    mesh = tensor.device_mesh
    for dimension, placement in enumerate(tensor.placements):
        if placement.is_replicate() and mesh.size(dimension) > 1:
            yield tuple(dist.get_process_group_ranks(mesh.get_group(dimension)))


def _parameters_of_ddp(wrapper: Any) -> Tensors:
    return {
        name: parameter
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }


def _parameters_of_fsdp(layer: Any) -> Tensors:
    return {str(p._param_fqn): p.sharded_param for p in layer.fsdp_params}


def _with_names(parameters: dict[int, torch.Tensor]) -> Tensors:
    """An optimizer has no names, so take each from the outermost module that has it."""
    found: dict[int, str] = {}
    for module in gc.get_objects():
        if issubclass(type(module), torch.nn.Module) and "_modules" in vars(module):
            for name, parameter in torch.nn.Module.named_parameters(module):
                if id(parameter) in parameters:
                    found[id(parameter)] = max(
                        name, found.get(id(parameter), ""), key=len
                    )
    named: dict[str, torch.Tensor] = {}
    for number, (key, tensor) in enumerate(parameters.items()):
        name = found.get(key, "a parameter")
        named[f"{name} (number {number})" if name in named else name] = tensor
    return named


def _is_inner_step() -> bool:
    """Say whether one optimizer's step has called another's, as ZeRO's does."""
    names = (frame.f_code.co_qualname for frame in frames(sys._getframe()))
    return sum(name.startswith("Optimizer.profile_hook_step") for name in names) > 1


def _is_torchs_own_use() -> bool:
    """Say whether torch calls `from_local`, but for a parallel layer's input."""
    inside = ("rpctest.", "torch.autograd.", "torch.distributed.tensor._api")
    modules = (frame.f_globals.get("__name__", "") for frame in frames(sys._getframe()))
    caller = next((name for name in modules if not name.startswith(inside)), "")
    return caller.startswith("torch.") and not caller.endswith(".parallel.style")
