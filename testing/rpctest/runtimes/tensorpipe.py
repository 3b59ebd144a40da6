"""The adapter of `torch.distributed.rpc`, the independent check on a test."""

from collections.abc import Collection
from typing import Any

from rpctest.runtimes.base import Feature, Runtime


class TorchRuntime(Runtime):
    """It declares no error types: torch's errors differ only in their wording."""

    package = "torch.distributed"

    @property
    def features(self) -> Collection[Feature]:
        return Feature.RREFS, Feature.FAILURE_DETECTION, Feature.DYNAMIC_MEMBERSHIP

    def why_unavailable(self) -> str | None:
        return None if torch_has_tensorpipe() else "this torch has no TensorPipe"

    def preload(self) -> None:
        if torch_has_tensorpipe():
            for name in ("rpc", "autograd", "optim"):
                self.module(name)

    def backend_argument(self) -> Any:
        return self.module("rpc").BackendType.TENSORPIPE

    def options(self, **fields: Any) -> Any:
        return self.module("rpc").TensorPipeRpcBackendOptions(**fields)

    def is_initialized(self) -> bool:
        return self.is_imported() and self.module("rpc")._is_current_rpc_agent_set()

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

    def means_peer_is_gone(self, error: Exception) -> bool:
        return "ran for more than set timeout" not in str(error)


def torch_has_tensorpipe() -> bool:
    """Say whether the installed torch still has its own RPC runtime."""
    import torch

    bindings = getattr(torch._C, "_distributed_rpc", None)
    return hasattr(bindings, "TensorPipeAgent")
