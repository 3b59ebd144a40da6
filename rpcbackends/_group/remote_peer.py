"""Another worker, as a `Link` that is driven over a connection.

`Link` decides what to send and what has arrived. This module adds the threads, the
clock and the connection, with three aims:

- `send` never blocks, however slow the peer. It queues the message in the link. If the
  link is quiet and the connection takes the frame at once, the sending thread writes
  it, which saves a hand-off. Otherwise the writer does, in batches.
- A broken connection loses nothing. The reader gets a new one from the connector, and a
  probe makes the peer name the frames that it lacks.
- A loss is reported once, after the peer's last message. Any thread may call `end`, but
  that only closes the connection. The reader, on its way out, tells the group.

The reader and the writer are threads of the peer's own, or tasks on the group's
`IoThreads`. Where a thread would wait, a task returns and is run again later.
"""

import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol, cast

from rpcbackends._group.io_threads import IoThreads
from rpcbackends._group.peer import ALWAYS_ALLOWED_BYTES, Deliver, Limits, Peer
from rpcbackends._protocol.chunks import MOST_PIECES
from rpcbackends._protocol.frames import Kind, ProtocolError
from rpcbackends._protocol.link import MOST_SMALL_BYTES, Link
from rpcbackends._protocol.members import Member
from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.threads import start_thread
from rpcbackends._scheduling.timers import Timers
from rpcbackends._scheduling.waiting import Notifier
from rpcbackends._wire.buffers import pool
from rpcbackends.observe import PeerMetrics
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports import Connection, Frame

logger = RuntimeLogger(__name__)

# Seconds between looks at a link that has unacknowledged frames.
_FIRST_TICK, _FIRST_TICK_IF_RELIABLE, _SLOWEST_TICK = 0.015, 0.2, 0.5
_PEERS_AT_FULL_PACE, _MOST_STRETCH = 4, 8
_SILENCE_CHECKS = 8  # in one silence timeout
_FLUSH_SECONDS = 2.0

# Returns a new connection in place of a broken one, or raises `OSError`.
Reconnect = Callable[["RemotePeer"], Connection]


class PeerOwner(Protocol):
    """What a remote peer needs from the `Group`, which imports this module."""

    timers: Timers
    deliver: Deliver
    changed: Notifier
    live: dict[int, "RemotePeer"]

    def shared_io(self) -> IoThreads | None: ...

    def forget(self, peer: "RemotePeer") -> None:
        """Report that the peer is gone, and that no more of its messages will come."""


class RemotePeer(Peer):
    """Sends messages to one other worker, and delivers that worker's messages.

    Any thread may send. Messages wait in the link until `start` gives it a connection.
    Each arrives exactly once, unless the peer is lost first; `why_lost` is then set,
    and `send` raises. The reader delivers one message at a time, outside the lock.

    The lock guards the link and the choice of connection. It is never held across I/O
    that can block.
    """

    _reconnect: Reconnect  # from `start`

    def __init__(self, member: Member, group: PeerOwner) -> None:
        super().__init__(member)
        self.address = ""
        self.has_joined = False  # it is or was live, and not just heard of
        self.is_linked = False  # it has a connection, or one is being made
        self._group = group
        self._lock = threading.Lock()
        self._link = Link()

        self._connection: Connection | None = None  # None while there is none to use
        self._handshaking: Connection | None = None  # the next one, being dialled
        self._dial: Callable[[RemotePeer], None] | None = None
        self._connection_label = ""
        self._reconnections = 0

        self._io: IoThreads | None = None  # None if it has threads of its own
        self._threads: list[threading.Thread] = []
        self._reader_done: threading.Event | None = None  # None until one has started
        self._writer_needed = threading.Condition(self._lock)
        self._is_writer_idle = False  # so `_wake_writer` has something to do
        self._is_writing = False  # the writer is in `send`, outside the lock

        self._is_tick_pending = False
        self._has_heard = True  # since the last check for silence

        self._is_delivering = False
        self._is_drain_awaited = self._is_delivery_awaited = False  # by a shutdown

        self._why_dropped: str | None = None  # by the roster; it becomes `why_lost`
        self._is_flushing = False  # it ends as soon as its link has drained

    # Connecting.

    def start(
        self,
        connection: Connection,
        early_frames: Sequence[Frame],
        *,
        address: str,
        label: str,
        reconnect: Reconnect,
        silence_timeout: float | None,
    ) -> None:
        """Begin to read and write. `early_frames` came with the handshake."""
        self.address, self._connection_label = address, label
        read = functools.partial(self._read, connection, early_frames)
        try:
            io = None if connection.descriptor() is None else self._group.shared_io()
            with self._lock:
                if self.why_lost is None:
                    self._connection, self._handshaking = connection, None
                    self._reconnect, self._io = reconnect, io
                    finished = threading.Event()
                    if io is None:
                        self._start_thread("write", self._write)
                        self._start_thread("read", read)
                    else:
                        io.submit(self._write)
                        io.submit(read)
                    self._reader_done = finished
        except (RuntimeError, MemoryError, OSError) as error:
            self.end(f"this worker could not start a thread for it ({error})")
        if self.why_lost is not None:
            connection.close()
        elif silence_timeout not in (None, math.inf) and not connection.detects_silence:
            self._check_silence(silence_timeout, 0)

    def dial_on_first_use(
        self, address: str, dial: Callable[["RemotePeer"], None]
    ) -> None:
        """Have `dial` run on a thread of its own, if a message comes before `start`."""
        with self._lock:
            self.address, self._dial = address, dial
            is_used = not self._link.is_drained()
        if is_used:
            self._begin_dialling()

    def _begin_dialling(self) -> None:
        with self._lock:
            dial = self._dial
            if dial is None or self.is_linked or self.why_lost is not None:
                return
            try:
                self._start_thread("dial", functools.partial(dial, self))
            except (RuntimeError, MemoryError):
                self._group.timers.call_later(_SLOWEST_TICK, self._begin_dialling)
            else:
                self.is_linked = True

    # Sending, on any thread.

    @shielded
    def allocate(self, size: int) -> memoryview:
        connection = self._connection
        shared = connection.allocate_shared(size) if connection else None
        return pool.allocate(size) if shared is None else shared

    def common_allocator(self) -> Callable[[int], memoryview | None] | None:
        connection = self._connection
        return connection.common_allocator() if connection else None

    def is_small(self, body: bytes, buffers: Sequence[memoryview]) -> bool:
        """Say whether a message fits the small lane. Shared memory does not count."""
        size = len(body)
        if buffers:
            if len(buffers) > MOST_PIECES:
                return False
            connection = self._connection
            for buffer in buffers:
                if connection is None or not connection.is_shared(buffer):
                    size += len(buffer)
        return size <= MOST_SMALL_BYTES

    def is_drained(self, *, bulk_only: bool = False) -> bool:
        """Say whether all was acknowledged. If not, progress notifies the group."""
        with self._lock:
            link = self._link
            drained = link.is_bulk_drained() if bulk_only else link.is_drained()
            if not (drained or self._is_drain_awaited):
                self._is_drain_awaited = True
                self._probe()
            return drained or self.why_lost is not None

    def is_delivering(self) -> bool:
        """Say whether a message may have been acknowledged but not yet handled.

        If so, the group is notified when the reader has finished with it.
        """
        self._is_delivery_awaited = True
        return self._is_delivering and self.why_lost is None

    def has_room(self, limits: Limits) -> bool:
        own = self._link.backlog
        if own <= ALWAYS_ALLOWED_BYTES:
            return True
        peers = list(self._group.live.values())
        others = sum(peer._link.backlog for peer in peers if peer is not self)
        return own <= limits.own and others <= limits.others

    def send(
        self, kind: Kind, body: bytes, buffers: Sequence[memoryview], small: bool
    ) -> None:
        size = len(body) + sum(map(len, buffers)) if buffers else len(body)
        with self._lock:
            if self.why_lost is not None:
                raise self.lost_error()
            self.bytes_sent += size
            if not self._is_tick_pending:
                self._tick_after(self._first_tick())
            link = self._link
            if small:
                frame = link.add_small(kind, body, buffers, size)
            else:
                frame = link.add_bulk(kind, body, buffers)
            self.is_behind = link.backlog > ALWAYS_ALLOWED_BYTES
            if frame is not None:
                connection = None if self._is_writing else self._connection
                try:
                    if connection and connection.try_send(frame):
                        return
                except Exception:
                    pass  # the writer meets the same error, and deals with it
                link.not_sent(small)
            self._wake_writer()
        if not self.is_linked:
            self._begin_dialling()

    # Ending.

    @shielded
    def end(self, why: str) -> None:
        """Give the peer up, without waiting. Only the first call has any effect."""
        with self._lock:
            if self.why_lost is not None:
                return
            self.why_lost = self._why_dropped or why
            self._link = Link()  # frees what was waiting to be sent
            self._writer_needed.notify()
        self.credits.close()
        self.break_connection()
        self.close_on_end(self._handshaking)
        if self._reader_done is None:
            self._group.forget(self)  # there is no reader to do so
        self._on_more_room()

    def note_dropped(self, why: str) -> None:
        """Make this the reason for the loss, even if the peer hangs up first."""
        self._why_dropped = why

    @shielded
    def end_after_flush(self, why: str) -> None:
        """End once the peer has acknowledged everything, or after a short while."""
        with self._lock:
            if self._connection is not None and not self._link.is_drained():
                self._is_flushing = True
                self._probe()
                self._group.timers.call_later(_FLUSH_SECONDS, lambda: self.end(why))
                return
        self.end(why)

    def reject(self, error: Exception) -> None:
        logger.error("closing the connection to %s: %s", self.member.name, error)
        self.end(f"it sent bad data ({error})")

    def break_connection(self) -> None:
        """Close the connection. The reader then reconnects, unless the peer is lost."""
        if (connection := self._connection) is not None:
            connection.close()

    def close_on_end(self, connection: Connection | None) -> None:
        """Have `end` close a connection that is being dialled for this peer."""
        self._handshaking = connection
        if connection is not None and self.why_lost is not None:
            connection.close()

    def metrics(self) -> PeerMetrics:
        moved = self.bytes_sent, self.bytes_received, self._link.backlog
        name, label = self.member.name, self._connection_label
        return PeerMetrics(name, label, *moved, self._reconnections)

    def is_running(self) -> bool:
        if self.why_lost is None:
            return True
        is_reading = self._reader_done is not None and not self._reader_done.is_set()
        return is_reading or any(thread.is_alive() for thread in self._threads)

    def join(self, timeout: float) -> None:
        """Wait for the reader and the peer's threads to end."""
        deadline = time.monotonic() + timeout
        if self._io is not None and self._reader_done is not None:
            self._reader_done.wait(timeout)
        for thread in list(self._threads):
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _start_thread(self, role: str, job: Callable[[], None]) -> None:
        thread = start_thread(f"{role}-{self.member.name}", job)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    # The writer.

    def _wake_writer(self) -> None:
        if self._is_writer_idle:
            self._is_writer_idle = False
            if self._io is None:
                self._writer_needed.notify()
            else:
                self._io.submit(self._write)

    def _write(self) -> None:
        try:
            while self._write_batch():
                pass
        except Exception as error:
            self._end_for_own_error("sending to", error)

    def _write_batch(self) -> bool:
        """Send one batch, and say whether this writer should go on."""
        with self._lock:
            self._is_writing = False
            while self.why_lost is None and not (
                self._connection and self._link.has_frames()
            ):
                self._is_writer_idle = True
                if self._io is not None:
                    return False
                self._writer_needed.wait()
            connection = self._connection
            if self.why_lost is not None or connection is None:
                return False
            self._is_writing = True
            frames = self._link.take_frames()
        try:
            if frames:
                connection.send(frames)
        except OSError as error:
            logger.debug("cannot send to %s: %s", self.member.name, error)
            connection.close()  # the reader then reconnects, or ends the peer
        return True

    def _end_for_own_error(self, doing: str, error: Exception) -> None:
        logger.failure(f"{doing} {self.member.name} failed in this worker", error)
        self.end(f"{doing} it failed in this worker, with {error!r}")

    # The reader.

    def _read(
        self, connection: Connection, frames: Sequence[Frame] | None = None
    ) -> None:
        self._run_reader(functools.partial(self._read_from, connection, frames))

    def _run_reader(self, reading: Callable[[], bool]) -> None:
        """Call `reading`. Unless it has handed the job on, the peer is then lost."""
        try:
            if reading():
                return
        except ProtocolError as error:
            self.reject(error)
        except OSError as error:
            self.end(f"its connection ended ({error})")
        except Exception as error:
            self._end_for_own_error("reading from", error)
        self.break_connection()
        with self._lock:
            self._connection, finished = None, self._reader_done
        try:
            self._group.forget(self)
        finally:
            if finished is not None:
                finished.set()

    def _read_from(
        self, connection: Connection, frames: Sequence[Frame] | None
    ) -> bool:
        """Read until the peer is lost (False), or another task is to go on (True)."""
        io = self._io
        while self.why_lost is None:
            try:
                self._deliver(connection.receive() if frames is None else frames)
                frames = None
            except ProtocolError:
                raise
            except OSError as error:
                is_ending = self.why_lost is not None or self._why_dropped is not None
                if is_ending or not connection.resumable:
                    raise
                logger.info("reconnecting to %s: %s", self.member.name, error)
                if io is not None:
                    self._reconnect_on_own_thread(connection, io)
                    return True
                connection = self._replace_connection(connection)
                continue
            if io is not None and self.why_lost is None and not connection.has_unread():
                read = functools.partial(self._read, connection)
                io.when_readable(cast(int, connection.descriptor()), read)
                return True
        return False

    def _reconnect_on_own_thread(self, broken: Connection, io: IoThreads) -> None:
        """Keep the shared threads free: a cut may break many connections at once."""

        def reconnect() -> None:
            self._run_reader(
                lambda: self._read_from(self._replace_connection(broken), ())
            )

        try:
            with self._lock:
                self._start_thread("dial", reconnect)
        except (RuntimeError, MemoryError):
            io.submit(reconnect)

    def _replace_connection(self, broken: Connection) -> Connection:
        with self._lock:
            self._connection = None
        broken.close()
        connection = self._reconnect(self)
        with self._lock:
            self._connection, self._handshaking = connection, None
            self._reconnections += 1
            self._probe()
        logger.info("reconnected to %s", self.member.name)
        return connection

    def _deliver(self, frames: Sequence[Frame]) -> None:
        """Give frames to the link, and the completed messages to the router."""
        with self._lock:
            if self.why_lost is not None:
                return
            link = self._link
            backlog = link.backlog
            messages = link.receive(frames)
            self._has_heard = self._is_delivering = True
            if self._is_writer_idle and link.has_frames():
                self._wake_writer()
            if has_more_room := self.is_behind and link.backlog < backlog:
                self.is_behind = link.backlog > ALWAYS_ALLOWED_BYTES
            if is_awaited := self._is_drain_awaited and link.backlog < backlog:
                self._is_drain_awaited = False
        deliver = self._group.deliver
        for kind, body, buffers in messages:
            deliver(self, kind, body, buffers)
        self._is_delivering = False
        if is_awaited or self._is_delivery_awaited:
            self._is_delivery_awaited = False
            self._group.changed.notify()
        if has_more_room:
            self._on_more_room()
        if self._is_flushing and link.is_drained():
            self.end("it was dropped from the group")

    # Probing a link that is stuck or silent. `_tick` and `_check_silence` are timers.

    def _probe(self) -> None:
        self._link.probe()
        self._wake_writer()

    def _first_tick(self) -> float:
        is_reliable = (connection := self._connection) and connection.is_reliable
        return _FIRST_TICK_IF_RELIABLE if is_reliable else _FIRST_TICK

    def _tick_after(self, delay: float) -> None:
        # Slower in a large group, where probes would add to the load that delays acks.
        group = self._group
        stretch = min(max(len(group.live) / _PEERS_AT_FULL_PACE, 1), _MOST_STRETCH)
        group.timers.call_later(delay * stretch, lambda: self._tick(delay))
        self._is_tick_pending = True

    def _tick(self, delay: float) -> None:
        """Probe if the link is stuck, and look again until it has drained."""
        with self._lock:
            self._is_tick_pending = False
            if self.why_lost is None and not self._link.is_drained():
                stuck = self._link.tick()
                if self._link.has_frames():
                    self._wake_writer()
                self._tick_after(
                    min(delay * 1.5, _SLOWEST_TICK) if stuck else self._first_tick()
                )

    def _check_silence(self, timeout: float, misses: int) -> None:
        """Probe a connection that cannot tell by itself that its peer is silent."""
        # Checks are counted, not seconds: if we stall, that is not the peer's silence.
        with self._lock:
            if self.why_lost is not None:
                return
            misses = 0 if self._has_heard else misses + 1
            self._has_heard = False
            self._probe()
        if misses >= _SILENCE_CHECKS:
            self.end(f"it was silent for {timeout:g} s")
        else:
            self._group.timers.call_later(
                timeout / _SILENCE_CHECKS, lambda: self._check_silence(timeout, misses)
            )
