"""A pytest plugin that runs one test on many ranks."""

from rpctest.class_style import RpcAgentTestFixture
from rpctest.cluster import Cluster, current_cluster
from rpctest.modes import ExecMode
from rpctest.spec import dist_init

__all__ = ["Cluster", "ExecMode", "RpcAgentTestFixture", "current_cluster", "dist_init"]
