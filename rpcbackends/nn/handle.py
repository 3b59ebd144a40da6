"""The methods of `nn.Module` that have to reach tensors on other workers."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch

from rpcbackends import _torch, rpc
from rpcbackends.nn import hosting

_CAST_TYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128, torch.int64),
)
# They list a parent's members in order to work on those of this process alone.
_WANT_LOCAL = (
    *("torch.nn.parallel", "torch.distributed", "torch._dynamo", "torch.jit"),
    *(
        "torch.export",
        "torch._export",
        "rpcbackends.autograd",
        "rpcbackends.nn.sharding",
    ),
)


def _to(target: Any) -> Any:
    def method(self: "Handle", *args: Any, **kwargs: Any) -> "Handle":
        """Call `to` with the device or dtype that this method is named after."""
        return self.to(target, *args, **kwargs)

    return method


class Handle(torch.nn.Module):
    """The base of `RemoteModule` and `RemoteStage`: a module with no tensors here.

    The methods of `nn.Module` that work on tensors either reach the workers or raise.
    """

    def _on_all_workers(
        self, function: Callable[..., Any], *arguments: Any
    ) -> list[Any]:
        """Run `function(rref, *arguments)` for each share, outside any context."""
        raise NotImplementedError

    def _fetch_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_state(self, state: dict[str, Any], assign: bool) -> Any:
        raise NotImplementedError

    def _move(self, device: torch.device) -> None:
        raise NotImplementedError

    def _pass_on(self, method: str, /, *args: Any, **kwargs: Any) -> Self:
        self._on_all_workers(hosting.call_method, method, args, kwargs)
        return self

    def remote_parameters(self, recurse: bool = True) -> list[rpc.RRef[Any]]:
        """Return RRefs to the parameters, as `DistributedOptimizer` takes them."""
        return [rref for _, rref, _ in self._list_parameters(recurse=recurse)]

    def named_parameters(  # type: ignore[override]
        self, *args: Any, **kwargs: Any
    ) -> Iterator[tuple[str, rpc.RRef[Any]]]:
        """Like a local module's, with an RRef in place of each parameter."""
        return (
            (name, rref) for name, rref, _ in self._list_parameters(*args, **kwargs)
        )

    def _list_parameters(self, *args: Any, **kwargs: Any) -> list[Any]:
        shares = self._on_all_workers(hosting.named_parameters, args, kwargs)
        return [entry for share in shares for entry in share]

    def train(self, mode: bool = True) -> Self:
        """Put the module in training mode on its worker, or take it out."""
        self._pass_on("train", mode).training = mode
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` on each of the module's parameters, on its worker."""
        return self._pass_on("requires_grad_", requires_grad)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile the module on its worker."""
        self._pass_on("compile", *args, **kwargs)

    def apply(self, fn: Callable[[torch.nn.Module], None]) -> Self:
        """Run `fn` on the worker, for the module and each of its submodules."""
        return self._pass_on("apply", fn)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Cast the module, or move it to another device of the same worker."""
        device, dtype, _, memory_format = _torch.parse_to(*args, **kwargs)
        if device is not None:
            self._move(device)
        options = {"dtype": dtype, "memory_format": memory_format}
        return self._pass_on(
            "to", **{k: v for k, v in options.items() if v is not None}
        )

    def cuda(self, *args: Any, **kwargs: Any) -> Self:
        """Move the module to a GPU of the same worker."""
        index = (*args, *kwargs.values(), None)[0]
        return self.to("cuda" if index is None else index)

    cpu = _to("cpu")
    half, bfloat16 = _to(torch.half), _to(torch.bfloat16)
    float, double = _to(torch.float), _to(torch.double)

    def type(self, *args: Any, **kwargs: Any) -> Self:
        """Cast the module's parameters and buffers, on its worker."""
        return super().type(*args, **kwargs)

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Self:
        """A parent's casts reach the module. Its moves do not: it has its own place."""
        after = {kind: fn(torch.empty(0, dtype=kind)).dtype for kind in _CAST_TYPES}
        if casts := {old: new for old, new in after.items() if old != new}:
            self._on_all_workers(hosting.cast, casts, recurse)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Yield only this handle, since the submodules are on the worker.

        A parent's `parameters` comes through here, and raises, as it would otherwise
        skip the module.
        """
        asker = _torch.who_lists_tensors(sys._getframe(1))
        if asker is not None and not asker.startswith(_WANT_LOCAL):
            self._hide_members()
        return super().named_modules(*args, **kwargs)

    def named_children(self) -> Iterator[Any]:
        """Raise `ValueError`, since the submodules are on the worker."""
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return iter(()) if asker.startswith(_WANT_LOCAL) else self._hide_members()

    def _hide_members(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Raise `ValueError`, since the tensors are on the worker."""
        refuse_tracing()
        if _torch.is_inspected_by_compiler():  # Older compilers list the parameters.
            return iter(())
        self._refuse_members()

    def _refuse_members(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise `ValueError`, since the tensors are on the worker."""
        raise ValueError(
            f"The tensors and submodules of a {type(self).__name__} are on its worker, "
            "so they would be left out. Use remote_parameters(), state_dict() or, for "
            "a parent, named_remote_parameters(). Or use place(), which keeps a model "
            "whole"
        )

    # The inherited methods would find nothing.
    parameters = buffers = named_buffers = _hide_members
    xpu = ipu = share_memory = to_empty = _refuse_members

    # Through these two, the state dict of a parent module includes the remote state.

    def _save_to_state_dict(
        self, destination: Any, prefix: str, keep_vars: bool
    ) -> None:
        for name, value in self._fetch_state().items():
            destination[prefix + name] = value

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {
            name.removeprefix(prefix): value
            for name, value in state_dict.items()
            if name.startswith(prefix)
        }
        assign = local_metadata.get("assign_to_params_buffers", False)
        missing, unexpected = self._load_state(hosting.moved(own, "cpu"), assign)
        missing_keys.extend(prefix + name for name in missing)
        unexpected_keys.extend(prefix + name for name in unexpected)


def refuse_tracing() -> None:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise RuntimeError(
            "A remote module cannot be traced or exported: the graph would hold this "
            "call's result as a constant. torch.compile works"
        )
