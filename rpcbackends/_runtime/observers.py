"""Where an agent reports what it does, for metrics and for a trace."""

import collections
import threading
import time
from typing import Any

from rpcbackends._protocol.members import Member
from rpcbackends._scheduling.signals import shielded
from rpcbackends.observe import Guard
from rpcbackends.observe.metrics import CallMetrics, CallTable, Direction
from rpcbackends.observe.trace import Span

_BATCH = 128
_MOMENT = 2e-6  # the length given to a span that marks an instant


class Observers:
    """Counts ended calls, and records spans during a trace. Any thread may report."""

    def __init__(self, me: Member, metrics: bool) -> None:
        self.spans: collections.deque[Span] | None = None  # while a trace is recorded
        self.operator_spans: collections.deque[Span] | None = None  # if it asks
        self._me = me
        self._has_metrics = metrics
        self._calls = CallTable()
        # Calls are counted in batches: one at a time, on cold caches, costs more.
        self._uncounted: list[tuple[Any, ...]] = []
        self._counting = threading.RLock()
        self._guard = Guard("metrics")

    @shielded
    def call_metrics(self) -> list[CallMetrics]:
        self._count_calls()
        return self._calls.snapshot()

    def _count_calls(self) -> None:
        with self._counting:
            batch = self._uncounted[:]
            del self._uncounted[: len(batch)]
            self._guard.call(self._calls.record_all, batch)

    def call_ended(
        self,
        direction: Direction,
        peer: Member,
        call_id: int,
        function: str,
        started: float,
        failed: bool,
        sent: int,
        received: int,
    ) -> None:
        now = time.monotonic()
        if self._has_metrics:
            key, uncounted = (direction, peer.name, function), self._uncounted
            uncounted.append((key, now - started, failed, sent, received))
            if len(uncounted) >= _BATCH:
                self._count_calls()
        if (spans := self.spans) is not None:
            sends = direction == "outgoing"
            arrow = f"{(self._me if sends else peer).incarnation}/{call_id}"
            spans.append(
                Span(direction, function, started, now, arrow, sends, peer.name, failed)
            )

    def gradients_moved(
        self, sender: Member, to: Member, sends: bool, key: Any
    ) -> None:
        """Mark one end of a gradient message. `key` is the same at both."""
        if (spans := self.spans) is not None:
            now, arrow = (
                time.monotonic(),
                f"{sender.incarnation}/{to.incarnation}/{key}",
            )
            name, peer = ("send", to) if sends else ("receive", sender)
            spans.append(
                Span("gradients", name, now, now + _MOMENT, arrow, sends, peer.name)
            )

    def backward_ended(self, started: float) -> None:
        if (spans := self.spans) is not None:
            spans.append(Span("backward", "backward", started, time.monotonic()))
