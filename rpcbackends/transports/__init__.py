"""Backends: the interface that they implement, and how they are found."""

from rpcbackends.transports.base import (
    Connection,
    Endpoint,
    Feature,
    Frame,
    Tls,
    Transport,
)
from rpcbackends.transports.faults import Fault, Faults
from rpcbackends.transports.registry import (
    DEFAULT_BACKEND,
    backend_names,
    load_transport,
)
from rpcbackends.wire.kinds import Kind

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
]
