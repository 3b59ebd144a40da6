"""Exactly-once delivery to one peer, over frames that may be lost or reordered.

A connection can break with frames in flight, and a backend may drop, repeat or reorder
them. A call must still run once. So the link numbers each frame and keeps it until the
peer acknowledges it, and the receiver delivers by number. The link outlives its
connections: a new one simply carries on.

One queue would make a small call wait behind a gigabyte of tensors. So there are two
lanes, each in order and with its own numbers:

- SMALL carries whole messages, and is always sent first.
- BULK carries large messages in chunks (see `chunks.py`), with a bounded number of
  bytes in flight. A small message can therefore overtake a large one.

Every frame acknowledges both lanes, so a reply usually makes an ACK frame needless.

Nothing is resent on a guess, since a slow peer would be sent its chunks twice. A sender
that hears no acknowledgement sends a probe, which says how many frames it has sent. The
receiver names the frames that it lacks, in answer to a probe and whenever it sees a
gap, and only those are sent again.
"""

import math
import struct
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgpack

from rpcbackends._protocol.chunks import CHUNK_BYTES, Assembler, split
from rpcbackends._protocol.frames import Frame, Kind, ProtocolError

SMALL, BULK = 0, 1
MOST_SMALL_BYTES = 64 << 10
BULK_WINDOW_BYTES = 3 * CHUNK_BYTES
_MOST_BATCH_BYTES = 96 << 10
_MOST_IN_FLIGHT = 1 << 16  # frames, in one lane
_MOST_MISSING = 4096  # frames named in one acknowledgement
_QUIET_FRAMES = 4  # with fewer in flight, a new frame does not wait for a batch
# A small message can refer to much shared memory. Acknowledge before the sender's
# backlog reaches the limits in `_group/peer.py`.
_ACKNOWLEDGE_SHARED_BYTES = 96 << 20

# kind, lane, sequence number, then the next number that the sender expects per lane
_PREFIX = struct.Struct("<BBQQQ")
_KINDS = {kind.value: kind for kind in Kind}
_ACK = Kind.ACK
_new_tuple = tuple.__new__  # skips a NamedTuple's Python-level constructor


class Message(NamedTuple):
    kind: Kind
    body: bytes | memoryview
    buffers: Sequence[memoryview]


# The kind, body and buffers of a message or chunk to send, and its size in bytes.
_Outgoing = tuple[Kind, bytes, Sequence[memoryview], int]


@dataclass(slots=True)
class _Lane:
    """Both directions of one numbered sequence of frames."""

    # Sending.
    window: float  # in bytes
    bytes_in_flight: int = 0
    waiting: deque[_Outgoing] = field(default_factory=deque)
    in_flight: deque[_Outgoing] = field(default_factory=deque)
    acknowledged: int = 0  # the number of in_flight[0]
    to_resend: dict[int, None] = field(default_factory=dict)  # an ordered set
    # Receiving.
    expected: int = 0  # the number of the next frame to deliver
    early: dict[int, Message] = field(default_factory=dict)  # came after a gap
    gaps_reported: int = 0  # up to this number

    def has_room(self) -> bool:
        return (
            self.bytes_in_flight < self.window and len(self.in_flight) < _MOST_IN_FLIGHT
        )


class Link:
    """This worker's end of the link to one peer: messages in, frames out, and back.

    It has no I/O, clock or lock. `RemotePeer` calls it under the peer's lock, sends the
    frames that it returns, and calls `tick` now and then. Each message added is
    returned exactly once by the other end's `receive`, in the order of its lane.
    """

    def __init__(self) -> None:
        self._small, self._bulk = _Lane(math.inf), _Lane(BULK_WINDOW_BYTES)
        self._lanes = self._small, self._bulk
        self._unacknowledged_bytes = 0  # received in large messages
        self._assembler = Assembler()
        self._missing: tuple[list[int], list[int]] = ([], [])  # to report, by lane
        self._must_acknowledge = self._must_probe = False
        self._oldest_at_tick: tuple[int | None, ...] = (None, None)
        self.backlog = 0  # bytes that the peer has not acknowledged

    def is_drained(self) -> bool:
        """Say whether the peer has acknowledged everything that was added."""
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
        """Queue again the frame that `add_small` or `add_bulk` has just returned."""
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
        return self._next_frame(BULK) if was_drained and len(entries) == 1 else None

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
        while size < _MOST_BATCH_BYTES and (frame := self._next_frame(SMALL)):
            frames.append(frame)
            size += len(frame.header) + sum(map(len, frame.buffers))
        if frame := self._next_frame(BULK):
            frames.append(frame)
        if self._must_acknowledge:
            frames.append(self._acknowledgement())
        return frames

    def _next_frame(self, index: int) -> Frame | None:
        """Return a lane's next frame: one to resend, or else a new one that fits."""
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
        """Return an ACK frame. With the counts of frames sent, it is a probe."""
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
                    self._free_acknowledged(small, got_small)
                if got_bulk > bulk.acknowledged:
                    self._free_acknowledged(bulk, got_bulk)
                kind, body = _KINDS[code], header[_PREFIX.size :]
                if kind is _ACK:
                    self._on_acknowledgement(body)
                    continue
                message = _new_tuple(Message, (kind, body, buffers))
                if index == SMALL and number == small.expected and not small.early:
                    small.expected += 1
                    messages.append(message)
                    if buffers:
                        self._acknowledge_after(message, _ACKNOWLEDGE_SHARED_BYTES)
                else:
                    self._receive_in_order(index, number, message, messages)
        except (struct.error, LookupError, ValueError, TypeError) as error:
            raise ProtocolError(f"a frame is malformed: {error!r}") from error
        return messages

    def _free_acknowledged(self, lane: _Lane, upto: int) -> None:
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

    def _receive_in_order(
        self, index: int, number: int, message: Message, due: list[Message]
    ) -> None:
        """Store a frame, and add to `due` each message that no gap now holds back."""
        lane = self._lanes[index]
        if number < lane.expected:
            return
        if number > lane.expected:
            self._report_gaps(index, max(lane.expected, lane.gaps_reported), number)
            lane.gaps_reported = max(lane.gaps_reported, number + 1)
        lane.early[number] = message
        while (ready := lane.early.pop(lane.expected, None)) is not None:
            lane.expected += 1
            if index == SMALL:
                due.append(ready)
                continue
            whole = self._assembler.add(*ready)
            if whole is not None:
                due.append(Message(*whole))
            # Acknowledgements move the window, so at most a chunk may await a reply.
            self._acknowledge_after(ready, CHUNK_BYTES)

    def _acknowledge_after(self, message: Message, most: int) -> None:
        """Count a message's bytes, and acknowledge each time they reach `most`."""
        self._unacknowledged_bytes += len(message.body) + sum(map(len, message.buffers))
        if self._unacknowledged_bytes >= most:
            self._must_acknowledge, self._unacknowledged_bytes = True, 0

    def _report_gaps(self, index: int, start: int, end: int) -> None:
        lane, missing = self._lanes[index], self._missing[index]
        if end - lane.expected > _MOST_IN_FLIGHT:
            raise ProtocolError("a frame is numbered beyond the window")
        missing += (number for number in range(start, end) if number not in lane.early)
        del missing[_MOST_MISSING:]
        self._must_acknowledge = True
