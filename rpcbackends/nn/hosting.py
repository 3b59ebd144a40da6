"""What runs on the worker that holds a module, and the order of its builds."""

import contextlib
import copy
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rpcbackends import _torch, rpc
from rpcbackends._runtime.modes import Modes
from rpcbackends._scheduling.signals import shielded
from rpcbackends.autograd.scope import current_context
from rpcbackends.nn import sharding
from rpcbackends.nn.arguments import ChangeDetector, Reply
from rpcbackends.nn.parts import substitute


class _Builds(threading.local):
    """The latest unfinished build that this thread asked each worker for.

    The next build on that worker waits for it there. A constructor cannot wait instead:
    modules that are built with collectives need all of their builds to be running.
    """

    def __init__(self) -> None:
        self._running: dict[str, rpc.RRef[Any]] = {}

    def last_on(self, worker: str) -> rpc.RRef[Any] | None:
        return self._running.get(worker)

    @shielded
    def add(self, build: rpc.RRef[Any]) -> None:
        running, worker = self._running, build.owner_name()
        with _lock:
            running[worker] = build

        def forget(_: Any) -> None:
            with _lock:
                if running.get(worker) is build:
                    del running[worker]

        build._creation_future().add_own_callback(forget)

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Hide this thread's builds, lest a nested one wait for its parent."""
        outer, self._running = self._running, {}
        try:
            yield
        finally:
            self._running = outer


_lock = threading.RLock()
builds = _Builds()


Module = rpc.RRef[torch.nn.Module]

# Where `to` has moved modules since: other handles still name the first device.
_moved_to: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()


def moved(value: Any, device: str) -> Any:
    return _torch.map_only(torch.Tensor, lambda t: t.to(device), value)


def build(
    make: Callable[..., Any], args: Any, kwargs: Any, device: str, after: Module | None
) -> torch.nn.Module:
    if after is not None:
        with contextlib.suppress(Exception):  # its own RemoteModule raises that
            after.local_value()
    with builds.apart():
        module = make if is_instance(make, args, kwargs) else make(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            f"A RemoteModule needs an nn.Module, but {make!r} made a "
            f"{type(module).__name__}"
        )
    return module.to(device)


def is_instance(make: Any, args: Any, kwargs: Any) -> bool:
    return isinstance(make, torch.nn.Module) and not args and not kwargs


def forward(
    rref: Module,
    device: str,
    modes: tuple[Any, ...],
    request: tuple[Any, Any, list[Any]],
    to_host: bool = True,
    in_stage: bool = False,
) -> Reply:
    module = rref.local_value()
    device = _moved_to.get(module, device) if _moved_to else device
    if device != "cpu":
        tensors = [part for part in request[2] if isinstance(part, torch.Tensor)]
        request = substitute(request, {id(t): t.to(device) for t in tensors})
    if in_stage and (context := current_context()) is not None:
        context.graph.has_collectives = True
    args, kwargs, parts = request
    detector = ChangeDetector(parts)
    caller = Modes(*modes)

    def run() -> Any:
        if caller.autocast:
            # All threads share the cache of casts, so it could outlast a step.
            torch.set_autocast_cache_enabled(False)  # until autocast ends
        result = module(*args, **kwargs)
        return sharding.gathered(result) if in_stage else result

    reply = detector.reply(caller.run(run))
    return moved(reply, "cpu") if to_host and device != "cpu" else reply


def is_sharded(rref: Module) -> bool:
    return sharding.is_sharded(rref.local_value())


def named_parameters(
    rref: Module, args: Any, kwargs: Any
) -> list[tuple[str, rpc.RRef[Any], int]]:
    module = rref.local_value()
    sharding.reshard(module)
    return list_parameters(module, *args, **kwargs)


def list_parameters(
    module: torch.nn.Module,
    prefix: str = "",
    recurse: bool = True,
    remove_duplicate: bool = True,
) -> list[tuple[str, rpc.RRef[Any], int]]:
    """Return names, RRefs and ids. The ids show parameters that modules share."""
    found: dict[Any, tuple[str, rpc.RRef[Any], int]] = {}
    modules = module.named_modules(None, prefix, remove_duplicate)
    inner: Any
    for path, inner in modules if recurse else [(prefix, module)]:
        if hasattr(type(inner), "_list_parameters"):  # a handle
            entries = inner._list_parameters(path, recurse, remove_duplicate)
        else:
            own = inner.named_parameters(path, False, remove_duplicate)
            entries = [(name, rpc.RRef(tensor), id(tensor)) for name, tensor in own]
        for name, rref, address in entries:
            key = rref.owner_name(), address if remove_duplicate else name
            found.setdefault(key, (name, rref, address))
    return list(found.values())


def call_method(rref: Module, method: str, args: Any, kwargs: Any) -> None:
    if method not in ("train", "requires_grad_", "compile", "apply", "to"):
        raise ValueError(f"a RemoteModule does not pass on {method!r}")
    getattr(rref.local_value(), method)(*args, **kwargs)


def move(rref: Module, device: str) -> None:
    _moved_to[rref.local_value().to(device)] = device


def cast(rref: Module, casts: dict[torch.dtype, torch.dtype], recurse: bool) -> None:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(casts.get(tensor.dtype, tensor.dtype))

    _torch.convert_tensors(rref.local_value(), convert, recurse)


def state_dict(rref: Module, whole: bool = False, wanted: bool = True) -> Any:
    state = dict(rref.local_value().state_dict())
    state = sharding.gathered(state) if whole else state
    if not wanted:
        return None
    on_host: dict[Any, torch.Tensor] = {}

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu or type(tensor) is not torch.Tensor or tensor.is_sparse:
            return tensor.cpu()
        view = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if view not in on_host:  # so that ties survive the move
            on_host[view] = tensor.cpu()
        return on_host[view]

    return _torch.map_only(torch.Tensor, to_host, state)


def load_state_dict(
    rref: Module, state: dict[str, Any], assign: bool, device: str
) -> tuple[list[str], ...]:
    module = rref.local_value()
    sharding.distribute(module, state)
    keys = tuple(module.load_state_dict(state, strict=False, assign=assign))
    if assign and (device := _moved_to.get(module, device)) != "cpu":
        module.to(device)  # the state came by way of the CPU
    return keys


def deep_copy(
    rref: Module, memo: rpc.RRef[dict[int, Any]] | None
) -> tuple[Module, rpc.RRef[dict[int, Any]]]:
    """Copies that share a memo keep the ties between their originals."""
    memo = memo or rpc.RRef({})
    module = rref.local_value()
    copied = copy.deepcopy(module, memo.local_value())
    if module in _moved_to:
        _moved_to[copied] = _moved_to[module]
    return rpc.RRef(copied), memo
