"""Runs a test's ranks under one seed, which owns threads, time and the network."""

from rpctest.simulation.choices import Fault, FaultKind
from rpctest.simulation.history import injected_faults

__all__ = ["Fault", "FaultKind", "injected_faults"]
