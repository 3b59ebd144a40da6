"""A worker that messages can be sent to: another process, or this one."""

import abc
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from rpcbackends.errors import WorkerLostError
from rpcbackends.mesh.credits import Credits
from rpcbackends.observe import PeerMetrics
from rpcbackends.protocol.kinds import Kind
from rpcbackends.protocol.link import MOST_SMALL_BYTES, Link
from rpcbackends.protocol.members import Member
from rpcbackends.protocol.packets import ProtocolError
from rpcbackends.scheduling.timers import Timers
from rpcbackends.transports import Connection, Frame
from rpcbackends.wire.buffers import pool

logger = logging.getLogger(__name__)

_FIRST_TICK, _SLOWEST_TICK = 0.015, 0.5
_PEERS_AT_FULL_PACE, _MOST_STRETCH = 4, 8
_MOST_BACKLOG_BYTES = 256 << 20
_SILENCE_CHECKS = 8

Deliver = Callable[["Peer", Kind, "bytes | memoryview", Sequence[memoryview]], None]


class Peer(abc.ABC):
    def __init__(self, member: Member) -> None:
        self.member = member
        self.credits = Credits()
        self.why_lost: str | None = None
        self.bytes_sent = self.bytes_received = 0

    def lost_error(self) -> WorkerLostError:
        name = self.member.name
        return WorkerLostError(f"worker {name!r} is gone: {self.why_lost}", name)

    @abc.abstractmethod
    def send(
        self, kind: Kind, body: bytes, buffers: Sequence[memoryview], small: bool
    ) -> None:
        """Queue a message without blocking. Small ones arrive in the order sent."""

    def allocate(self, size: int) -> memoryview:
        """Return memory for a buffer that will be sent to this peer."""
        return pool.allocate(size)

    def is_small(self, body: bytes, buffers: Sequence[memoryview]) -> bool:
        return True

    def wait_for_room(self) -> None:
        """Hold a thread back while too much is waiting to be sent."""
        return

    def reject(self, error: Exception) -> None:
        """Give the peer up, for sending what no worker would."""
        return


class Myself(Peer):
    """Calls to self take the same path as any other, less the link."""

    def __init__(self, member: Member, deliver: Deliver) -> None:
        super().__init__(member)
        self._deliver = deliver

    def send(
        self, kind: Kind, body: bytes, buffers: Sequence[memoryview], small: bool
    ) -> None:
        self._deliver(self, kind, body, buffers)


class PeerHost(Protocol):
    """What a remote peer needs from the group that holds it."""

    timers: Timers
    deliver: Deliver
    live: dict[int, "RemotePeer"]

    def restore(self, peer: "RemotePeer") -> Connection:
        """Return a new connection in place of a broken one, or raise `OSError`."""

    def forget(self, peer: "RemotePeer") -> None:
        """The peer is gone, and nothing more of its will be delivered."""


class RemotePeer(Peer):
    """Drives a `Link` over a connection, with one reader and one writer thread."""

    def __init__(
        self, member: Member, address: str, host: PeerHost, silence: float | None
    ) -> None:
        super().__init__(member)
        self.address = address
        self.connection_label = ""
        self._reconnections = 0
        self._host = host
        self._silence_timeout = silence
        self._link = Link()
        self._connection: Connection | None = None
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._room = threading.Condition(self._lock)
        self._writer_asleep = self._writing = self._ticking = False
        self._heard = True  # since the last check for silence
        self._threads: list[threading.Thread] = []

    def start(self, connection: Connection, early_frames: Sequence[Frame]) -> None:
        with self._lock:
            self._connection = connection
            if self.why_lost is not None:
                connection.close()
            for job, args in (self._read, (connection, early_frames)), (
                self._write,
                (),
            ):
                name = f"rpcbackends{job.__name__.replace('_', '-')}-{self.member.name}"
                thread = threading.Thread(target=job, args=args, name=name, daemon=True)
                thread.start()
                self._threads.append(thread)
        if self._silence_timeout is not None and not connection.detects_silence:
            self._check_silence(self._silence_timeout, 0)

    def allocate(self, size: int) -> memoryview:
        connection = self._connection
        shared = connection.allocate_shared(size) if connection else None
        return pool.allocate(size) if shared is None else shared

    def is_small(self, body: bytes, buffers: Sequence[memoryview]) -> bool:
        size = len(body)
        if buffers:
            connection = self._connection
            for buffer in buffers:
                if connection is None or not connection.is_shared(buffer):
                    size += len(buffer)
        return size <= MOST_SMALL_BYTES

    def is_drained(self, *, bulk_only: bool = False) -> bool:
        with self._lock:
            link = self._link
            drained = link.is_bulk_drained() if bulk_only else link.is_drained()
            if not drained:
                link.probe()
                self._wake_writer()
            return drained or self.why_lost is not None

    def wait_for_room(self) -> None:
        if self._link.backlog > _MOST_BACKLOG_BYTES:
            with self._room:
                self._room.wait_for(
                    lambda: self._link.backlog <= _MOST_BACKLOG_BYTES or self.why_lost
                )

    def send(
        self, kind: Kind, body: bytes, buffers: Sequence[memoryview], small: bool
    ) -> None:
        size = len(body) + sum(map(len, buffers)) if buffers else len(body)
        with self._lock:
            if self.why_lost is not None:
                raise self.lost_error()
            self.bytes_sent += size
            if not self._ticking:
                self._tick_after(_FIRST_TICK)
            link = self._link
            if small:
                frame = link.add_small(kind, body, buffers, size)
            else:
                frame = link.add_bulk(kind, body, buffers)
            if frame is not None:
                connection = self._connection
                try:
                    if connection and not self._writing and connection.try_send(frame):
                        return
                except OSError:
                    pass  # the writer meets the same error, and deals with it
                link.not_sent(small)
            self._wake_writer()

    def end(self, why: str) -> None:
        """Give the peer up. Its reader then reports it to the host."""
        with self._lock:
            if self.why_lost is not None:
                return
            self.why_lost = why
            self._link = Link()  # frees what was waiting to be sent
            self._work.notify()
            self._room.notify_all()
        self.credits.close()
        self.break_connection()

    def reject(self, error: Exception) -> None:
        logger.error("closing the connection to %s: %s", self.member.name, error)
        self.end(f"it sent bad data ({error})")

    def break_connection(self) -> None:
        if (connection := self._connection) is not None:
            connection.close()

    def metrics(self) -> PeerMetrics:
        moved = self.bytes_sent, self.bytes_received, self._link.backlog
        name, label = self.member.name, self.connection_label
        return PeerMetrics(name, label, *moved, self._reconnections)

    def is_running(self) -> bool:
        return self.why_lost is None or any(t.is_alive() for t in self._threads)

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _wake_writer(self) -> None:
        if self._writer_asleep:
            self._writer_asleep = False
            self._work.notify()

    def _write(self) -> None:
        while True:
            with self._lock:
                self._writing = False
                while self.why_lost is None and not (
                    self._connection and self._link.has_frames()
                ):
                    self._writer_asleep = True
                    self._work.wait()
                connection = self._connection
                if self.why_lost is not None or connection is None:
                    return
                self._writing = True
                frames = self._link.take_frames()
            try:
                if frames:
                    connection.send(frames)
            except OSError as error:
                logger.debug("cannot send to %s: %s", self.member.name, error)
                connection.close()  # the reader decides what follows
            except Exception as error:
                logger.exception("the transport failed")
                self.end(f"sending to it failed with {error!r}")
            del frames, connection

    def _read(self, connection: Connection, frames: Sequence[Frame]) -> None:
        try:
            self._take_in(frames)
            while True:
                try:
                    while self.why_lost is None:
                        self._take_in(connection.receive())
                    return
                except ProtocolError:
                    raise
                except OSError as error:
                    if self.why_lost is not None or not connection.resumable:
                        raise
                    logger.info("reconnecting to %s: %s", self.member.name, error)
                connection = self._replace_connection(connection)
        except ProtocolError as error:
            self.reject(error)
        except OSError as error:
            self.end(f"its connection ended ({error})")
        except Exception as error:
            logger.exception("closing the connection to %s", self.member.name)
            self.end(f"reading from it failed with {error!r}")
        finally:
            connection.close()
            self._connection = None
            self._host.forget(self)

    def _replace_connection(self, broken: Connection) -> Connection:
        with self._lock:
            self._connection = None
        broken.close()
        connection = self._host.restore(self)
        with self._lock:
            self._connection = connection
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
            self._heard = True
            if self._writer_asleep and link.has_frames():
                self._wake_writer()
            if backlog > _MOST_BACKLOG_BYTES:
                self._room.notify_all()
        deliver = self._host.deliver
        for kind, body, buffers in messages:
            deliver(self, kind, body, buffers)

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
                    min(delay * 1.5, _SLOWEST_TICK) if stuck else _FIRST_TICK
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
