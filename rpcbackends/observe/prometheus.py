"""A worker's metrics in the form that prometheus-client exports."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from rpcbackends.observe.metrics import LATENCY_BOUNDS, Metrics

try:
    from prometheus_client import core
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError(
        "exporting to Prometheus needs prometheus-client: install rpcbackends with "
        "its `prometheus` extra"
    ) from error

__all__ = ["Collector", "MetricsCollector", "core", "histogram_buckets"]

_CALL_LABELS = ("worker", "direction", "peer", "function")
_CALL_COUNTERS = {
    "failures": "Calls that raised or timed out.",
    "bytes_sent": "Bytes sent for calls.",
    "bytes_received": "Bytes received for calls.",
}
_PEER_COUNTERS = {
    "bytes_sent": "Bytes of all messages to a peer.",
    "bytes_received": "Bytes of all messages from a peer.",
    "reconnections": "Times that the connection to a peer was restored.",
}


def histogram_buckets(
    bounds: Sequence[float], counts: Iterable[int]
) -> list[tuple[str, int]]:
    """Accumulate the counts under each finite bound, and a last one beyond them all."""
    labels = [*map(str, bounds), "+Inf"]
    return list(zip(labels, itertools.accumulate(counts), strict=True))


class MetricsCollector(Collector):
    """Reports nothing while `read` gives None: before RPC starts, and after."""

    def __init__(self, read: Callable[[], Metrics | None]) -> None:
        self._read = read

    def collect(self) -> Iterator[core.Metric]:
        if (metrics := self._read()) is None:
            return
        yield from _calls(metrics)
        for name, text in _PEER_COUNTERS.items():
            counter = core.CounterMetricFamily(
                f"rpcbackends_peer_{name}", text, labels=("worker", "peer")
            )
            for peer in metrics.peers:
                counter.add_metric((metrics.worker, peer.peer), getattr(peer, name))
            yield counter
        for name in "running", "queued":
            calls = core.GaugeMetricFamily(
                f"rpcbackends_actor_{name}_calls",
                f"The calls of an actor that are {name}.",
                labels=("worker", "actor", "id"),
            )
            for actor in metrics.actors:
                labels = metrics.worker, actor.name, actor.id
                calls.add_metric(labels, getattr(actor, name))
            yield calls
        for name, value in {**metrics.gauges, "live_peers": len(metrics.peers)}.items():
            text = f"The current number of {name.replace('_', ' ')}."
            gauge = core.GaugeMetricFamily(
                f"rpcbackends_{name}", text, labels=("worker",)
            )
            gauge.add_metric((metrics.worker,), value)
            yield gauge


def _calls(metrics: Metrics) -> Iterator[core.Metric]:
    rows = [
        ((metrics.worker, call.direction, call.peer, call.function), call)
        for call in metrics.calls
    ]
    latency = core.HistogramMetricFamily(
        "rpcbackends_call_seconds", "How long calls took.", labels=_CALL_LABELS
    )
    for labels, call in rows:
        buckets = histogram_buckets(LATENCY_BOUNDS, call.buckets)
        latency.add_metric(labels, buckets, call.seconds)
    yield latency
    for name, text in _CALL_COUNTERS.items():
        counter = core.CounterMetricFamily(
            f"rpcbackends_call_{name}", text, labels=_CALL_LABELS
        )
        for labels, call in rows:
            counter.add_metric(labels, getattr(call, name))
        yield counter
