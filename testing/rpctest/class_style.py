"""The base of class-style tests, as torch's RPC suites write them."""

from functools import cached_property
from typing import Any

from rpctest.cluster import Cluster, current_cluster


class RpcAgentTestFixture:
    """Gives `dist_init` methods their place in the cluster as attributes.

    A subclass may override `world_size`, `init_method` and `rpc_backend_options`,
    and `rpc_backend` to run on that backend alone.
    """

    @property
    def cluster(self) -> Cluster:
        return current_cluster()

    @property
    def rank(self) -> int:
        return self.cluster.rank

    @property
    def world_size(self) -> int:
        return self.cluster.world_size

    @property
    def init_method(self) -> str:
        """A rendezvous that is fresh for this test."""
        return self.cluster.init_method

    @property
    def rpc_backend(self) -> Any:
        """The `backend` argument of `init_rpc` for the backend under test."""
        return self.cluster.rpc_backend

    @cached_property
    def rpc_backend_options(self) -> Any:
        """The options that RPC is started with."""
        if self.init_method == self.cluster.init_method:
            return self.cluster.rpc_backend_options()
        return self.cluster.rpc_backend_options(init_method=self.init_method)


def pinned_backends(test_class: type) -> list[str]:
    """Return the one backend that a class asks for, or none."""
    if not issubclass(test_class, RpcAgentTestFixture):
        return []
    if test_class.rpc_backend is RpcAgentTestFixture.rpc_backend:
        return []
    backend = test_class().rpc_backend
    return [backend.name.lower() if hasattr(backend, "name") else backend]
