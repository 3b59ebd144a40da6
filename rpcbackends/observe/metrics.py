"""Counts, bytes and latencies of calls, by peer and by function."""

import bisect
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

Direction = Literal["outgoing", "incoming"]

# The upper bounds of the latency buckets, in seconds: 50 us to 100 s.
LATENCY_BOUNDS = tuple(
    float(f"{digit}e{power}") for power in range(-5, 3) for digit in (1, 2, 5)
)[2:-2]
OTHER = "(other)"
_MOST_SERIES = 10_000  # function names can be made up without end
_KEY = operator.itemgetter(0)
_bucket_of = functools.partial(bisect.bisect_left, LATENCY_BOUNDS)


@dataclass(frozen=True)
class CallMetrics:
    """The calls of one function that have ended, to or from one peer."""

    direction: Direction
    peer: str
    function: str
    count: int
    failures: int
    bytes_sent: int
    bytes_received: int
    seconds: float  # in all
    # How many took up to each of `LATENCY_BOUNDS`; the last, longer than any.
    buckets: tuple[int, ...]


@dataclass(frozen=True)
class PeerMetrics:
    """Everything exchanged with one live peer: calls, gradients and housekeeping."""

    peer: str
    connection: str  # its kind, such as "unix" or "grpc"
    bytes_sent: int
    bytes_received: int
    bytes_unacknowledged: int
    reconnections: int


@dataclass(frozen=True)
class ActorMetrics:
    """One actor that lives on the worker, and its calls."""

    id: str
    name: str  # of its class
    concurrency: int
    running: int
    queued: int
    ended: int


@dataclass(frozen=True)
class Metrics:
    """One worker's figures since `init_rpc`."""

    worker: str
    calls: list[CallMetrics]
    peers: list[PeerMetrics]
    gauges: dict[str, int]  # the debug counters, and the lengths of queues
    actors: list[ActorMetrics] = field(default_factory=list)


class _Series:
    __slots__ = ("buckets", "failures", "received", "seconds", "sent")

    def __init__(self) -> None:
        self.buckets = [0] * (len(LATENCY_BOUNDS) + 1)
        self.failures = self.sent = self.received = 0
        self.seconds = 0.0


class CallTable:
    """The running totals of a worker's calls, by direction, peer and function.

    One thread records at a time. Any thread may take a snapshot meanwhile.
    """

    def __init__(self) -> None:
        self._series: dict[tuple[Direction, str, str], _Series] = {}

    def record_all(self, calls: Iterable[tuple[Any, ...]]) -> None:
        """Add calls, each as (key, seconds, failed, bytes sent, bytes received)."""
        for key, alike in itertools.groupby(sorted(calls, key=_KEY), _KEY):
            _, seconds, failed, sent, received = zip(*alike, strict=True)
            series = self._series_of(key)
            for bucket, count in Counter(map(_bucket_of, seconds)).items():
                series.buckets[bucket] += count
            series.seconds += sum(seconds)
            series.failures += sum(failed)
            series.sent += sum(sent)
            series.received += sum(received)

    def _series_of(self, key: tuple[Direction, str, str]) -> _Series:
        if key not in self._series and len(self._series) >= _MOST_SERIES:
            key = (key[0], OTHER, OTHER)
        return self._series.get(key) or self._series.setdefault(key, _Series())

    def snapshot(self) -> list[CallMetrics]:
        found = []
        for key, series in sorted(self._series.copy().items()):
            buckets = tuple(series.buckets)
            totals = sum(buckets), series.failures, series.sent, series.received
            found.append(CallMetrics(*key, *totals, series.seconds, buckets))
        return found
