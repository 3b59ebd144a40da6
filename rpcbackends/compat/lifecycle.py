"""`init_rpc`, with torch's types of argument."""

import functools
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, urlparse

from rpcbackends import rpc
from rpcbackends._runtime.current import current_agent
from rpcbackends.compat.options import (
    BackendType,
    RpcBackendOptions,
    TensorPipeRpcBackendOptions,
    to_native,
)
from rpcbackends.errors import RpcError
from rpcbackends.transports.registry import check_backend

_backend: str | None = None


def prepare(backend: str | None) -> None:
    """Choose the backend that `TENSORPIPE` stands for."""
    global _backend
    if rpc.is_initialized():
        raise RpcError("install must be called before init_rpc")
    if backend is not None:
        check_backend(backend)
        _backend = backend


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | rpc.RpcBackendOptions | None = None,
) -> None:
    """Join a group. The options may be torch's or the native ones."""
    if not isinstance(backend, BackendType | None):
        raise TypeError(
            f"Argument backend must be a member of BackendType, not {backend!r}"
        )
    options = _native_options(rpc_backend_options, inferring=backend is None)
    if rank == -1:
        _require_rank_in(options.init_method)
    rpc.init_rpc(name, _backend, rank, world_size or None, options)


def require_initialized(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        current_agent()
        return function(*args, **kwargs)

    return checked


def _native_options(options: Any, inferring: bool) -> rpc.RpcBackendOptions:
    if options is None:
        options = TensorPipeRpcBackendOptions()
    if isinstance(options, rpc.RpcBackendOptions):
        return options
    if isinstance(options, TensorPipeRpcBackendOptions):
        return to_native(options)
    if not isinstance(options, RpcBackendOptions):
        problem = (
            "Argument rpc_backend_options must be an instance of RpcBackendOptions"
        )
    elif inferring:
        problem = "Could not infer backend for options of an unknown class"
    else:
        problem = "`rpc_backend_options` must be a `TensorPipeRpcBackendOptions`"
    raise TypeError(f"{problem}: got {options!r}")


def _require_rank_in(init_method: str) -> None:
    url = urlparse(init_method)
    if "rank" in parse_qs(url.query):
        return
    if url.scheme != "env":
        raise ValueError(f"rank parameter missing: {init_method} needs rank=")
    if not os.environ.get("RANK"):
        raise ValueError("environment variable RANK expected: set it, or pass rank=")
