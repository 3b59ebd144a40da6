"""torch's backend registry, whose one backend stands for the one that was installed."""

import enum
from typing import Any, NoReturn

from rpcbackends.compat.options import (
    DEFAULT_INIT_METHOD,
    DEFAULT_RPC_TIMEOUT_SEC,
    TensorPipeRpcBackendOptions,
)


class BackendType(enum.Enum):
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
