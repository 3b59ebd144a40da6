"""A view of what this worker is doing."""

from typing import Any

from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.current import current_agent, find_agent
from rpcbackends._runtime.status import CallInfo
from rpcbackends.observe.metrics import Metrics


def debug_counters() -> dict[str, int]:
    """Return the counts that fall to zero when this worker has nothing left.

    - `calls_in_flight` counts its own calls that have not ended.
    - `owned_rrefs` counts its values that other workers refer to.
    - `held_rrefs` counts its references to other workers' values.
    - `autograd_contexts` counts the contexts that it takes part in.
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
    """Return a collector of `metrics()`, to register with prometheus-client.

    It needs the `prometheus` extra. Each metric has the label `worker`, and a name that
    starts with `rpcbackends_`:

    - `call_seconds` (a histogram), `call_failures_total`, `call_bytes_sent_total` and
      `call_bytes_received_total` are labelled by `direction`, `peer` and `function`.
    - `peer_bytes_sent_total`, `peer_bytes_received_total` and
      `peer_reconnections_total` are labelled by `peer`.
    - `actor_running_calls` and `actor_queued_calls` are labelled by `actor` and `id`.
    - `live_peers` and each of `metrics().gauges` have no other label.
    """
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
