"""A connection within one host: a Unix socket, with large buffers in shared memory.

A packet's table is `(returned offsets, [(header, parts), ...])`. A part is a size,
whose bytes follow the table, or `(offset, size)` in the sender's arena. The sender
keeps each block that it lends until the offset is returned. A part may also be
`(loan, offset, size)` in a slab: each loan's descriptor comes ahead, with an empty
packet, and its number, which is negative, is returned like an offset. Each frame has
loans of its own, and so a mapping of its own to write to.
"""

import collections
import errno
import itertools
import os
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import msgspec

from rpcbackends._protocol import packets
from rpcbackends._protocol.frames import ProtocolError
from rpcbackends._scheduling.signals import finalizer
from rpcbackends._tls import TlsContexts, peer_names
from rpcbackends._wire.buffers import Missing, address_of, pool
from rpcbackends.errors import AuthenticationError
from rpcbackends.transports.base import Connection, Frame
from rpcbackends.transports.local.arenas import Arena
from rpcbackends.transports.local.loans import loans
from rpcbackends.transports.local.peer_arenas import PeerArena
from rpcbackends.transports.local.shared_memory import SharedMemory
from rpcbackends.transports.local.slab_views import SlabViews
from rpcbackends.transports.local.slabs import Slab, slab_of
from rpcbackends.transports.sockets import hang_up

_READ_BYTES = 64 << 10
# msgpack makes room for what a list claims to hold. No batch has this many frames.
_LONGEST_LIST = 8192
_SOCKET_BUFFER_BYTES = 1 << 20
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_GREETING, _YES, _NO = b"rpcbackends-unix", b"y", b"n"
# macOS lacks these two. It imports this module, but never uses it.
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
_CLOSE_ON_EXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_WITHOUT_WAITING = int(socket.MSG_DONTWAIT) | _NO_SIGNAL
_DESCRIPTOR = struct.Struct("i")
_ONE_DESCRIPTOR = socket.CMSG_LEN(_DESCRIPTOR.size)
_MOST_DESCRIPTORS = 256  # that may wait for their packets
_MOST_LOANS = 32  # in one packet
_CUT_SHORT = int(socket.MSG_CTRUNC)
_LENGTH = packets.TABLE_LENGTH
_TABLE_START = _LENGTH.size
_EMPTY_TABLE = msgspec.msgpack.encode(((), ()))
_EMPTY_PACKET = _LENGTH.pack(len(_EMPTY_TABLE)) + _EMPTY_TABLE
_new_tuple = tuple.__new__
_loan_numbers = itertools.count(-1, -1)


def is_same_user(connected: socket.socket) -> bool:
    found = connected.getsockopt(
        socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
    )
    return _CREDENTIALS.unpack(found)[1] == os.geteuid()


class UnixConnection(Connection):
    """Packets over a Unix socket. The two ends exchange arenas on its first use.

    One thread sends and one receives. The cleanup thread also sends, without waiting,
    to return blocks when no packet goes that way.
    """

    label = "unix"
    is_reliable = True

    def __init__(self, connected: socket.socket, memory: SharedMemory) -> None:
        connected.setblocking(True)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self._socket = connected
        self._memory = memory
        self._has_greeted = False
        self._arena: Arena | None = None
        self._peer_arena: PeerArena | None = None
        self._loans: dict[int, list[memoryview]] = {}
        self._slab_views: SlabViews | None = None
        self._slab_loans: dict[int, set[int]] = {}  # each with all of its slab's
        self._lent_in_packet = 0  # slabs, in the packet being written
        self._borrowed: dict[int, tuple[int, Any]] = {}  # in the packet being read
        self._descriptors: collections.deque[int | None] = collections.deque()
        self._sending = threading.Lock()
        self._loans_lock = threading.Lock()
        self._bytes_allowed = 0  # bytes that the packet being read may yet claim
        self._unsent = b""
        self._unread = b""

    def allocate_shared(self, size: int) -> memoryview | None:
        arena = self._arena
        return None if arena is None else self._memory.allocate(arena, size)

    def common_allocator(self) -> Callable[[int], memoryview | None] | None:
        return None if self._arena is None else self._memory.common_allocator()

    def is_shared(self, buffer: memoryview) -> bool:
        return self._is_in_arena(buffer) or bool(self._arena and slab_of(buffer))

    def _is_in_arena(self, buffer: memoryview) -> bool:
        arena = self._arena
        return arena is not None and arena.offset_of(buffer) is not None

    def send(self, frames: Sequence[Frame]) -> None:
        if not self._has_greeted:
            self._exchange_arenas()
        with self._sending:
            if self._unsent:
                unsent, self._unsent = self._unsent, b""
                self._socket.sendall(unsent, _NO_SIGNAL)
            self._lent_in_packet = 0
            for piece in self._pieces(frames):
                self._socket.sendall(piece, _NO_SIGNAL)

    def _send_descriptor(self, data: bytes, descriptor: int) -> bool:
        """Send both, or neither if this user has too many descriptors on their way."""
        attached = socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(descriptor)
        try:
            sent = self._socket.sendmsg([data], [attached], _NO_SIGNAL)
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                raise
            self._memory.warn(error)
            return False
        if sent < len(data):
            self._socket.sendall(data[sent:], _NO_SIGNAL)
        return True

    def try_send(self, frame: Frame) -> bool:
        header, buffers, _ = frame
        if buffers and not all(map(self._is_in_arena, buffers)):
            return False  # it might not fit in the socket
        if self._unsent or not self._sending.acquire(False):
            return False
        try:
            parts = self._parts(buffers, []) if buffers else ()
            # The next `send` finishes it. That the frame then goes twice does no harm.
            return self._send_what_fits(self._packed(((header, parts),)))
        finally:
            self._sending.release()

    def _send_what_fits(self, data: bytes) -> bool:
        try:
            self._unsent = data[self._socket.send(data, _WITHOUT_WAITING) :]
        except BlockingIOError:
            self._unsent = data
        return not self._unsent

    def _clean_up(self) -> bool:
        """Return the blocks that no packet has carried back, without waiting."""
        if (peer_arena := self._peer_arena) is None:
            return False
        is_unfinished = peer_arena.clean_up()
        if self._slab_views is not None:
            is_unfinished |= self._slab_views.clean_up()
        if (peer_arena.returned or self._unsent) and self._sending.acquire(False):
            try:
                self._send_what_fits(self._unsent or self._packed(()))
            except OSError:  # then the peer needs no telling
                return False
            finally:
                self._sending.release()
        return is_unfinished or bool(peer_arena.returned or self._unsent)

    def _pieces(self, frames: Sequence[Frame]) -> list[Any]:
        pieces: list[Any] = [b""]
        table = []
        for header, buffers, _ in frames:
            table.append((header, self._parts(buffers, pieces) if buffers else ()))
        pieces[0] = self._packed(table)
        return pieces

    def _packed(self, table: Sequence[Any]) -> bytes:
        returned: list[int] = []
        if (peer_arena := self._peer_arena) is not None:
            if loans.ended:
                loans.collect()
            if (views := self._slab_views) is not None and views.ended:
                views.collect()
            while peer_arena.returned and len(returned) < _LONGEST_LIST:
                returned.append(peer_arena.returned.popleft())
        packed = msgspec.msgpack.encode((returned, table))
        return _LENGTH.pack(len(packed)) + packed

    def _parts(self, buffers: Sequence[memoryview], pieces: list[Any]) -> list[Any]:
        parts: list[Any] = []
        arena = self._arena
        slab_loans: dict[Slab, int | None] = {}
        for buffer in buffers:
            offset = None if arena is None else arena.offset_of(buffer)
            if offset is None and arena is not None and (slab := slab_of(buffer)):
                if slab not in slab_loans:
                    slab_loans[slab] = self._lend(slab)
                if (loan := slab_loans[slab]) is not None:
                    parts.append((loan, address_of(buffer) - slab.address, len(buffer)))
                    continue
            if offset is None:
                parts.append(len(buffer))
                pieces.append(buffer)
            else:
                parts.append((offset, len(buffer)))
                with self._loans_lock:
                    self._loans.setdefault(offset, []).append(buffer)
        return parts

    def _lend(self, slab: Slab) -> int | None:
        """Send the descriptor ahead, and return the loan, or None to use the socket."""
        if self._lent_in_packet >= _MOST_LOANS or not self._send_descriptor(
            _EMPTY_PACKET, slab.descriptor
        ):
            return None
        self._lent_in_packet += 1
        slab.loans.add(loan := next(_loan_numbers))
        self._slab_loans[loan] = slab.loans
        return loan

    def receive(self) -> Sequence[Frame]:
        if not self._has_greeted:
            self._exchange_arenas()
        data = self._unread or self._read()
        end = _TABLE_START + int.from_bytes(data[:_TABLE_START], "little")
        if len(data) < end:
            data, end = self._read_whole_table(data)
        self._unread = data[end:]
        try:
            returned, table = msgpack.unpackb(
                data[_TABLE_START:end],
                use_list=False,
                max_array_len=_LONGEST_LIST,
                max_map_len=0,
            )
            for offset in returned:
                self._end_loan(offset)
            self._bytes_allowed = packets.MOST_BUFFER_BYTES
            if self._descriptors:
                self._borrow_slabs(table)
            frames = []
            for header, parts in table:
                if type(header) is not bytes:
                    raise TypeError("a header is not bytes")
                buffers = [self._buffer(part) for part in parts] if parts else ()
                frames.append(_new_tuple(Frame, (header, buffers, None)))
        except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
            raise ProtocolError(f"a packet's table is malformed: {error!r}") from error
        self._borrowed.clear()
        return frames

    def _read_whole_table(self, data: bytes) -> tuple[bytes, int]:
        while len(data) < _TABLE_START:
            data += self._read()
        end = _TABLE_START + packets.table_length(data)
        while len(data) < end:
            data += self._read()
        return data, end

    def descriptor(self) -> int | None:
        return self._socket.fileno()

    def has_unread(self) -> bool:
        return bool(self._unread)

    def _read(self) -> bytes:
        data, attached, flags, _ = self._socket.recvmsg(
            _READ_BYTES, _ONE_DESCRIPTOR, _CLOSE_ON_EXEC
        )
        if not data:
            raise ConnectionError("the other end closed the socket")
        if attached or flags & _CUT_SHORT:  # the latter if we may open no more files
            packed = attached[0][2] if attached else b""
            self._descriptors.append(_DESCRIPTOR.unpack(packed)[0] if packed else None)
            if len(self._descriptors) > _MOST_DESCRIPTORS:
                raise ProtocolError("descriptors came that no packet names")
        return data

    def _borrow_slabs(self, table: Any) -> None:
        ranges: dict[int, tuple[int, int]] = {}
        for part in (part for _, parts in table for part in parts):
            if type(part) is tuple and len(part) == 3:
                loan, offset, size = part
                start, end = ranges.get(loan, (offset, offset))
                ranges[loan] = min(start, offset), max(end, offset + size)
        if self._slab_views is None or len(ranges) > len(self._descriptors):
            raise ProtocolError("a packet names a slab that did not come with it")
        for loan, (start, end) in ranges.items():
            descriptor = self._descriptors.popleft()
            try:
                whole = self._slab_views.borrow(loan, descriptor, start, end)
            finally:
                if descriptor is not None:
                    os.close(descriptor)
            self._borrowed[loan] = start, whole
        self._memory.schedule_cleanup()

    def _in_slab(self, loan: int, offset: int, size: int) -> memoryview | Missing:
        start, whole = self._borrowed[loan]
        if type(size) is not int or size <= 0:
            raise ProtocolError(f"a packet claims a buffer of {size!r} bytes")
        if isinstance(whole, Missing):
            return Missing(size, whole.why)
        return whole[offset - start : offset - start + size]

    def _end_loan(self, offset: int) -> None:
        if offset < 0:
            self._slab_loans.pop(offset).discard(offset)
            return
        with self._loans_lock:
            lent = self._loans[offset]
            lent.pop()
            if not lent:
                del self._loans[offset]

    def _buffer(self, part: Any) -> Any:
        if type(part) is tuple and self._peer_arena is not None:
            if len(part) == 3:
                return self._in_slab(*part)
            borrowed = self._peer_arena.borrow(*part)
            self._memory.schedule_cleanup()
            return borrowed
        if type(part) is not int or not 0 < part <= self._bytes_allowed:
            raise ProtocolError(f"a packet claims a buffer of {part!r} bytes")
        self._bytes_allowed -= part
        buffer = pool.allocate_or_wait(part)
        filled = min(part, len(self._unread))
        buffer[:filled] = self._unread[:filled]
        self._unread = self._unread[filled:]
        while filled < part:
            if not (count := self._socket.recv_into(buffer[filled:])):
                raise ConnectionError("the socket closed in the middle of a packet")
            filled += count
        return buffer

    def _exchange_arenas(self) -> None:
        """Offer our arena and map the peer's. An arena is used only if that worked."""
        self._has_greeted = True
        arena, accepted = self._memory.new_arena(), False
        try:
            if arena is None or not self._send_descriptor(_GREETING, arena.descriptor):
                self._socket.sendall(_GREETING, _NO_SIGNAL)
            greeting, descriptors, _, _ = socket.recv_fds(
                self._socket, len(_GREETING), 1
            )
            try:
                if not greeting:  # as from a worker that is just leaving
                    raise ConnectionError("the other end closed the socket")
                if greeting != _GREETING:
                    raise ProtocolError("that is no hybrid worker")
                self._open_peer_arena(descriptors)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            self._socket.sendall(_NO if self._peer_arena is None else _YES)
            accepted = self._socket.recv(1) == _YES
            self._memory.cleanups.add(self._clean_up)
        finally:
            if accepted:
                self._arena = arena
            elif arena is not None:
                arena.close()

    def _open_peer_arena(self, descriptors: list[int]) -> None:
        try:
            if descriptors:
                self._peer_arena = PeerArena(descriptors[0])
                self._slab_views = SlabViews(self._peer_arena.returned)
        except OSError as error:
            self._memory.warn(error)

    def close(self) -> None:
        # The descriptor closes with this object, when no thread can be about to use it.
        hang_up(self._socket)
        arena, self._arena = self._arena, None
        if arena is not None:
            self._memory.close_arena(arena)
        self._memory.cleanups.discard(self._clean_up)
        if self._peer_arena is not None:
            self._peer_arena.close()
        if self._slab_views is not None:
            self._slab_views.close()

    @finalizer
    def __del__(self) -> None:
        for descriptor in filter(None, self._descriptors):
            os.close(descriptor)
        self._socket.close()


_ACCEPTED = b"y"


class CertifiedConnection(UnixConnection):
    """Shares no memory until each end has checked the other's certificate."""

    def __init__(
        self,
        connected: socket.socket,
        memory: SharedMemory,
        tls: TlsContexts,
        dialled: str | None,
    ) -> None:
        """`dialled` is the host that `tcp` would dial, or None for the listener."""
        super().__init__(connected, memory)
        self._tls, self._dialled = tls, dialled

    def _exchange_arenas(self) -> None:
        tls, dialled = self._tls, self._dialled
        context = tls.client if dialled else tls.server
        name = dialled and (tls.server_name or dialled)
        try:
            with context.wrap_socket(
                self._socket.dup(), not dialled, server_hostname=name
            ) as secured:
                # In TLS 1.3 a client's handshake ends before the server has judged it.
                if not dialled:
                    tls.check_dialler(peer_names(secured))
                    secured.sendall(_ACCEPTED)
                elif secured.recv(1) != _ACCEPTED:
                    raise ssl.SSLError("the peer hung up on our certificate")
                secured.unwrap()
        except ssl.SSLError as error:
            self.close()
            raise AuthenticationError(f"mutual TLS failed: {error}") from None
        super()._exchange_arenas()
