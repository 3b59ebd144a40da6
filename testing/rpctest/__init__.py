"""A pytest plugin that runs one test on many ranks, and checks what they do."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
    from rpctest.parity import assert_matches_one_process
    from rpctest.runtimes import Errors, Feature, Runtime, runtime_for
    from rpctest.settings import in_rank_process
    from rpctest.spec import dist_init
    from rpctest.watching.watcher import declare_replicas

__all__ = [
    "Cluster",
    "Errors",
    "ExecMode",
    "Feature",
    "RpcAgentTestFixture",
    "Runtime",
    "assert_gradients_match",
    "assert_matches_one_process",
    "current_cluster",
    "declare_replicas",
    "dist_init",
    "get_shutdown_error_regex",
    "in_rank_process",
    "initialize_pg",
    "requires_process_group_agent",
    "runtime_for",
    "wait_until_node_failure",
    "worker_name",
]
# Searched in turn, so that a checked script loads no pytest, and pytest no torch.
_HOMES = (
    *("watching.watcher", "runtimes", "cluster", "settings", "spec", "modes"),
    *("class_style", "gradients", "parity"),
)


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"{__name__}.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
