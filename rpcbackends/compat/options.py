"""torch's options and backend registry, and the native options that they stand for."""

import enum
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NoReturn

import torch

from rpcbackends import rpc
from rpcbackends._options import looks_like_protection

Device = int | str | torch.device
DeviceMap = dict[torch.device, torch.device]

_DEFAULTS: dict[str, Any] = {f.name: f.default for f in fields(rpc.RpcBackendOptions)}
DEFAULT_RPC_TIMEOUT_SEC = _DEFAULTS["rpc_timeout"]
DEFAULT_INIT_METHOD = _DEFAULTS["init_method"]
DEFAULT_NUM_WORKER_THREADS = _DEFAULTS["num_worker_threads"]


class RpcBackendOptions:
    """What the options of every torch backend have in common."""

    def __init__(
        self,
        rpc_timeout: float = DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = DEFAULT_INIT_METHOD,
    ) -> None:
        if not isinstance(rpc_timeout, numbers.Real):
            raise TypeError(
                "incompatible constructor arguments: rpc_timeout must be a number of "
                f"seconds, not {rpc_timeout!r}"
            )
        self.rpc_timeout: float = rpc_timeout
        self.init_method: str = init_method


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """torch's options. `devices`, `_transports` and `_channels` have no effect."""

    def __init__(
        self,
        *,
        num_worker_threads: int = DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: float = DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = DEFAULT_INIT_METHOD,
        device_maps: Mapping[str, Mapping[Device, Device]] | None = None,
        devices: Sequence[Device] | None = None,
        _transports: Sequence[str] | None = None,
        _channels: Sequence[str] | None = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        self.num_worker_threads = num_worker_threads
        self._transports = _transports
        self._channels = _channels
        self.device_maps: dict[str, DeviceMap] = {}
        for worker, pairs in (device_maps or {}).items():
            self.set_device_map(worker, pairs)
        self.set_devices(devices or ())

    def set_device_map(self, to: str, device_map: Mapping[Device, Device]) -> None:
        """Add to the map from this worker's devices to those of the worker `to`."""
        merged = dict(self.device_maps.get(to, {}))
        for pair in device_map.items():
            source, target = map(_device, pair)
            for other_source, other_target in merged.items():
                if (other_source == source) != (other_target == target):
                    raise ValueError(
                        f"`set_device_map` only supports 1-to-1 mapping: {source} to "
                        f"{target} clashes with {other_source} to {other_target}"
                    )
            merged[source] = target
        self.device_maps[to] = merged

    def set_devices(self, devices: Sequence[Device]) -> None:
        parsed = [_device(device) for device in devices]
        if others := [str(device) for device in parsed if device.type != "cuda"]:
            raise ValueError(f"`set_devices` takes CUDA devices, not {others}")
        self.devices = parsed


def to_native(options: TensorPipeRpcBackendOptions) -> rpc.RpcBackendOptions:
    """Translate. Settings that torch lacks come from the environment."""
    _check_sources_exist(options.device_maps)
    if type(options) is TensorPipeRpcBackendOptions:  # a subclass may read its own
        for name in filter(looks_like_protection, vars(options)):
            raise AttributeError(
                f"TensorPipeRpcBackendOptions has no {name}, so it protects nothing: "
                "use the RPCBACKENDS_ variables, or rpcbackends.rpc.RpcBackendOptions"
            )
    return rpc.RpcBackendOptions(
        rpc_timeout=options.rpc_timeout,
        init_method=options.init_method,
        num_worker_threads=options.num_worker_threads,
        device_maps=options.device_maps,
    )


def _device(name: Any) -> torch.device:
    return torch.device("cuda", name) if isinstance(name, int) else torch.device(name)


def _check_sources_exist(device_maps: Mapping[str, DeviceMap]) -> None:
    for worker, pairs in device_maps.items():
        for source in pairs:
            if source.type != "cuda":
                continue
            if (source.index or 0) >= (count := torch.cuda.device_count()):
                raise ValueError(
                    f"the device map for {worker} has invalid source devices: {source} "
                    f"is not among this worker's {count} CUDA devices"
                )


class BackendType(enum.Enum):
    """torch's only backend, which here means the one given to `install`."""

    TENSORPIPE = "TENSORPIPE"

    def __repr__(self) -> str:
        return f"BackendType.{self.name}"


def backend_registered(backend_name: str) -> bool:
    return backend_name in BackendType.__members__


def construct_rpc_backend_options(
    backend: BackendType,
    rpc_timeout: float = DEFAULT_RPC_TIMEOUT_SEC,
    init_method: str = DEFAULT_INIT_METHOD,
    **kwargs: Any,
) -> TensorPipeRpcBackendOptions:
    return TensorPipeRpcBackendOptions(
        rpc_timeout=rpc_timeout, init_method=init_method, **kwargs
    )


def refuse_agents(*args: Any, **kwargs: Any) -> NoReturn:
    """Stands for every function that registers or starts one of torch's C++ agents."""
    raise RuntimeError(
        "rpcbackends cannot register or start a torch RPC agent: call init_rpc, and "
        "add a backend through the entry-point group rpcbackends.transports"
    )
