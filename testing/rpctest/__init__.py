"""A pytest plugin that runs one test on many ranks."""

from rpctest.class_style import (
    RpcAgentTestFixture,
    get_shutdown_error_regex,
    initialize_pg,
    requires_process_group_agent,
    wait_until_node_failure,
    worker_name,
)
from rpctest.cluster import Cluster, current_cluster
from rpctest.gradients import assert_gradients_match
from rpctest.modes import ExecMode
from rpctest.runtimes import Errors, Feature, Runtime, runtime_for
from rpctest.settings import in_rank_process
from rpctest.spec import dist_init

__all__ = [
    "Cluster",
    "Errors",
    "ExecMode",
    "Feature",
    "RpcAgentTestFixture",
    "Runtime",
    "assert_gradients_match",
    "current_cluster",
    "dist_init",
    "get_shutdown_error_regex",
    "in_rank_process",
    "initialize_pg",
    "requires_process_group_agent",
    "runtime_for",
    "wait_until_node_failure",
    "worker_name",
]
