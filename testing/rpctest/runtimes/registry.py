"""Finds a backend's runtime by name."""

import functools
import sys
from importlib.metadata import EntryPoint, entry_points

from rpctest.runtimes.base import Runtime

ENTRY_POINT_GROUP = "rpctest.runtimes"
#: The name of the backend that is torch's own RPC runtime.
TENSORPIPE = "tensorpipe"
#: The name of the backend that runs a test in the simulator.
SIMULATED = "simulated"

_NATIVE = "rpctest.runtimes.native:NativeRuntime"
_TORCH = "rpctest.runtimes.tensorpipe:TorchRuntime"
_SIMULATOR = "rpctest.simulation.runtime:SimulatedRuntime"


@functools.cache
def _adapters() -> dict[str, str]:
    from rpcbackends.transports import backend_names

    adapters = dict.fromkeys(backend_names(), _NATIVE)
    adapters |= {TENSORPIPE: _TORCH, SIMULATED: _SIMULATOR}
    for found in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.name):
        if adapters.setdefault(found.name, found.value) != found.value:
            raise ValueError(
                f"two runtimes are named {found.name!r}: {found.value} and "
                f"{adapters[found.name]}"
            )
    return adapters


def known_backends() -> list[str]:
    """Return every name that `--rpc-backend` takes, installed ones included."""
    return list(_adapters())


def default_backend() -> str:
    """Return the name of the backend that tests use without `--rpc-backend`."""
    from rpcbackends.transports import DEFAULT_BACKEND

    return DEFAULT_BACKEND


def is_rpc_running() -> bool:
    """Say whether this process runs rpcbackends' RPC or torch's, importing neither."""
    ours = getattr(sys.modules.get("rpcbackends.rpc"), "is_initialized", bool)
    torchs = sys.modules.get("torch.distributed.rpc")
    return ours() or getattr(torchs, "_is_current_rpc_agent_set", bool)()


@functools.cache
def runtime_for(backend: str) -> Runtime:
    """Return the `Runtime` adapter of the backend called `backend`."""
    # A transport can also be one that `backend_names` does not list.
    target = _adapters().get(backend, _NATIVE)
    adapter = EntryPoint(backend, target, ENTRY_POINT_GROUP).load()
    if not (isinstance(adapter, type) and issubclass(adapter, Runtime)):
        raise TypeError(
            f"backend {backend!r} points at {target}, which is not a subclass of "
            "rpctest.Runtime"
        )
    return adapter(backend)
