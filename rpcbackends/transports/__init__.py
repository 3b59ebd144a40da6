"""Backends: the interface that they implement, and how they are found."""

from rpcbackends.transports.base import Connection, Endpoint, Feature, Frame, Transport
from rpcbackends.transports.faults import Fault, Faults
from rpcbackends.transports.registry import backend_names, load_transport
from rpcbackends.wire.kinds import Kind

__all__ = [
    "Connection",
    "Endpoint",
    "Fault",
    "Faults",
    "Feature",
    "Frame",
    "Kind",
    "Transport",
    "backend_names",
    "load_transport",
]
