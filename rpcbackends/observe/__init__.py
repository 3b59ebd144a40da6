"""A view inside a running job, and the guard that keeps observers from breaking it.

`rpc.metrics()` returns the classes here. Importing this package does not import torch.

`rpc.prometheus_collector()` exports the same figures, with the prefix `rpcbackends_`:

- The histogram `call_seconds`, and `call_failures_total`, `call_bytes_sent_total` and
  `call_bytes_received_total`, have the labels `worker`, `direction`, `peer` and
  `function`.
- `peer_bytes_sent_total`, `peer_bytes_received_total` and `peer_reconnections_total`
  have the labels `worker` and `peer`.
- `actor_running_calls` and `actor_queued_calls` have the labels `worker`, `actor` and
  `id`.
- Each of `Metrics.gauges`, and `live_peers`, has the label `worker`.

The runtime logs to the standard logger `rpcbackends`, at these levels:

- `ERROR`: a session has failed, or a member has sent bad data.
- `WARNING`: a worker is lost, a connection or a function is refused, or start-up is
  waiting for some ranks.
- `INFO`: this worker's address, reconnections, and workers that leave.
"""

from rpcbackends.observe.guard import Guard, GuardStatus, guard_statuses
from rpcbackends.observe.metrics import (
    LATENCY_BOUNDS,
    ActorMetrics,
    CallMetrics,
    Metrics,
    PeerMetrics,
)

__all__ = [
    "LATENCY_BOUNDS",
    "ActorMetrics",
    "CallMetrics",
    "Guard",
    "GuardStatus",
    "Metrics",
    "PeerMetrics",
    "guard_statuses",
]
