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

#: The upper bounds of `CallMetrics.buckets`, in seconds: 50 us to 100 s.
LATENCY_BOUNDS = tuple(
    float(f"{digit}e{power}") for power in range(-5, 3) for digit in (1, 2, 5)
)[2:-2]
OTHER = "(other)"
_MOST_SERIES = 10_000  # function names can be made up without end
_KEY = operator.itemgetter(0)
_bucket_of = functools.partial(bisect.bisect_left, LATENCY_BOUNDS)


@dataclass(frozen=True)
class CallMetrics:
    """The calls of one function that have ended, to or from one peer.

    An incoming call is timed from its arrival, so its wait in the queue counts. Bytes
    are those of the encoded messages, without the transport's framing.

    Attributes:
        direction: `"outgoing"` if this worker made the calls, or `"incoming"`.
        peer: The other worker's name.
        function: The function's name.
        count: How many calls have ended.
        failures: How many of them raised or timed out.
        bytes_sent: The bytes that this worker sent for them.
        bytes_received: The bytes that it received for them.
        seconds: The time that they took in all.
        buckets: A histogram of their times. It has a count for each of
            `LATENCY_BOUNDS`, and a last one for calls that took longer.
    """

    direction: Direction
    peer: str
    function: str
    count: int
    failures: int
    bytes_sent: int
    bytes_received: int
    seconds: float
    buckets: tuple[int, ...]


@dataclass(frozen=True)
class PeerMetrics:
    """Everything exchanged with one live peer: calls, gradients and housekeeping.

    Attributes:
        peer: The peer's name.
        connection: The kind of connection, such as `"unix"` (with shared memory),
            `"tcp"`, `"grpc"` or `"gloo"`.
        bytes_sent: The bytes of all messages to the peer.
        bytes_received: The bytes of all messages from it.
        bytes_unacknowledged: The bytes sent whose arrival it has not yet confirmed.
        reconnections: How often the connection has been restored.
    """

    peer: str
    connection: str
    bytes_sent: int
    bytes_received: int
    bytes_unacknowledged: int
    reconnections: int


@dataclass(frozen=True)
class ActorMetrics:
    """One actor that lives on the worker, and its calls.

    Attributes:
        id: What tells this actor from others of its class.
        name: The name of its class.
        concurrency: How many of its calls may run at once.
        running: How many are running.
        queued: How many are waiting.
        ended: How many have ended.
    """

    id: str
    name: str
    concurrency: int
    running: int
    queued: int
    ended: int


@dataclass(frozen=True)
class Metrics:
    """One worker's figures since `init_rpc`, as `rpc.metrics()` returns them.

    Attributes:
        worker: The worker's name.
        calls: A row for each direction, peer and function. Past 10,000 rows, new ones
            merge under the name `(other)`. The option `metrics=False` leaves this
            empty.
        peers: A row for each live peer that the worker is connected to. In a fixed
            group of more than 16, those may not be all.
        gauges: Current counts by name, among them `calls_in_flight`, `queued_calls`,
            `owned_rrefs`, `held_rrefs`, `autograd_contexts`, `actors`,
            `queued_actor_calls` and `open_streams`.
        actors: A row for each actor that lives on the worker.
    """

    worker: str
    calls: list[CallMetrics]
    peers: list[PeerMetrics]
    gauges: dict[str, int]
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
