"""A server's statistics in the form that prometheus-client exports."""

from collections.abc import Callable, Iterator

from rpcbackends.observe.prometheus import Collector, core, histogram_buckets
from rpcbackends.service.stats import LATENCY_BOUNDS, Stats

_PREFIX = "rpcbackends_service_"
_COUNTERS = {
    "forwards": "Forward calls.",
    "backwards": "Backward calls.",
    "bytes_in": "Bytes received.",
    "bytes_out": "Bytes sent.",
}


class StatsCollector(Collector):
    """Reports totals alone: strangers could add series for callers without end."""

    def __init__(self, stats: Callable[[], Stats], depth: Callable[[], int]) -> None:
        self._stats = stats
        self._depth = depth

    def collect(self) -> Iterator[core.Metric]:
        total = self._stats().total
        for name, text in _COUNTERS.items():
            yield core.CounterMetricFamily(_PREFIX + name, text, getattr(total, name))
        calls = core.CounterMetricFamily(
            _PREFIX + "calls", "Calls, by how they ended.", labels=["code"]
        )
        for code, count in total.codes.items():
            calls.add_metric([code.name], count)
        yield calls
        counts = [total.latency[bound] for bound in LATENCY_BOUNDS]
        yield core.HistogramMetricFamily(
            _PREFIX + "call_seconds",
            "How long calls took.",
            buckets=histogram_buckets(LATENCY_BOUNDS[:-1], counts),
            sum_value=total.seconds,
        )
        text = "Requests that are arriving or waiting."
        yield core.GaugeMetricFamily(_PREFIX + "queue_depth", text, self._depth())
