"""The adapter of the `simulated` backend: rpcbackends on the simulated network."""

from rpcbackends.transports import register_transport
from rpctest.runtimes.native import NativeRuntime
from rpctest.simulation.rank.transport import SimulatedTransport


class SimulatedRuntime(NativeRuntime):
    def __init__(self, backend: str) -> None:
        super().__init__(backend)
        register_transport(backend, SimulatedTransport)
