"""A module that lives on another worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch

from rpcbackends import rpc
from rpcbackends.autograd.scope import Within
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT
from rpcbackends.torch_adapter import map_only

__all__ = ["RemoteModule"]


class RemoteModule(torch.nn.Module):
    """Builds `module_cls(*args, **kwargs)` on a worker, and calls it there.

    `remote_device` is "<worker>/<device>" or "rank:<n>/<device>", and the device
    defaults to "cpu". Gradients flow through a call made in an autograd context.
    A RemoteModule can be sent in a call, and then still refers to the one module.
    """

    on: str | int
    device: str
    module_rref: rpc.RRef[torch.nn.Module]

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., torch.nn.Module],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.on, self.device = _parse_remote_device(remote_device)
        recipe = module_cls, args or (), kwargs or {}, self.device
        # In a context, parameters among the arguments would not arrive as leaves.
        with Within(None):
            self.module_rref = rpc.remote(self.on, _build, args=recipe)

    @classmethod
    def init_from_module_rref(
        cls, remote_device: str, module_rref: rpc.RRef[torch.nn.Module]
    ) -> Self:
        """Wrap a module that already exists on `remote_device`."""
        module = cls.__new__(cls)
        torch.nn.Module.__init__(module)
        module.on, module.device = _parse_remote_device(remote_device)
        owner = module_rref.owner()
        if module.on not in (owner.name, owner.id):
            raise ValueError(f"The module is on {owner.name}, not on {remote_device}")
        module.module_rref = module_rref
        return module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._ask(_forward, self.device, args, kwargs)

    def forward_async(self, *args: Any, **kwargs: Any) -> torch.futures.Future[Any]:
        """Start `forward`, and return a future of its result."""
        return self._start(_forward, self.device, args, kwargs)

    def remote_parameters(self, recurse: bool = True) -> list[rpc.RRef[Any]]:
        """Return RRefs to the parameters, as `DistributedOptimizer` takes them."""
        return self._ask(_parameter_rrefs, recurse)

    def get_module_rref(self) -> rpc.RRef[torch.nn.Module]:
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        self._ask(_switch, "train", mode)
        self.training = mode
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._ask(_switch, "requires_grad_", requires_grad)
        return self

    def extra_repr(self) -> str:
        return f"on={self.on!r}, device={self.device!r}"

    def _refuse_tensors(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "The tensors of a RemoteModule are on its worker. Use remote_parameters(), "
            "or call the method there through get_module_rref().rpc_sync()"
        )

    # Inherited, these would succeed and do nothing. A parent module's do skip this one.
    parameters = named_parameters = buffers = named_buffers = _refuse_tensors
    to = cpu = cuda = xpu = ipu = type = share_memory = _refuse_tensors
    float = double = half = bfloat16 = _refuse_tensors

    # Through these two, the state dict of a parent module includes the remote state.

    def _save_to_state_dict(
        self, destination: Any, prefix: str, keep_vars: bool
    ) -> None:
        for name, value in self._ask(_state_on_host).items():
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
        missing, unexpected = self._ask(_load_state, _moved(own, "cpu"))
        missing_keys.extend(prefix + name for name in missing)
        unexpected_keys.extend(prefix + name for name in unexpected)

    # Not by name: a worker that has since taken it does not have the module.

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        rref = self.module_rref
        return rref._call_and_wait(function, (rref, *arguments), UNSET_RPC_TIMEOUT)

    def _start(
        self, function: Callable[..., Any], *arguments: Any
    ) -> torch.futures.Future[Any]:
        rref = self.module_rref
        return rref._call(function, (rref, *arguments), UNSET_RPC_TIMEOUT)


def _parse_remote_device(text: str) -> tuple[str | int, str]:
    problem = (
        f"Could not parse remote_device {text!r}: expected <worker>/<device>, "
        "such as 'trainer0/cuda:0', 'rank:1/cpu' or 'ps'"
    )
    if not isinstance(text, str):
        raise TypeError(problem)
    worker, slash, device = text.partition("/")
    rank = worker.removeprefix("rank:")
    if not worker or "/" in device or (rank != worker and not rank.isdecimal()):
        raise ValueError(problem)
    where = str(torch.device(device if slash else "cpu"))
    return worker if rank == worker else int(rank), where


def _moved(value: Any, device: str) -> Any:
    return map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def _build(make: Callable[..., Any], args: Any, kwargs: Any, device: str) -> Any:
    module = make(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            f"A RemoteModule needs an nn.Module, but {make!r} made a "
            f"{type(module).__name__}"
        )
    return module.to(device)


def _forward(rref: rpc.RRef[Any], device: str, args: Any, kwargs: Any) -> Any:
    if device == "cpu":
        return rref.local_value()(*args, **kwargs)
    args, kwargs = _moved((args, kwargs), device)
    return _moved(rref.local_value()(*args, **kwargs), "cpu")


def _parameter_rrefs(rref: rpc.RRef[Any], recurse: bool) -> list[rpc.RRef[Any]]:
    return [rpc.RRef(parameter) for parameter in rref.local_value().parameters(recurse)]


def _switch(rref: rpc.RRef[Any], method: str, on: bool) -> None:
    getattr(rref.local_value(), method)(on)


def _state_on_host(rref: rpc.RRef[Any]) -> dict[str, Any]:
    return _moved(dict(rref.local_value().state_dict()), "cpu")


def _load_state(rref: rpc.RRef[Any], state: dict[str, Any]) -> tuple[list[str], ...]:
    return tuple(rref.local_value().load_state_dict(state, strict=False))
