"""The runtimes that a test can run on, each behind the same adapter."""

from rpctest.runtimes.base import Errors, Feature, Runtime
from rpctest.runtimes.registry import (
    SIMULATED,
    TENSORPIPE,
    default_backend,
    is_rpc_running,
    known_backends,
    runtime_for,
)
from rpctest.runtimes.tensorpipe import torch_has_tensorpipe

__all__ = [
    "SIMULATED",
    "TENSORPIPE",
    "Errors",
    "Feature",
    "Runtime",
    "default_backend",
    "is_rpc_running",
    "known_backends",
    "runtime_for",
    "torch_has_tensorpipe",
]
