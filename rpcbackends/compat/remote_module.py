"""`RemoteModule`, refusing what torch's refuses."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch

from rpcbackends import nn, rpc
from rpcbackends._runtime.current import current_agent
from rpcbackends.compat.pickler import default_pickler
from rpcbackends.compat.rref import adopt_created, wrap_handle
from rpcbackends.compat.torchscript import scriptable_stub
from rpcbackends.nn.arguments import Arguments, Reply
from rpcbackends.rpc.workers import find_peer

PICKLED_ATTRIBUTES = (
    "on",
    "device",
    "is_device_map_set",
    "is_scriptable",
    "module_rref",
)
_REFUSED = [
    "add_module",
    "apply",
    "bfloat16",
    "buffers",
    "children",
    "cpu",
    "cuda",
    "double",
    "extra_repr",
    "float",
    "half",
    "ipu",
    "load_state_dict",
    "modules",
    "named_buffers",
    "named_children",
    "named_modules",
    "named_parameters",
    "parameters",
    "register_backward_hook",
    "register_buffer",
    "register_forward_hook",
    "register_forward_pre_hook",
    "register_parameter",
    "requires_grad_",
    "share_memory",
    "state_dict",
    "to",
    "type",
    "xpu",
    "zero_grad",
]


class RemoteModule(nn.RemoteModule):
    """Builds `module_cls(*args, **kwargs)` on a worker, and calls it there."""

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., torch.nn.Module],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
        _module_interface_cls: type | None = None,
    ) -> None:
        super().__init__(remote_device, _build, (module_cls, args or (), kwargs or {}))
        self.module_rref = adopt_created(self.module_rref)
        self._describe(_module_interface_cls)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        default_pickler._register_reducer(cls, _reduce)

    @classmethod
    def init_from_module_rref(
        cls,
        remote_device: str,
        module_rref: rpc.RRef[torch.nn.Module],
        _module_interface_cls: type | None = None,
    ) -> Self:
        """Wrap a module that exists. Calls go to its owner, whoever is named."""
        _, slash, device = remote_device.partition("/")
        where = module_rref.owner_name() + slash + device
        module = super().init_from_module_rref(where, wrap_handle(module_rref._handle))
        module._describe(_module_interface_cls)
        return module

    __deepcopy__ = None  # type: ignore[assignment]

    def _request(self, arguments: Arguments) -> tuple[Any, ...]:
        return *super()._request(arguments), not self.is_device_map_set

    def _finish(self, arguments: Arguments, reply: Reply) -> Any:
        """As in torch, arguments go by value."""
        result, changes, _ = reply
        if changes:
            warnings.warn(
                "A RemoteModule changed its copy of an argument in place "
                f"({arguments.describe(changes)}), and the caller's stays as it was. "
                "rpcbackends.nn.RemoteModule brings such changes back",
                stacklevel=2,
            )
        return result

    def __repr__(self) -> str:
        return f"{type(self).__name__}(on={self.on!r}, device={self.device!r})"

    def __getstate__(self) -> NoReturn:
        raise RuntimeError(
            "Cannot pickle RemoteModule in python pickler. RemoteModule can only be "
            "pickled when using RPC"
        )

    def __prepare_scriptable__(self) -> torch.nn.Module:
        if self._interface is None:
            raise RuntimeError("scripting a RemoteModule needs _module_interface_cls")
        return scriptable_stub(self, self._interface)

    def _describe(self, interface: type | None) -> None:
        agent = current_agent()
        worker = find_peer(agent, self.on).member.name
        # With a map, results stay on their devices.
        self.is_device_map_set = bool(agent.device_maps.forward.get(worker))
        self.is_scriptable = interface is not None
        self._interface = interface


def _refusal(name: str) -> Callable[..., NoReturn]:
    message = f"Method ``{name}`` not supported for RemoteModule"
    if name == "parameters":
        message += ". Please use ``remote_parameters`` instead."

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(message)

    return refuse


def _build(make: Callable[..., Any], args: Any, kwargs: Any) -> torch.nn.Module:
    module = make(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of "
            f"<class nn.Module>, not of {type(module)}"
        )
    return module


def _reduce(module: RemoteModule) -> tuple[Any, ...]:
    names = (*PICKLED_ATTRIBUTES, "_interface")
    return _restore, (type(module), {name: getattr(module, name) for name in names})


def _restore(kind: type[RemoteModule], attributes: dict[str, Any]) -> RemoteModule:
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


for _name in _REFUSED:
    setattr(RemoteModule, _name, _refusal(_name))
default_pickler._register_reducer(RemoteModule, _reduce)
