"""The meaning of a `timeout` argument."""

import math

from rpcbackends._arguments import check_seconds
from rpcbackends._runtime.agent import Agent

UNSET_RPC_TIMEOUT = -1.0  # use the worker's `rpc_timeout`


def is_unset(timeout: float | None) -> bool:
    return timeout is None or timeout == UNSET_RPC_TIMEOUT


def seconds_for(agent: Agent, timeout: float | None) -> float | None:
    """Return the limit in seconds, or None for no limit."""
    if timeout is None or timeout == UNSET_RPC_TIMEOUT:
        timeout = agent.options.rpc_timeout
    else:
        check_seconds("timeout", timeout)
    return None if timeout == 0 or timeout == math.inf else float(timeout)
