"""Backends: the interface that they implement, and how they are found.

`base.py` is the interface. The built-in ones are `hybrid.py` (which joins `local/` and
`tcp/`), `tcp/`, `grpc.py` and `gloo.py`. `faults.py` wraps any of them, for tests.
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
