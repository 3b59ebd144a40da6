"""A view inside a running job, and the guard that keeps observers from breaking it.

Importing this package does not import torch.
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
