"""A connection within one host: a Unix socket, with large buffers in shared memory.

A packet's table is `(returned offsets, [(header, parts), ...])`. A part is a size,
whose bytes follow the table, or `(offset, size)` in the sender's arena. The sender
keeps each block that it lends until the offset is returned.
"""

import os
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any

import msgpack

from rpcbackends.protocol import packets
from rpcbackends.protocol.packets import ProtocolError
from rpcbackends.transports.base import Connection, Frame
from rpcbackends.transports.local.arenas import Arena
from rpcbackends.transports.local.borrowing import PeerArena
from rpcbackends.transports.local.loans import loans
from rpcbackends.transports.local.shared_memory import SharedMemory
from rpcbackends.transports.sockets import hang_up
from rpcbackends.wire.buffers import pool

_READ_BYTES = 64 << 10
# msgpack makes room for what a list claims to hold. No batch has this many frames.
_LONGEST_LIST = 8192
_SOCKET_BUFFER_BYTES = 1 << 20
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_GREETING, _YES, _NO = b"rpcbackends-unix", b"y", b"n"
_WITHOUT_WAITING = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_LENGTH = packets.TABLE_LENGTH
_new_tuple = tuple.__new__


def is_same_user(connected: socket.socket) -> bool:
    found = connected.getsockopt(
        socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
    )
    return _CREDENTIALS.unpack(found)[1] == os.geteuid()


class UnixConnection(Connection):
    label = "unix"

    def __init__(self, connected: socket.socket, memory: SharedMemory) -> None:
        connected.setblocking(True)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self._socket = connected
        self._memory = memory
        self._has_greeted = False
        self._arena: Arena | None = None
        self._peer_arena: PeerArena | None = None
        self._loans: dict[int, list[memoryview]] = {}
        self._sending = threading.Lock()
        self._loans_lock = threading.Lock()
        self._allowance = 0  # bytes that the packet being read may yet claim
        self._pack = msgpack.Packer().pack
        self._unsent = b""
        self._unread = b""

    def allocate_shared(self, size: int) -> memoryview | None:
        arena = self._arena
        return None if arena is None else self._memory.allocate(arena, size)

    def is_shared(self, buffer: memoryview) -> bool:
        arena = self._arena
        return arena is not None and arena.offset_of(buffer) is not None

    def send(self, frames: Sequence[Frame]) -> None:
        if not self._has_greeted:
            self._swap_arenas()
        with self._sending:
            unsent, self._unsent = self._unsent, b""
            table, *buffers = self._pieces(frames)
            for piece in (unsent + table, *buffers):
                self._socket.sendall(piece, socket.MSG_NOSIGNAL)

    def try_send(self, frame: Frame) -> bool:
        if frame.buffers and not all(map(self.is_shared, frame.buffers)):
            return False  # it might not fit in the socket
        if self._unsent or not self._sending.acquire(blocking=False):
            return False
        try:
            # The next `send` finishes it. That the frame then goes twice does no harm.
            return self._send_what_fits(b"".join(self._pieces((frame,))))
        finally:
            self._sending.release()

    def _send_what_fits(self, data: bytes) -> bool:
        try:
            self._unsent = data[self._socket.send(data, _WITHOUT_WAITING) :]
        except BlockingIOError:
            self._unsent = data
        return not self._unsent

    def _tidy(self) -> bool:
        """Return the blocks that no packet has carried back, without waiting."""
        if (peer_arena := self._peer_arena) is None:
            return False
        is_unfinished = peer_arena.tidy()
        if (peer_arena.returned or self._unsent) and self._sending.acquire(False):
            try:
                self._send_what_fits(self._unsent or self._pieces(())[0])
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
        returned: list[int] = []
        if (peer_arena := self._peer_arena) is not None:
            if loans.ended:
                loans.collect()
            while peer_arena.returned and len(returned) < _LONGEST_LIST:
                returned.append(peer_arena.returned.popleft())
        packed = self._pack((returned, table))
        pieces[0] = _LENGTH.pack(len(packed)) + packed
        return pieces

    def _parts(self, buffers: Sequence[memoryview], pieces: list[Any]) -> list[Any]:
        parts: list[Any] = []
        arena = self._arena
        for buffer in buffers:
            offset = None if arena is None else arena.offset_of(buffer)
            if offset is None:
                parts.append(len(buffer))
                pieces.append(buffer)
            else:
                parts.append((offset, len(buffer)))
                with self._loans_lock:
                    self._loans.setdefault(offset, []).append(buffer)
        return parts

    def receive(self) -> Sequence[Frame]:
        if not self._has_greeted:
            self._swap_arenas()
        data = self._unread or self._read()
        while len(data) < _LENGTH.size:
            data += self._read()
        end = _LENGTH.size + packets.table_length(data)
        while len(data) < end:
            data += self._read()
        self._unread = data[end:]
        try:
            returned, table = msgpack.unpackb(
                data[_LENGTH.size : end],
                use_list=False,
                max_array_len=_LONGEST_LIST,
                max_map_len=0,
            )
            for offset in returned:
                self._end_loan(offset)
            self._allowance = packets.MOST_BUFFER_BYTES
            frames = []
            for header, parts in table:
                if type(header) is not bytes:
                    raise TypeError("a header is not bytes")
                buffers = [self._buffer(part) for part in parts] if parts else ()
                frames.append(_new_tuple(Frame, (header, buffers, None)))
        except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
            raise ProtocolError(f"a packet's table is malformed: {error!r}") from error
        return frames

    def _read(self) -> bytes:
        if not (data := self._socket.recv(_READ_BYTES)):
            raise ConnectionError("the other end closed the socket")
        return data

    def _end_loan(self, offset: int) -> None:
        with self._loans_lock:
            lent = self._loans[offset]
            lent.pop()
            if not lent:
                del self._loans[offset]

    def _buffer(self, part: Any) -> Any:
        if type(part) is tuple and self._peer_arena is not None:
            borrowed = self._peer_arena.borrow(*part)
            self._memory.tidy_soon()
            return borrowed
        if type(part) is not int or not 0 < part <= self._allowance:
            raise ProtocolError(f"a packet claims a buffer of {part!r} bytes")
        self._allowance -= part
        buffer = pool.allocate_patiently(part)
        filled = min(part, len(self._unread))
        buffer[:filled] = self._unread[:filled]
        self._unread = self._unread[filled:]
        while filled < part:
            if not (count := self._socket.recv_into(buffer[filled:])):
                raise ConnectionError("the socket closed in the middle of a packet")
            filled += count
        return buffer

    def _swap_arenas(self) -> None:
        """Offer our arena and map the peer's. An arena is used only if that worked."""
        self._has_greeted = True
        arena, accepted = self._memory.new_arena(), False
        try:
            offered = [] if arena is None else [arena.descriptor]
            socket.send_fds(self._socket, [_GREETING], offered)
            greeting, descriptors, _, _ = socket.recv_fds(
                self._socket, len(_GREETING), 1
            )
            try:
                if greeting != _GREETING:
                    raise ProtocolError("that is no hybrid worker")
                self._open_peer_arena(descriptors)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            self._socket.sendall(_NO if self._peer_arena is None else _YES)
            accepted = self._socket.recv(1) == _YES
            self._memory.chores.add(self._tidy)
        finally:
            if accepted:
                self._arena = arena
            elif arena is not None:
                arena.close()

    def _open_peer_arena(self, descriptors: list[int]) -> None:
        try:
            if descriptors:
                self._peer_arena = PeerArena(descriptors[0])
        except OSError as error:
            self._memory.warn(error)

    def close(self) -> None:
        # The descriptor closes with this object, when no thread can be about to use it.
        hang_up(self._socket)
        arena, self._arena = self._arena, None
        if arena is not None:
            self._memory.close_arena(arena)
        self._memory.chores.discard(self._tidy)
        if self._peer_arena is not None:
            self._peer_arena.close()

    def __del__(self) -> None:
        self._socket.close()
