"""The one module through which the private parts of torch are reached.

Each name is looked up once, at import. One that this torch lacks becomes a function
that raises `UnsupportedTorchError`, so only the feature that needs it fails.
"""

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch.autograd import forward_ad

OLDEST_TORCH = "2.7"

F = TypeVar("F", bound=Callable[..., Any])
Node = Any  # of an autograd graph; torch has no common base class for them


class UnsupportedTorchError(RuntimeError):
    """The installed torch lacks a private part that a feature is built on."""


@functools.cache
def lookup(name: str) -> Any:
    """Return torch's "module:dotted.path", or None if this version has none."""
    module, _, path = name.partition(":")
    try:
        return operator.attrgetter(path)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def require(name: str, feature: str) -> Any:
    """Return what `lookup` finds, or raise an error that says what is missing."""
    found = lookup(name)
    return _refuse(name, feature) if found is None else found


def function(name: str, feature: str) -> Callable[..., Any]:
    """Like `require`, but the error waits until the function is called."""
    return lookup(name) or functools.partial(_refuse, name, feature)


def _refuse(name: str, feature: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedTorchError(
        f"{feature} needs {name.replace(':', '.')}, which torch {torch.__version__} "
        f"does not have. rpcbackends works with torch from {OLDEST_TORCH}: if yours "
        "is newer than rpcbackends, upgrade rpcbackends"
    )


def loaded(name: str) -> Any:
    """Like `lookup`, but import nothing: what is not loaded cannot be in use."""
    module, _, path = name.partition(":")
    return getattr(sys.modules.get(module), path, None)


# Tensors

_VALUES = "Sending this tensor"

is_zero_tensor = function("torch:Tensor._is_zerotensor", "Sending a tensor")
sparse_indices = function("torch:Tensor._indices", _VALUES)  # coalesced or not
sparse_values = function("torch:Tensor._values", _VALUES)
per_tensor_quantized = function("torch:_make_per_tensor_quantized_tensor", _VALUES)
per_channel_quantized = function("torch:_make_per_channel_quantized_tensor", _VALUES)

OPERATOR_TYPES = tuple(
    filter(None, map(lookup, ["torch._ops:OpOverloadPacket", "torch._ops:OpOverload"]))
)


def _attribute(name: str, feature: str) -> Callable[[Any], Any]:
    if lookup(name) is None:
        return functools.partial(_refuse, name, feature)
    return operator.attrgetter(name.rpartition(".")[2])


def ragged_dimension(jagged: Any) -> int:
    return jagged._ragged_idx


def jagged_view(*parts: Any) -> torch.Tensor:
    """Like `nested_tensor_from_jagged`, which logs a needless warning about fx."""
    module = "torch.nested._internal.nested_tensor"
    return require(f"{module}:nested_view_from_values_offsets_lengths", _VALUES)(*parts)


def row_bounds(jagged: Any) -> tuple[int | None, int | None]:
    """Return the lengths of the shortest and the longest row, where they are cached."""
    return jagged._maybe_min_seqlen, jagged._maybe_max_seqlen


negative_view = function("torch:_neg_view", _VALUES)
make_subclass = function("torch:Tensor._make_subclass", _VALUES)
version_of = _attribute("torch:Tensor._version", "Watching for changes in place")
is_transformed = function("torch:_C._functorch.is_functorch_wrapped_tensor", _VALUES)
in_function_transform = function("torch:_C._are_functorch_transforms_active", _VALUES)
_ignoring_subclasses = function("torch:_C.DisableTorchFunctionSubclass", _VALUES)
_empty_per_tensor = function("torch:_empty_affine_quantized", _VALUES)
_empty_per_channel = function("torch:_empty_per_channel_affine_quantized", _VALUES)


def in_transform() -> bool:
    """Whether torch.func or forward-mode AD may have attached something to tensors."""
    return forward_ad._current_level >= 0 or in_function_transform()


def without_subclass(tensor: torch.Tensor) -> torch.Tensor:
    with _ignoring_subclasses():
        return torch.Tensor.detach(tensor)


def empty_quantized(
    shape: Sequence[int], dtype: torch.dtype, scale: Any, zero: Any, axis: Any = None
) -> torch.Tensor:
    """Return one with a scale for each channel along `axis`, if that is given."""
    options = {"dtype": dtype, "device": "cpu"}
    if axis is None:
        return _empty_per_tensor(shape, scale=scale, zero_point=zero, **options)
    return _empty_per_channel(
        shape, scales=scale, zero_points=zero, axis=axis, **options
    )


# Modules

_MODULES = "A remote module"

map_only = function("torch.utils._pytree:tree_map_only", _MODULES)
flatten = function("torch.utils._pytree:tree_flatten", _MODULES)
unflatten = function("torch.utils._pytree:tree_unflatten", _MODULES)
parse_to = function("torch:_C._nn._parse_to", _MODULES)
_frames = lookup("torch:_C._dynamo.eval_frame")


def is_inspected_by_compiler() -> bool:
    context = loaded("torch._guards:TracingContext")
    return context is not None and context.try_get() is not None


def who_lists_tensors(frame: Any) -> str | None:
    """From within `named_modules`: the module of whoever asked for `parameters`.

    It is None if neither parameters nor buffers are being listed.
    """
    is_listing = False
    while frame.f_globals.get("__name__") == torch.nn.Module.__module__:
        is_listing |= frame.f_code.co_name == "_named_members"
        frame = frame.f_back
    return frame.f_globals.get("__name__", "") if is_listing else None


def convert_tensors(module: torch.nn.Module, convert: Any, recurse: bool) -> None:
    module._apply(convert, recurse)


def never_compiled(target: F) -> F:
    """Have torch.compile break its graph at a function, and leave all within it alone.

    `torch.compiler.disable` would import the compiler, and slow each call down.
    """
    if not hasattr(_frames, "_FrameExecStrategy"):
        return _disabled_when_loaded(target)
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(
        target.__code__, _frames._FrameExecStrategy(skip, skip)
    )
    vars(target)["_torchdynamo_disable"] = True
    return target


def _disabled_when_loaded(target: F) -> F:
    disabled = require("torch:_disable_dynamo", "torch.compile around a call")(target)

    @functools.wraps(target)
    def run(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else target)(*args, **kwargs)

    return cast(F, run)


# Placed tensors

_PLACING = "Placing a model"

PARAMETER_FLAG = "_is_param"  # makes an instance of any subclass count as a Parameter
no_torch_function: Any = lookup("torch:_C._disabled_torch_function_impl")
make_wrapper = function("torch:Tensor._make_wrapper_subclass", _PLACING)
without_dispatch = function("torch:_C._DisableTorchDispatch", _PLACING)
storage_identity = function("torch:_C._storage_id", _PLACING)
assign_data = function("torch:_C.TensorBase.data.__set__", _PLACING)
_has_kernel = function("torch:_C._dispatch_has_kernel_for_dispatch_key", _PLACING)
_COMPOSITE = "CompositeImplicitAutograd"


def set_lazy_bits(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> None:
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)


def defining_module(overload: Any) -> str | None:
    """Return the module whose import registers a `torch.library.custom_op`."""
    found = (loaded("torch._library.custom_ops:OPDEFS") or {}).get(overload.name())
    return None if found is None else found._init_fn.__module__


def is_composite(overload: Any) -> bool:
    """Whether it is made of other operators, and has no kernel for a CPU."""
    name = overload.name()
    return _has_kernel(name, _COMPOSITE) and not _has_kernel(name, "CPU")


def decompose(overload: Any, args: Any, kwargs: Any) -> Any:
    """Unlike `overload.decompose`, never use the compiler's version of it."""
    return overload._op_dk(getattr(torch.DispatchKey, _COMPOSITE), *args, **kwargs)


def has_kernel(overload: Any, device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(overload.name(), key)


def override_data_check(wrapper: Callable[..., bool]) -> Callable[[], None]:
    """Return the undo. Only tensors that dispatch to Python have this key."""
    check = torch.ops.aten._has_compatible_shallow_copy_type.default
    library = torch.library.Library("aten", "IMPL")
    kernel = functools.partial(wrapper, lambda *args: decompose(check, args, {}))
    library.impl(check, kernel, "PythonTLSSnapshot")
    return library._destroy


def swap_contents(tensor: Any, new: torch.Tensor) -> None:
    """Like `swap_tensors`, for a tensor that has hooks, views or weak references."""
    if tensor.requires_grad and tensor._use_count() > 1:
        with torch.inference_mode(False):
            node = torch.autograd.graph.get_gradient_edge(tensor).node
        node.register_prehook(_refuse_old_graph)
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(tensor, new)
    new.__class__, new.__dict__ = tensor.__class__, dict(vars(tensor))
    if hooks[0] is not None:
        tensor._backward_hooks = hooks[0]
    if hooks[1] is not None:
        tensor._post_accumulate_grad_hooks = hooks[1]


def _refuse_old_graph(gradients: Any) -> NoReturn:
    raise RuntimeError("This graph was made before place moved one of its parameters")


def parameters_within(module: torch.nn.Module) -> list[Any]:
    """Like `parameters`, in a fifth of the time, and with repeats."""
    found: list[Any] = []
    waiting: list[Any] = [module]
    for inner in waiting:
        if inner is not None:
            found += inner._parameters.values()
            waiting += inner._modules.values()
    return found


def forward_pre_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def remove_forward_hooks(module: Any, is_unwanted: Callable[[Any], bool]) -> None:
    for name in "_forward_pre_hooks", "_forward_hooks":
        hooks = getattr(module, name)
        for key in [key for key, hook in hooks.items() if is_unwanted(hook)]:
            del hooks[key], getattr(module, f"{name}_with_kwargs")[key]


# Sharded tensors and modules

_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState"
_MODULE_STATES = "torch.distributed._composable_state:_module_state_mapping"


def is_dtensor(value: Any) -> bool:
    return isinstance(value, loaded("torch.distributed.tensor:DTensor") or ())


def is_pending(tensor: torch.Tensor) -> bool:
    """Whether it is the result of a collective that may still be running."""
    kind = loaded("torch.distributed._functional_collectives:AsyncCollectiveTensor")
    return isinstance(tensor, kind or ())


def wait_for(pending: Any) -> torch.Tensor:
    return pending.trigger_wait()


def mesh_owner(state: dict[str, Any]) -> Any:
    """Only meshes of one owner are equal. For torch, that is a thread."""
    return state.get("_thread_id")


def relabel_mesh(
    state: dict[str, Any], owner: Any, rename: Callable[[str], str]
) -> None:
    """In the pickled state of a mesh, set its owner and rename its groups."""
    state["_thread_id"] = owner
    state.pop("_hash", None)
    if "_dim_group_names" in state:
        state["_dim_group_names"] = list(map(rename, state["_dim_group_names"]))
    if "_dim_group_infos" in state:  # torch 2.7
        infos = state["_dim_group_infos"]
        state["_dim_group_infos"] = [(*info[:2], rename(info[2])) for info in infos]


def restore_mesh(mesh: Any, state: dict[str, Any], find_groups: bool) -> None:
    if find_groups and hasattr(mesh, "__setstate__"):
        mesh.__setstate__(state)
    else:
        vars(mesh).update(state, _pg_registry={})


def fsdp_groups(modules: Any = None) -> list[Any]:
    """Return FSDP2's parameter groups: those of some modules, or else all."""
    if (state_class := loaded(_FSDP)) is None:
        return []
    if not (states := require(_MODULE_STATES, "FSDP2 in a context")):
        return []
    groups = {}
    for module in [ref() for ref in states.keyrefs()] if modules is None else modules:
        state = states[module]() if module in states else None
        if isinstance(state, state_class):
            several = getattr(state, "_fsdp_param_groups", None)
            found = [state._fsdp_param_group] if several is None else several
            groups.update(dict.fromkeys(filter(None, found)))
    return list(groups)


def sharded_parameters(group: Any) -> list[torch.Tensor]:
    return [parameter.sharded_param for parameter in group.fsdp_params]


def gathered_parameters(group: Any) -> list[torch.Tensor]:
    """Return the whole parameters that a forward uses. The first one makes them."""
    found = [getattr(p, "_unsharded_param", None) for p in group.fsdp_params]
    return [parameter for parameter in found if parameter is not None]


def reduces_gradients(group: Any) -> bool:
    return group.reduce_grads


def fsdp_mesh(group: Any) -> Any:
    return group.mesh_info.mesh


# Random generators


def generator_state(generator: torch.Generator) -> torch.Tensor:
    """Like `get_state`, for a generator that other threads may use.

    That one makes its tensor with the generator locked. Python 3.11 may collect garbage
    there and let in a thread that waits for the lock with the GIL held, for ever.
    """
    return generator.clone_state().get_state()


# Checkpoints

_CHECKPOINTS = "A checkpoint in a context"

DispatchMode: Any = require(
    "torch.utils._python_dispatch:TorchDispatchMode", "Autograd"
)
count_dispatch_modes = function("torch:_C._len_torch_dispatch_stack", _CHECKPOINTS)
_push_mode = function("torch:_C._push_on_torch_dispatch_stack", _CHECKPOINTS)
_pop_mode = function("torch:_C._pop_torch_dispatch_stack", _CHECKPOINTS)


@contextlib.contextmanager
def on_this_thread(mode: Any) -> Iterator[None]:
    """Like `with mode`, which also sets flags that all threads share."""
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode(None)


def schema_of(overload: Any) -> Any:
    return overload._schema


def checkpoint_generators() -> list[tuple[Any, str]]:
    """Return each module and name by which `use_reentrant=False` is implemented."""
    name = "_checkpoint_without_reentrant_generator"
    require(f"torch.utils.checkpoint:{name}", _CHECKPOINTS)
    users = "utils.checkpoint", "distributed._composable.checkpoint_activation"
    modules = (sys.modules.get(f"torch.{user}") for user in users)
    return [(module, name) for module in modules if hasattr(module, name)]


def rng_state_kernels() -> Iterator[tuple[Any, Any, Callable[[Any], None]]]:
    """Yield how compiled checkpoints run a random operator, then how they repeat it.

    Each is a table of kernels, a key in it, and a function that sets that entry.
    """
    key = require("torch:_C.DispatchKey.BackendSelect", _CHECKPOINTS)

    def store(operator: Any, kernel: Any) -> None:
        operator.py_kernels[key] = kernel
        operator._dispatch_cache.clear()

    for name in "run_and_save_rng_state", "run_with_rng_state":
        found = require(f"torch._prims.rng_prims:{name}", _CHECKPOINTS)
        yield found.py_kernels, key, functools.partial(store, found)


# Autograd

_AUTOGRAD = "Distributed autograd"

LEAF_NODE = lookup("torch:_C._functions.AccumulateGrad")
ENGINE_ENTRY = torch.autograd, "_engine_run_backward"  # its module, and its name
view_base = _attribute("torch:Tensor._base", _AUTOGRAD)
tensor_hooks = _attribute("torch:Tensor._backward_hooks", _AUTOGRAD)
post_accumulate_hooks = _attribute(
    "torch:Tensor._post_accumulate_grad_hooks", _AUTOGRAD
)
is_engine_threaded = function("torch:_C._is_multithreading_enabled", _AUTOGRAD)
set_engine_threaded = function("torch:_C._set_multithreading_enabled", _AUTOGRAD)
_run_backward = function(
    "torch.autograd:Variable._execution_engine.run_backward", _AUTOGRAD
)

# Both only save a copy. Builds of torch 2.7 without CUDA lack the second.
tensor_use_count = lookup("torch:Tensor._use_count")
_storage_use_count = lookup("torch:_C._storage_Use_Count")
COUNTS_USES = tensor_use_count is not None and _storage_use_count is not None


@functools.cache
def check_autograd() -> None:
    """Raise unless this torch has what a context needs before its first call."""
    require("torch:_C._functions.AccumulateGrad", _AUTOGRAD)
    require("torch:_C._FunctionBase._sequence_nr", _AUTOGRAD)
    require("torch:_C._FunctionBase._set_sequence_nr", _AUTOGRAD)


def storage_use_count(tensor: torch.Tensor) -> int:
    return _storage_use_count(tensor.untyped_storage()._cdata)


def node_class(function: type[torch.autograd.Function]) -> type:
    """Return the class of the nodes that a custom function makes."""
    return function._backward_cls


def function_of(node: Node) -> Any:
    """Return the custom function that made a node."""
    return node._forward_cls


# Of the nodes that are ready, the engine runs the one with the highest number.
sequence_number = operator.methodcaller("_sequence_nr")


def set_sequence_number(node: Node, number: int) -> None:
    node._set_sequence_nr(number)


def run_backward(
    roots: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor], retain_graph: bool
) -> None:
    """Like `torch.autograd.backward`, whose checks cost as much as a small run."""
    _run_backward(
        roots,
        seeds,
        keep_graph=retain_graph,
        create_graph=False,
        allow_unreachable=True,
        accumulate_grad=True,
    )


# Futures and threads

_SERVING = "Serving a call"

NativeFuture: Any = require("torch:_C.Future", "Making a call")
COLLECT_ALL = torch._C, "_collect_all"  # its module, and its name
set_future_unwrapper = function("torch:_C.Future._set_unwrap_func", "Failing a future")
_leaves = function("torch.utils._pytree:tree_leaves", "Keeping a result for later")
_in_inference = torch.is_inference_mode_enabled
_in_autocast = function("torch:_C._is_any_autocast_enabled", _SERVING)
# These include the default device.
_function_modes = function("torch:_C._len_torch_function_stack", _SERVING)
_dispatch_modes = function("torch:_C._len_torch_dispatch_stack", _SERVING)


def thread_has_modes() -> bool:
    """Say whether this thread is in a mode, grad's aside, that a new one is not."""
    return (
        _in_inference() or _in_autocast() or _function_modes() + _dispatch_modes() > 0
    )


def _pop_saved_hooks() -> Any:
    hooks = _top_saved_hooks(True)
    _drop_saved_hooks()
    return hooks


# Each of a thread's stacks: whether it has an entry, how to pop one, how to push one.
_STACKS: list[tuple[Callable[[], Any], Callable[[], Any], Callable[[Any], Any]]] = [
    (
        _function_modes,
        function("torch:_C._pop_torch_function_stack", _SERVING),
        function("torch:_C._push_on_torch_function_stack", _SERVING),
    ),
    (_dispatch_modes, functools.partial(_pop_mode, None), _push_mode),
]
# Older versions have no way to read the stack of hooks for saved tensors.
if _top_saved_hooks := lookup("torch:_C._autograd._top_saved_tensors_default_hooks"):
    _HOOKS = "torch:_C._autograd._{}_saved_tensors_default_hooks"
    _drop_saved_hooks = function(_HOOKS.format("pop"), _SERVING)
    _push_saved_hooks = function(_HOOKS.format("push"), _SERVING)
    _STACKS.append(
        (
            functools.partial(_top_saved_hooks, True),
            _pop_saved_hooks,
            lambda hooks: _push_saved_hooks(*hooks),
        )
    )

ModeStacks = list[tuple[Callable[[Any], Any], Any]]  # each entry, after how to push it


def swap_mode_stacks(new: ModeStacks) -> ModeStacks:
    """Replace this thread's modes and saved-tensor hooks, and return the old ones."""
    old: ModeStacks = []
    for has_entry, pop, push in _STACKS:
        while has_entry():
            old.append((push, pop()))
    for push, entry in reversed(new):
        push(entry)
    return old


def get_mode_stacks() -> ModeStacks:
    stacks = swap_mode_stacks([])
    swap_mode_stacks(stacks)
    return stacks


def tensor_versions(value: Any) -> list[int]:
    """Return counts that change when any tensor in the value is changed in place."""
    tensors = [leaf for leaf in _leaves(value) if isinstance(leaf, torch.Tensor)]
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def profiled_as(name: str) -> contextlib.AbstractContextManager[Any]:
    """Like `record_function`, which is slow even while no profiler runs."""
    if is_profiling() or torch.autograd.profiler._is_profiler_enabled:
        return torch.autograd.profiler.record_function(name)
    return contextlib.nullcontext()


def thread_profiler() -> Any:
    """Return a profiler of this thread alone, of which many can run at once."""
    legacy = require("torch.autograd.profiler_legacy:profile", "A trace of operators")
    profile = object.__new__(legacy)  # each call of the class warns of its age
    getattr(legacy.__init__, "__wrapped__", legacy.__init__)(profile)
    return profile


# gloo

_GLOO = "The process_group backend"

is_profiling = function("torch.autograd:_profiler_enabled", _GLOO)
record_functions = function("torch.autograd:_enable_record_function", _GLOO)


def gloo_device(host: str) -> Any:
    create = require("torch.distributed:ProcessGroupGloo.create_device", _GLOO)
    # Before torch 2.8 a device always connects at once.
    eagerly = {"lazy_init": False} if "lazy_init" in create.__doc__ else {}
    return create(hostname=host, **eagerly)


def gloo_pair(store: Any, rank: int, device: Any, timeout: timedelta) -> Any:
    """Return a group of two with no threads of its own, for sends and receives."""
    options = require("torch.distributed:ProcessGroupGloo._Options", _GLOO)()
    options._devices, options._threads, options._timeout = [device], 0, timeout
    return torch.distributed.ProcessGroupGloo(store, rank, 2, options)


# Checkpoints of a job

_EVERY_MODULE_HAS = frozenset(vars(torch.nn.Module()))


def shard_bounds(dtensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shape of this rank's shard, and its offset in the whole."""
    name = "torch.distributed.tensor._utils:compute_local_shape_and_global_offset"
    compute = require(name, "Saving a DTensor")
    return compute(dtensor.shape, dtensor.device_mesh, dtensor.placements)


def hooks_of(thing: object) -> list[Any]:
    """Return the hooks of a module or a tensor."""
    names = "_forward_pre_hooks", "_forward_hooks", "_backward_hooks"
    return [hook for n in names for hook in (getattr(thing, n, None) or {}).values()]


def unsaved_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Return what a subclass adds to a module, and that its state dict leaves out."""
    own = {k: v for k, v in vars(module).items() if k not in _EVERY_MODULE_HAS}
    unsaved = module._non_persistent_buffers_set
    return own | {k: v for k, v in module._buffers.items() if k in unsaved}


# Data loaders

_LOADERS = "Resuming a DataLoader"

LoaderIterator: Any = require(
    "torch.utils.data.dataloader:_BaseDataLoaderIter", _LOADERS
)
batches_given = operator.attrgetter("_num_yielded")


def worker_seed(iterator: Any) -> int:
    return getattr(iterator, "_base_seed", 1)  # a subclass may iterate in its own way


def set_worker_seed(iterator: Any, seed: int) -> None:
    iterator._base_seed = seed


def is_iterator_of(iterator: Any, loader: Any) -> bool:
    return iterator._index_sampler is loader._index_sampler


def loader_parts(iterator: Any) -> tuple[Any, Any, int | None, int]:
    """Return the dataset, sampler, batch size and number of workers of an iterator."""
    indices = iterator._index_sampler
    sampler, size = getattr(indices, "sampler", indices), getattr(
        indices, "batch_size", None
    )
    return iterator._dataset, sampler, size, iterator._num_workers


def wrap_fetchers(prepare: Callable[[Any], None]) -> None:
    """In a loader's worker process, see the fetcher of each epoch before it is used."""
    kind = require("torch.utils.data:_DatasetKind", _LOADERS)
    create = kind.create_fetcher

    def create_fetcher(*arguments: Any) -> Any:
        prepare(fetcher := create(*arguments))
        return fetcher

    kind.create_fetcher = staticmethod(create_fetcher)


def kept_iterator(loader: Any) -> Any:
    """Return the iterator that a loader holds on to, or None."""
    return loader._iterator


def drop_iterator(loader: Any) -> None:
    """Let go of it, which ends persistent workers."""
    loader._iterator = None
