"""Exactly-once delivery to one peer, over frames that may be lost or reordered.

This is a state machine with no I/O, clock or lock. There are two lanes, each in
order: small messages go whole in the first, and large ones in chunks in the second,
which has a window and always yields to the first.

Nothing is resent on a guess, since a slow peer would be sent its chunks twice. A
sender that hears no acknowledgement sends a probe; the receiver names what it
lacks, then and whenever it sees a gap.
"""

import collections
import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgpack

from rpcbackends._protocol.chunks import CHUNK_BYTES, Assembler, split
from rpcbackends._protocol.frames import Frame, Kind, ProtocolError

SMALL, BULK = 0, 1
MOST_SMALL_BYTES = 64 << 10
BULK_WINDOW_BYTES = 3 * CHUNK_BYTES
_MOST_BATCH_BYTES = 96 << 10
_MOST_AHEAD = 1 << 16  # frames in flight in a lane
_MOST_MISSING = 4096  # named in one acknowledgement
_QUIET_FRAMES = 4
_MOST_UNREPORTED_BYTES = 96 << 20  # in shared memory; less than holds a sender back

# kind, lane, sequence number, then the next number that the sender expects per lane
_PREFIX = struct.Struct("<BBQQQ")
_KINDS = {kind.value: kind for kind in Kind}
_ACK = Kind.ACK
_new_tuple = tuple.__new__


class Message(NamedTuple):
    kind: Kind
    body: bytes | memoryview
    buffers: Sequence[memoryview]


# A message or a chunk, and its size in bytes.
_Entry = tuple[Kind, bytes, Sequence[memoryview], int]


class _Lane:
    __slots__ = (
        "acknowledged",
        "bytes_in_flight",
        "early",
        "expected",
        "in_flight",
        "noticed",
        "to_resend",
        "waiting",
        "window",
    )

    def __init__(self, window: float) -> None:
        self.window = window  # in bytes
        self.bytes_in_flight = 0
        self.waiting: collections.deque[_Entry] = collections.deque()
        self.in_flight: collections.deque[_Entry] = collections.deque()
        self.acknowledged = 0  # the number of in_flight[0]
        self.to_resend: dict[int, None] = {}  # an ordered set
        self.expected = 0
        self.early: dict[int, Message] = {}
        self.noticed = 0  # gaps below this number have been reported

    def has_room(self) -> bool:
        return self.bytes_in_flight < self.window and len(self.in_flight) < _MOST_AHEAD


class Link:
    def __init__(self) -> None:
        self._small, self._bulk = _Lane(math.inf), _Lane(BULK_WINDOW_BYTES)
        self._lanes = self._small, self._bulk
        self._unreported_bytes = 0  # of large data, since the last acknowledgement
        self._assembler = Assembler()
        self._missing: tuple[list[int], list[int]] = ([], [])
        self._must_acknowledge = self._must_probe = False
        self._oldest_at_tick: tuple[int | None, ...] = (None, None)
        self.backlog = 0  # bytes that the peer has not acknowledged

    def is_drained(self) -> bool:
        small = self._small
        return not (small.waiting or small.in_flight) and self.is_bulk_drained()

    def is_bulk_drained(self) -> bool:
        return not (self._bulk.waiting or self._bulk.in_flight)

    def add_small(
        self, kind: Kind, body: bytes, buffers: Sequence[memoryview], size: int
    ) -> Frame | None:
        """Queue a message. On a quiet link, return its frame to be sent right away.

        A busy link keeps it, so that it leaves in a batch.
        """
        lane = self._small
        self.backlog += size
        in_flight = lane.in_flight
        if lane.waiting or lane.to_resend or len(in_flight) >= _QUIET_FRAMES:
            lane.waiting.append((kind, body, buffers, size))
            return None
        number = lane.acknowledged + len(in_flight)
        in_flight.append((kind, body, buffers, size))
        lane.bytes_in_flight += size
        prefix = _PREFIX.pack(kind, SMALL, number, lane.expected, self._bulk.expected)
        return _new_tuple(Frame, (prefix + body, buffers, kind))

    def not_sent(self, small: bool = True) -> None:
        """The frame that `add_small` or `add_bulk` has just returned was not sent."""
        lane = self._small if small else self._bulk
        lane.to_resend[lane.acknowledged + len(lane.in_flight) - 1] = None

    def add_bulk(
        self, kind: Kind, body: bytes, buffers: Sequence[memoryview]
    ) -> Frame | None:
        """Like `add_small`, but only a message of one chunk can go right away."""
        was_drained, entries = self.is_bulk_drained(), []
        for head, pieces in split(body, buffers):
            entries.append((kind, head, pieces, len(head) + sum(map(len, pieces))))
            kind = Kind.CHUNK
        self._bulk.waiting.extend(entries)
        self.backlog += sum(entry[3] for entry in entries)
        return self._next(BULK) if was_drained and len(entries) == 1 else None

    def has_frames(self) -> bool:
        small, bulk = self._lanes
        return bool(
            self._must_acknowledge
            or small.to_resend
            or bulk.to_resend
            or (small.waiting and small.has_room())
            or (bulk.waiting and bulk.has_room())
        )

    def take_frames(self) -> list[Frame]:
        """Return the next batch to send: small messages, and at most one chunk."""
        frames, size = [], 0
        while size < _MOST_BATCH_BYTES and (frame := self._next(SMALL)):
            frames.append(frame)
            size += len(frame.header) + sum(map(len, frame.buffers))
        if frame := self._next(BULK):
            frames.append(frame)
        if self._must_acknowledge:
            frames.append(self._acknowledgement())
        return frames

    def _next(self, index: int) -> Frame | None:
        lane = self._lanes[index]
        while lane.to_resend:
            number = next(iter(lane.to_resend))
            del lane.to_resend[number]
            if number >= lane.acknowledged:
                entry = lane.in_flight[number - lane.acknowledged]
                break
        else:
            if not lane.waiting or not lane.has_room():
                return None
            number = lane.acknowledged + len(lane.in_flight)
            entry = lane.waiting.popleft()
            lane.in_flight.append(entry)
            lane.bytes_in_flight += entry[3]
        kind, body, buffers, _ = entry
        expected = self._small.expected, self._bulk.expected
        prefix = _PREFIX.pack(kind, index, number, *expected)
        return _new_tuple(Frame, (prefix + body, buffers, kind))

    def _acknowledgement(self) -> Frame:
        sent = None
        if self._must_probe:
            sent = [lane.acknowledged + len(lane.in_flight) for lane in self._lanes]
        body = msgpack.packb((sent, self._missing))
        self._missing = ([], [])
        self._must_acknowledge = self._must_probe = False
        prefix = _PREFIX.pack(_ACK, 0, 0, self._small.expected, self._bulk.expected)
        return Frame(prefix + body, (), _ACK)

    def probe(self) -> None:
        """Ask the peer to acknowledge, and to name what it lacks."""
        self._must_acknowledge = self._must_probe = True

    def tick(self) -> bool:
        """Probe, and say so, if a frame has gone unacknowledged since the last tick."""
        before = self._oldest_at_tick
        self._oldest_at_tick = now = tuple(
            lane.acknowledged if lane.in_flight else None for lane in self._lanes
        )
        stuck = any(a is not None and a == b for a, b in zip(before, now, strict=True))
        if stuck:
            self.probe()
        return stuck

    def receive(self, frames: Iterable[Frame]) -> list[Message]:
        """Take in frames, and return the messages that are now due, in order."""
        messages: list[Message] = []
        small, bulk = self._lanes
        try:
            for header, buffers, _ in frames:
                code, index, number, got_small, got_bulk = _PREFIX.unpack_from(header)
                if got_small > small.acknowledged:
                    self._release(small, got_small)
                if got_bulk > bulk.acknowledged:
                    self._release(bulk, got_bulk)
                kind, body = _KINDS[code], header[_PREFIX.size :]
                if kind is _ACK:
                    self._on_acknowledgement(body)
                    continue
                message = _new_tuple(Message, (kind, body, buffers))
                if index == SMALL and number == small.expected and not small.early:
                    small.expected += 1
                    messages.append(message)
                    if buffers:
                        self._count_unreported(message, _MOST_UNREPORTED_BYTES)
                else:
                    self._on_any_frame(index, number, message, messages)
        except (struct.error, LookupError, ValueError, TypeError) as error:
            raise ProtocolError(f"a frame is malformed: {error!r}") from error
        return messages

    def _release(self, lane: _Lane, upto: int) -> None:
        if upto > lane.acknowledged + len(lane.in_flight):
            raise ProtocolError("a frame acknowledges what was never sent")
        while lane.acknowledged < upto:
            size = lane.in_flight.popleft()[3]
            self.backlog -= size
            lane.bytes_in_flight -= size
            lane.acknowledged += 1

    def _on_acknowledgement(self, body: bytes) -> None:
        sent, missing = msgpack.unpackb(body)
        for lane, numbers in zip(self._lanes, missing, strict=True):
            end = lane.acknowledged + len(lane.in_flight)
            lane.to_resend.update(
                dict.fromkeys(n for n in numbers if type(n) is int and n < end)
            )
        if sent is not None:
            for index, lane in enumerate(self._lanes):
                self._missing[index].clear()
                self._report_gaps(index, lane.expected, sent[index])

    def _on_any_frame(
        self, index: int, number: int, message: Message, due: list[Message]
    ) -> None:
        lane = self._lanes[index]
        if number < lane.expected:
            return
        if number > lane.expected:
            self._report_gaps(index, max(lane.expected, lane.noticed), number)
            lane.noticed = max(lane.noticed, number + 1)
        lane.early[number] = message
        while (ready := lane.early.pop(lane.expected, None)) is not None:
            lane.expected += 1
            if index == SMALL:
                due.append(ready)
                continue
            whole = self._assembler.add(*ready)
            if whole is not None:
                due.append(Message(*whole))
            # The window moves on acknowledgements. A few can wait to ride on a reply.
            self._count_unreported(ready, CHUNK_BYTES)

    def _count_unreported(self, message: Message, most: int) -> None:
        self._unreported_bytes += len(message.body) + sum(map(len, message.buffers))
        if self._unreported_bytes >= most:
            self._must_acknowledge, self._unreported_bytes = True, 0

    def _report_gaps(self, index: int, start: int, end: int) -> None:
        lane, missing = self._lanes[index], self._missing[index]
        if end - lane.expected > _MOST_AHEAD:
            raise ProtocolError("a frame is numbered beyond the window")
        missing += (number for number in range(start, end) if number not in lane.early)
        del missing[_MOST_MISSING:]
        self._must_acknowledge = True
