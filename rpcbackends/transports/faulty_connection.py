"""The connection that carries out what `Faults` decides."""

import contextlib
import enum
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rpcbackends._protocol.frames import Kind
from rpcbackends._scheduling.threads import start_thread
from rpcbackends.transports.base import Connection, Frame

# How long a reordered frame waits for another to overtake it.
_REORDER_SECONDS = 0.02


class Action(enum.Enum):
    DROP = "dropped"
    DELAY = "delayed"
    DUPLICATE = "duplicated"
    REORDER = "reordered"
    HOLD = "held"


class Decision(NamedTuple):
    action: Action
    seconds: float = 0
    rule: object = None


class Rules(NamedTuple):
    """What a connection asks of the rules."""

    is_idle: Callable[[], bool]
    is_cut_off: Callable[[str], bool]
    decision: Callable[[Kind | None, str], Decision | None]
    is_in_force: Callable[[object], bool]


class _LateFrame(NamedTuple):
    due: float
    order: int
    frame: Frame


class FaultyConnection(Connection):
    """Applies the rules to each frame sent, and changes nothing while none is in force.

    Delayed, held and reordered frames are copied, and a thread sends them when due.
    """

    def __init__(self, inner: Connection, peer: str, rules: Rules) -> None:
        self.is_closed = False
        self.resumable = inner.resumable
        self.detects_silence = inner.detects_silence
        self._inner = inner
        self._peer = peer
        self._rules = rules
        # The inner connection takes one sender at a time, and we may have two.
        self._sending = threading.Lock()
        self._changed = threading.Condition()
        self._late: list[_LateFrame] = []
        self._order = itertools.count()
        self._held: list[tuple[object, Frame]] = []
        self._overtakable: _LateFrame | None = None
        self._late_sender: threading.Thread | None = None

    def send(self, frames: Sequence[Frame]) -> None:
        if not self._rules.is_idle():
            with self._changed:
                frames = [sent for frame in frames for sent in self._apply(frame)]
        if frames:
            with self._sending:
                self._inner.send(frames)

    def try_send(self, frame: Frame) -> bool:
        if not (self._rules.is_idle() and self._sending.acquire(blocking=False)):
            return False
        try:
            return self._inner.try_send(frame)
        finally:
            self._sending.release()

    def receive(self) -> Sequence[Frame]:
        while True:
            frames = self._inner.receive()
            if not self._rules.is_cut_off(self._peer):
                return frames

    def descriptor(self) -> int | None:
        return self._inner.descriptor()

    def has_unread(self) -> bool:
        return self._inner.has_unread()

    def allocate_shared(self, size: int) -> memoryview | None:
        return self._inner.allocate_shared(size)

    def common_allocator(self) -> Callable[[int], memoryview | None] | None:
        return self._inner.common_allocator()

    def is_shared(self, buffer: memoryview) -> bool:
        return self._inner.is_shared(buffer)

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._late.clear()
            self._held.clear()
            self._overtakable = None
            self._changed.notify()
        self._inner.close()

    def release_held(self) -> None:
        """Send the frames of the rules that have ended."""
        with self._changed:
            held, self._held = self._held, []
            for rule, frame in held:
                if self._rules.is_in_force(rule):
                    self._held.append((rule, frame))
                else:
                    self._send_later(frame, 0)

    def _apply(self, frame: Frame) -> list[Frame]:
        """Return what to send now in place of `frame`."""
        decision = self._rules.decision(frame.kind, self._peer)
        if decision is None:
            return [frame, *self._take_overtaken()]
        match decision.action:
            case Action.DUPLICATE:
                return [frame, frame, *self._take_overtaken()]
            case Action.DELAY:
                self._send_later(self._copy(frame), decision.seconds)
            case Action.HOLD:
                self._held.append((decision.rule, self._copy(frame)))
            case Action.REORDER:
                if overtaken := self._take_overtaken():
                    return [frame, *overtaken]
                self._overtakable = self._send_later(
                    self._copy(frame), _REORDER_SECONDS
                )
        return []

    def _take_overtaken(self) -> list[Frame]:
        late, self._overtakable = self._overtakable, None
        if late is None or late not in self._late:
            return []
        self._late.remove(late)
        heapq.heapify(self._late)
        return [late.frame]

    def _send_later(self, frame: Frame, seconds: float) -> _LateFrame:
        late = _LateFrame(time.monotonic() + seconds, next(self._order), frame)
        heapq.heappush(self._late, late)
        self._changed.notify()
        if self._late_sender is None:
            self._late_sender = start_thread("faults", self._deliver)
        return late

    def _deliver(self) -> None:
        # The runtime learns of a broken connection from its own send or receive.
        with contextlib.suppress(OSError):
            while frame := self._next_due():
                if not self._rules.is_cut_off(self._peer):
                    with self._sending:
                        self._inner.send([frame])

    def _next_due(self) -> Frame | None:
        with self._changed:
            while not self.is_closed:
                remaining = self._late[0].due - time.monotonic() if self._late else None
                if remaining is not None and remaining <= 0:
                    return heapq.heappop(self._late).frame
                self._changed.wait(remaining)
        return None

    def _copy(self, frame: Frame) -> Frame:
        """Copy a frame, whose buffers the sender may reuse once a resend arrives."""
        return frame._replace(
            buffers=[
                buffer if self.is_shared(buffer) else memoryview(bytearray(buffer))
                for buffer in frame.buffers
            ]
        )
