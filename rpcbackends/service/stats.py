"""Counts calls per peer, in bounded memory."""

import bisect
import copy
import math
import threading
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from rpcbackends.service.codes import ReturnCode

# The upper bounds of the latency histogram, in seconds: 0.25 ms to 65 s.
LATENCY_BOUNDS = (*(0.00025 * 2**step for step in range(19)), math.inf)
RATE_WINDOW_SECONDS = 10.0


@dataclass
class CallStats:
    """Counts of the calls of one peer, or of all.

    Attributes:
        forwards: The number of Forwards.
        backwards: The number of Backwards.
        bytes_in: The bytes of the gRPC messages received.
        bytes_out: The bytes of those sent.
        seconds: The time that the calls took in all.
        non_finite: How many replies held NaN or infinity.
        calls_per_second: The rate of calls, over roughly the last ten seconds.
        bytes_in_per_second: The same for bytes received.
        bytes_out_per_second: The same for bytes sent.
        codes: How many calls ended with each `ReturnCode`.
        latency: A histogram, from each bucket's upper bound in seconds to its count.
    """

    forwards: int = 0
    backwards: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    seconds: float = 0.0
    non_finite: int = 0
    calls_per_second: float = 0.0
    bytes_in_per_second: float = 0.0
    bytes_out_per_second: float = 0.0
    codes: Counter[ReturnCode] = field(default_factory=Counter)
    latency: Counter[float] = field(default_factory=Counter)

    @property
    def calls(self) -> int:
        """The number of Forwards and Backwards together."""
        return self.forwards + self.backwards

    @property
    def successes(self) -> int:
        """How many calls succeeded."""
        return self.codes[ReturnCode.SUCCESS]

    def as_dict(self) -> dict[str, float]:
        """Return flat numbers, as for a metrics logger or a data frame's row."""
        flat = {"calls": self.calls, "successes": self.successes, **vars(self)}
        del flat["codes"], flat["latency"]
        return flat | {f"code_{c.name.lower()}": n for c, n in self.codes.items()}


@dataclass(frozen=True)
class Stats:
    """A snapshot of the calls of a server, a client or a pool.

    Attributes:
        total: The counts of all calls.
        peers: The counts of each of the most recent peers, by public key.
    """

    total: CallStats
    peers: dict[str, CallStats]


@dataclass(slots=True)
class Usage:
    """What one call has used so far."""

    is_backward: bool
    started: float = field(default_factory=time.monotonic)
    bytes_in: int = 0
    bytes_out: int = 0
    non_finite: bool = False


class _Tally:
    """One peer's running `CallStats`, whose rates decay with time."""

    def __init__(self) -> None:
        self._stats = CallStats()
        self._updated = -math.inf

    def add(self, usage: Usage, code: ReturnCode, seconds: float) -> None:
        stats = self._aged(usage.started + seconds)
        stats.forwards += not usage.is_backward
        stats.backwards += usage.is_backward
        stats.bytes_in += usage.bytes_in
        stats.bytes_out += usage.bytes_out
        stats.seconds += seconds
        stats.non_finite += usage.non_finite
        stats.calls_per_second += 1 / RATE_WINDOW_SECONDS
        stats.bytes_in_per_second += usage.bytes_in / RATE_WINDOW_SECONDS
        stats.bytes_out_per_second += usage.bytes_out / RATE_WINDOW_SECONDS
        stats.codes[code] += 1
        stats.latency[LATENCY_BOUNDS[bisect.bisect_left(LATENCY_BOUNDS, seconds)]] += 1

    def snapshot(self) -> CallStats:
        stats = copy.copy(self._aged(time.monotonic()))
        stats.codes, stats.latency = stats.codes.copy(), stats.latency.copy()
        return stats

    def _aged(self, until: float) -> CallStats:
        now = max(until, self._updated)
        decay = math.exp((self._updated - now) / RATE_WINDOW_SECONDS)
        self._updated = now
        self._stats.calls_per_second *= decay
        self._stats.bytes_in_per_second *= decay
        self._stats.bytes_out_per_second *= decay
        return self._stats


class StatsTable:
    """The statistics of one client or server. Any thread may use it.

    Beyond `max_peers` it forgets the longest-silent peer, whose calls stay in the
    total.
    """

    def __init__(self, max_peers: int) -> None:
        self._max_peers = max_peers
        self._lock = threading.Lock()
        self._total = _Tally()
        self._peers: OrderedDict[str, _Tally] = OrderedDict()

    def record(
        self, peer: str | None, usage: Usage, code: ReturnCode, seconds: float
    ) -> None:
        with self._lock:
            self._total.add(usage, code, seconds)
            if peer is not None:
                if peer not in self._peers:
                    self._peers[peer] = _Tally()
                self._peers.move_to_end(peer)
                self._peers[peer].add(usage, code, seconds)
                if len(self._peers) > self._max_peers:
                    self._peers.popitem(last=False)

    def snapshot(self) -> Stats:
        with self._lock:
            peers = {peer: tally.snapshot() for peer, tally in self._peers.items()}
            return Stats(self._total.snapshot(), peers)
