"""The interface that a backend implements, and faults that tests can inject into one.

A backend is a `Transport`, which opens a `Connection` to each peer. The built-in
backends are `hybrid`, `tcp`, `grpc` and `process_group`. A package adds another through
the entry point group `rpcbackends.transports`. Importing its module must start no
thread, and the name of a built-in backend is refused.
"""

from rpcbackends._protocol.frames import Kind
from rpcbackends._tls import Tls
from rpcbackends.transports.base import (
    Connection,
    Endpoint,
    Feature,
    Frame,
    Transport,
)
from rpcbackends.transports.faults import Fault, Faults
from rpcbackends.transports.registry import (
    DEFAULT_BACKEND,
    backend_names,
    load_transport,
    register_transport,
)

__all__ = [
    "DEFAULT_BACKEND",
    "Connection",
    "Endpoint",
    "Fault",
    "Faults",
    "Feature",
    "Frame",
    "Kind",
    "Tls",
    "Transport",
    "backend_names",
    "load_transport",
    "register_transport",
]
