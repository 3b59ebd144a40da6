"""A view of what this worker is doing."""

from typing import Any

from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.current import current_agent, find_agent
from rpcbackends._runtime.status import CallInfo
from rpcbackends.observe.metrics import Metrics


def debug_counters() -> dict[str, int]:
    """Return the counts that fall to zero when this worker has nothing left.

    `calls_in_flight`: its own calls that have not ended. `owned_rrefs`: its values
    that other workers refer to. `held_rrefs`: its references to other workers'
    values. `autograd_contexts`: the contexts that it takes part in.
    """
    return current_agent().counters()


def calls_in_flight() -> list[CallInfo]:
    """Return the calls that this worker awaits or is serving, the oldest first."""
    return current_agent().calls_in_flight()


def get_address() -> str:
    """Return this worker's address, as `rpcbackends status` takes it."""
    return current_agent().address


def metrics() -> Metrics:
    """Return this worker's counts, bytes and latencies since `init_rpc`."""
    return _metrics_of(current_agent())


def prometheus_collector() -> Any:
    """Return a collector of `metrics()`, to register with prometheus-client."""
    from rpcbackends.observe.prometheus import MetricsCollector

    return MetricsCollector(lambda: _metrics_of(a) if (a := find_agent()) else None)


def _metrics_of(agent: Agent) -> Metrics:
    peers = sorted(agent.group.linked(), key=lambda peer: peer.member.rank)
    return Metrics(
        agent.me.name,
        agent.observers.call_metrics(),
        [peer.metrics() for peer in peers],
        agent.gauges(),
        agent.actors.metrics(),
    )
