"""Another process, as a `Link` that is driven over a connection."""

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
from rpcbackends._scheduling.timers import Timers
from rpcbackends._scheduling.waiting import Notifier
from rpcbackends._wire.buffers import pool
from rpcbackends.observe import PeerMetrics
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports import Connection, Frame

logger = RuntimeLogger(__name__)

_FIRST_TICK, _UNHURRIED_TICK, _SLOWEST_TICK = 0.015, 0.2, 0.5
_PEERS_AT_FULL_PACE, _MOST_STRETCH = 4, 8
_SILENCE_CHECKS = 8
_PARTING_SECONDS = 2.0

# Returns a new connection in place of a broken one, or raises `OSError`.
Restore = Callable[["RemotePeer"], Connection]


class PeerHost(Protocol):
    """What a remote peer needs from the group that holds it."""

    timers: Timers
    deliver: Deliver
    changed: Notifier
    live: dict[int, "RemotePeer"]

    def shared_io(self) -> IoThreads | None: ...

    def forget(self, peer: "RemotePeer") -> None:
        """The peer is gone, and nothing more of its will be delivered."""


class RemotePeer(Peer):
    """Messages wait in its link until `start` gives it a connection.

    It reads and writes on two threads of its own, or on those that the group shares.
    """

    _restore: Restore

    def __init__(self, member: Member, host: PeerHost) -> None:
        super().__init__(member)
        self.address = self.connection_label = ""
        self.has_joined = self.is_linked = self.flush_before_end = False
        self.verdict: str | None = None  # why it was told that it is out
        self._why_parting: str | None = None
        self._on_first_use: Callable[[RemotePeer], None] | None = None
        self._reconnections = 0
        self._host = host
        self._link = Link()
        self._connection: Connection | None = None
        self._redialling: Connection | None = None
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._writer_asleep = self._writing = self._ticking = False
        self._is_drain_awaited = self._is_delivering = False
        self._is_delivery_awaited = False
        self._heard = True  # since the last check for silence
        self._io: IoThreads | None = None
        self._finished: threading.Event | None = None  # once it has begun to read
        self._threads: list[threading.Thread] = []

    def start(
        self,
        connection: Connection,
        early_frames: Sequence[Frame],
        restore: Restore,
        silence_timeout: float | None,
    ) -> None:
        read = functools.partial(self._read, connection, early_frames)
        try:
            io = None if connection.descriptor() is None else self._host.shared_io()
            with self._lock:
                if self.why_lost is None:
                    self._connection, self._redialling = connection, None
                    self._restore, self._io, finished = restore, io, threading.Event()
                    if io is None:
                        self._start_thread("write", self._write)
                        self._start_thread("read", read)
                    else:
                        io.submit(self._write)
                        io.submit(read)
                    self._finished = finished
        except (RuntimeError, MemoryError, OSError) as error:
            self.end(f"this worker could not start a thread for it ({error})")
        if self.why_lost is not None:
            connection.close()
        elif silence_timeout not in (None, math.inf) and not connection.detects_silence:
            self._check_silence(silence_timeout, 0)

    def dial_on_first_use(self, dial: Callable[["RemotePeer"], None]) -> None:
        """Have `dial` run on a thread of its own, if a message comes before `start`."""
        with self._lock:
            self._on_first_use = dial
            is_used = not self._link.is_drained()
        if is_used:
            self._begin_dialling()

    def _begin_dialling(self) -> None:
        with self._lock:
            dial = self._on_first_use
            if dial is None or self.is_linked or self.why_lost is not None:
                return
            try:
                self._start_thread("dial", functools.partial(dial, self))
            except (RuntimeError, MemoryError):
                self._host.timers.call_later(_SLOWEST_TICK, self._begin_dialling)
            else:
                self.is_linked = True

    @shielded
    def allocate(self, size: int) -> memoryview:
        connection = self._connection
        shared = connection.allocate_shared(size) if connection else None
        return pool.allocate(size) if shared is None else shared

    def common_allocator(self) -> Callable[[int], memoryview | None] | None:
        connection = self._connection
        return connection.common_allocator() if connection else None

    def is_small(self, body: bytes, buffers: Sequence[memoryview]) -> bool:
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
        """Say whether all was acknowledged. If not, the host will hear of progress."""
        with self._lock:
            link = self._link
            drained = link.is_bulk_drained() if bulk_only else link.is_drained()
            if not (drained or self._is_drain_awaited):
                self._is_drain_awaited = True
                link.probe()
                self._wake_writer()
            return drained or self.why_lost is not None

    def is_delivering(self) -> bool:
        """Say whether it may have acknowledged a message that nothing has seen yet.

        If so, the host will hear when that has changed.
        """
        self._is_delivery_awaited = True
        return self._is_delivering and self.why_lost is None

    def has_room(self, limits: Limits) -> bool:
        own = self._link.backlog
        if own <= ALWAYS_ALLOWED_BYTES:
            return True
        peers = list(self._host.live.values())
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
            if not self._ticking:
                self._tick_after(self._first_tick())
            link = self._link
            if small:
                frame = link.add_small(kind, body, buffers, size)
            else:
                frame = link.add_bulk(kind, body, buffers)
            self.is_behind = link.backlog > ALWAYS_ALLOWED_BYTES
            if frame is not None:
                connection = self._connection
                try:
                    if connection and not self._writing and connection.try_send(frame):
                        return
                except Exception:
                    pass  # the writer meets the same error, and deals with it
                link.not_sent(small)
            self._wake_writer()
        if not self.is_linked:
            self._begin_dialling()

    @shielded
    def end(self, why: str) -> None:
        """Give the peer up. Its reader, if it has one, then reports it to the host."""
        with self._lock:
            if self.why_lost is not None:
                return
            self.why_lost = self._why_parting or self.verdict or why
            self._link = Link()  # frees what was waiting to be sent
            self._work.notify()
        self.credits.close()
        self.break_connection()
        self.close_with_it(self._redialling)
        if self._finished is None:
            self._host.forget(self)
        self._on_more_room()

    @shielded
    def end_after_flush(self, why: str) -> None:
        with self._lock:
            self._why_parting = why
            is_owed = self.flush_before_end and not self._link.is_drained()
            if is_owed and self._connection is not None:
                self._link.probe()
                self._wake_writer()
                self._host.timers.call_later(_PARTING_SECONDS, lambda: self.end(why))
                return
        self.end(why)

    def reject(self, error: Exception) -> None:
        logger.error("closing the connection to %s: %s", self.member.name, error)
        self.end(f"it sent bad data ({error})")

    def break_connection(self) -> None:
        if (connection := self._connection) is not None:
            connection.close()

    def close_with_it(self, redialling: Connection | None) -> None:
        """Have `end` close a connection on which the reader awaits a handshake."""
        self._redialling = redialling
        if redialling is not None and self.why_lost is not None:
            redialling.close()

    def metrics(self) -> PeerMetrics:
        moved = self.bytes_sent, self.bytes_received, self._link.backlog
        name, label = self.member.name, self.connection_label
        return PeerMetrics(name, label, *moved, self._reconnections)

    def is_running(self) -> bool:
        if self.why_lost is None:
            return True
        is_reading = self._finished is not None and not self._finished.is_set()
        return is_reading or any(thread.is_alive() for thread in self._threads)

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        if self._io is not None and self._finished is not None:
            self._finished.wait(timeout)
        for thread in list(self._threads):
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _start_thread(self, role: str, job: Callable[[], None]) -> None:
        name = f"rpcbackends-{role}-{self.member.name}"
        thread = threading.Thread(target=job, name=name, daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _wake_writer(self) -> None:
        if self._writer_asleep:
            self._writer_asleep = False
            if self._io is None:
                self._work.notify()
            else:
                self._io.submit(self._write)

    def _write(self) -> None:
        try:
            while self._write_batch():
                pass
        except Exception as error:
            self._fail_here("sending to", error)

    def _write_batch(self) -> bool:
        with self._lock:
            self._writing = False
            while self.why_lost is None and not (
                self._connection and self._link.has_frames()
            ):
                self._writer_asleep = True
                if self._io is not None:
                    return False
                self._work.wait()
            connection = self._connection
            if self.why_lost is not None or connection is None:
                return False
            self._writing = True
            frames = self._link.take_frames()
        try:
            if frames:
                connection.send(frames)
        except OSError as error:
            logger.debug("cannot send to %s: %s", self.member.name, error)
            connection.close()  # the reader decides what follows
        return True

    def _fail_here(self, doing: str, error: Exception) -> None:
        logger.failure(f"{doing} {self.member.name} failed in this worker", error)
        self.end(f"{doing} it failed in this worker, with {error!r}")

    def _read(
        self, connection: Connection, frames: Sequence[Frame] | None = None
    ) -> None:
        """Read until the peer is lost, or until another thread is to go on."""
        self._go_on(functools.partial(self._read_from, connection, frames))

    def _go_on(self, reading: Callable[[], bool]) -> None:
        try:
            if reading():
                return
        except ProtocolError as error:
            self.reject(error)
        except OSError as error:
            self.end(f"its connection ended ({error})")
        except Exception as error:
            self._fail_here("reading from", error)
        self.break_connection()
        with self._lock:
            self._connection, finished = None, self._finished
        try:
            self._host.forget(self)
        finally:
            if finished is not None:
                finished.set()

    def _read_from(
        self, connection: Connection, frames: Sequence[Frame] | None
    ) -> bool:
        io = self._io
        while self.why_lost is None:
            try:
                self._take_in(connection.receive() if frames is None else frames)
                frames = None
            except ProtocolError:
                raise
            except OSError as error:
                is_ending = self.why_lost is not None or self._why_parting is not None
                if is_ending or not connection.resumable:
                    raise
                logger.info("reconnecting to %s: %s", self.member.name, error)
                if io is not None:
                    self._reconnect_apart(connection, io)
                    return True
                connection = self._replace_connection(connection)
                continue
            if io is not None and self.why_lost is None and not connection.has_unread():
                read = functools.partial(self._read, connection)
                io.when_readable(cast(int, connection.descriptor()), read)
                return True
        return False

    def _reconnect_apart(self, broken: Connection, io: IoThreads) -> None:
        """It can take the whole grace, and a cut can break many connections at once."""

        def reconnect() -> None:
            self._go_on(lambda: self._read_from(self._replace_connection(broken), ()))

        try:
            with self._lock:
                self._start_thread("dial", reconnect)
        except (RuntimeError, MemoryError):
            io.submit(reconnect)

    def _replace_connection(self, broken: Connection) -> Connection:
        with self._lock:
            self._connection = None
        broken.close()
        connection = self._restore(self)
        with self._lock:
            self._connection, self._redialling = connection, None
            self._reconnections += 1
            self._link.probe()
            self._wake_writer()
        logger.info("reconnected to %s", self.member.name)
        return connection

    def _take_in(self, frames: Sequence[Frame]) -> None:
        with self._lock:
            if self.why_lost is not None:
                return
            link = self._link
            backlog = link.backlog
            messages = link.receive(frames)
            self._heard = self._is_delivering = True
            if self._writer_asleep and link.has_frames():
                self._wake_writer()
            if has_more_room := self.is_behind and link.backlog < backlog:
                self.is_behind = link.backlog > ALWAYS_ALLOWED_BYTES
            if is_awaited := self._is_drain_awaited and link.backlog < backlog:
                self._is_drain_awaited = False
        deliver = self._host.deliver
        for kind, body, buffers in messages:
            deliver(self, kind, body, buffers)
        self._is_delivering = False
        if is_awaited or self._is_delivery_awaited:
            self._is_delivery_awaited = False
            self._host.changed.notify()
        if has_more_room:
            self._on_more_room()
        if self._why_parting is not None and link.is_drained():
            self.end(self._why_parting)

    def _first_tick(self) -> float:
        connection = self._connection
        return _UNHURRIED_TICK if connection and connection.is_reliable else _FIRST_TICK

    def _tick_after(self, delay: float) -> None:
        # In a large, busy group, probes would make the very delays that prompt more.
        host = self._host
        stretch = min(max(len(host.live) / _PEERS_AT_FULL_PACE, 1), _MOST_STRETCH)
        host.timers.call_later(delay * stretch, lambda: self._tick(delay))
        self._ticking = True

    def _tick(self, delay: float) -> None:
        with self._lock:
            self._ticking = False
            if self.why_lost is None and not self._link.is_drained():
                stuck = self._link.tick()
                if self._link.has_frames():
                    self._wake_writer()
                self._tick_after(
                    min(delay * 1.5, _SLOWEST_TICK) if stuck else self._first_tick()
                )

    def _check_silence(self, timeout: float, misses: int) -> None:
        # Checks are counted, not seconds: if we stall, that is not the peer's silence.
        with self._lock:
            if self.why_lost is not None:
                return
            misses = 0 if self._heard else misses + 1
            self._heard = False
            self._link.probe()
            self._wake_writer()
        if misses >= _SILENCE_CHECKS:
            self.end(f"it was silent for {timeout:g} s")
        else:
            self._host.timers.call_later(
                timeout / _SILENCE_CHECKS, lambda: self._check_silence(timeout, misses)
            )
