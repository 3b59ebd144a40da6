"""The two runtimes that a test can run on, behind one interface: ours and torch's."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rpcbackends.transports import Faults, Feature

TENSORPIPE = "tensorpipe"


class Runtime:
    """rpcbackends, on one of its backends. Nothing is imported until it is used."""

    package = "rpcbackends"
    supports_faults = True
    shuts_down_without_dead_peers = True

    def __init__(self, backend: str) -> None:
        self.name = backend

    def module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self.package}.{name}")

    def preload(self) -> None:
        self.module("transports").load_transport(self.name)
        for name in ("rpc", "autograd", "optim"):
            self.module(name)

    def features(self) -> frozenset[Feature]:
        return self.module("transports").load_transport(self.name).features

    def new_faults(self) -> Faults | None:
        return self.module("transports").Faults() if self.supports_faults else None

    def backend_argument(self) -> Any:
        return self.name

    def options(self, **fields: Any) -> Any:
        return self.module("rpc").RpcBackendOptions(**fields)

    def is_initialized(self) -> bool:
        return self._is_imported() and self.module("rpc").is_initialized()

    def _is_imported(self) -> bool:
        return f"{self.package}.rpc" in sys.modules

    def counters(self) -> dict[str, int]:
        return self.module("rpc").debug_counters()

    def describe_calls(self) -> list[str]:
        return [
            (
                f"waits for {call.peer} to run {call.function}"
                if call.direction == "outgoing"
                else f"runs {call.function} for {call.peer}"
            )
            + f" ({call.seconds:.1f} s so far)"
            for call in self.module("rpc").calls_in_flight()
        ]

    def means_peer_is_gone(self, error: Exception) -> bool:
        return isinstance(error, self.module("errors").WorkerLostError)


class TorchRuntime(Runtime):
    """`torch.distributed.rpc`, the independent check that a test is right."""

    package = "torch.distributed"
    supports_faults = False
    shuts_down_without_dead_peers = False

    def preload(self) -> None:
        if torch_has_tensorpipe():
            for name in ("rpc", "autograd", "optim"):
                self.module(name)

    def features(self) -> frozenset[Feature]:
        from rpcbackends.transports import Feature

        return frozenset({Feature.FAILURE_DETECTION, Feature.DYNAMIC_MEMBERSHIP})

    def backend_argument(self) -> Any:
        return self.module("rpc").BackendType.TENSORPIPE

    def options(self, **fields: Any) -> Any:
        return self.module("rpc").TensorPipeRpcBackendOptions(**fields)

    def is_initialized(self) -> bool:
        return self._is_imported() and self.module("rpc")._is_current_rpc_agent_set()

    def counters(self) -> dict[str, int]:
        rpc = self.module("rpc")
        agent = rpc._get_current_rpc_agent().get_debug_info()
        rrefs = rpc._rref_context_get_debug_info()
        autograd = self.module("autograd")._get_debug_info()
        return {
            "calls_in_flight": int(agent["agent.client_active_calls"])
            + int(agent["agent.server_active_calls"]),
            "owned_rrefs": int(rrefs["num_owner_rrefs"]),
            # torch counts a holder only until the owner has confirmed it.
            "held_rrefs": int(rrefs["num_pending_users"]),
            "autograd_contexts": int(autograd["num_autograd_contexts"]),
        }

    def describe_calls(self) -> list[str]:
        count = self.counters()["calls_in_flight"]
        return [f"has {count} in flight; torch does not say which"] if count else []

    def means_peer_is_gone(self, error: Exception) -> bool:
        # torch's errors differ only in their wording.
        return "ran for more than set timeout" not in str(error)


def runtime_for(backend: str) -> Runtime:
    return TorchRuntime(backend) if backend == TENSORPIPE else Runtime(backend)


def torch_has_tensorpipe() -> bool:
    import torch

    bindings = getattr(torch._C, "_distributed_rpc", None)
    return hasattr(bindings, "TensorPipeAgent")
