"""Where an agent reports what it does, for metrics and for a trace."""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any

from rpcbackends.core.members import Member
from rpcbackends.observe import Guard
from rpcbackends.observe.metrics import CallTable, Direction
from rpcbackends.observe.trace import Span

_MOMENT = 2e-6  # the length given to a span that marks an instant


class Observers:
    def __init__(self, me: Member, metrics: bool) -> None:
        self.calls = CallTable()
        self.spans: collections.deque[Span] | None = None  # while a trace is recorded
        self._me = me
        self._record = Guard("metrics")(self.calls.record) if metrics else None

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
        if self._record is not None:
            key = (direction, peer.name, function)
            self._record(key, now - started, failed, sent, received)
        if (spans := self.spans) is not None:
            sends = direction == "outgoing"
            arrow = f"{(self._me if sends else peer).id}/{call_id}"
            spans.append(
                Span(direction, function, started, now, arrow, sends, peer.name, failed)
            )

    def gradients_moved(
        self, sender: Member, to: Member, sends: bool, key: Any
    ) -> None:
        """Mark one end of a gradient message. `key` is the same at both."""
        if (spans := self.spans) is not None:
            now, arrow = time.monotonic(), f"{sender.id}/{to.id}/{key}"
            name, peer = ("send", to) if sends else ("receive", sender)
            spans.append(
                Span("gradients", name, now, now + _MOMENT, arrow, sends, peer.name)
            )

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            if (spans := self.spans) is not None:
                spans.append(Span("backward", "backward", started, time.monotonic()))
