"""The `process_group` backend: each connection is a private gloo group of two.

gloo shapes this file. A timed-out wait closes a whole group, and only a receive
from one rank notices that rank's death: hence a group per pair. A receive must be
posted with room enough, so a packet starts with a head of bounded size.

Data waits for its receive to be posted, which costs a round trip. Sizes tend to repeat,
so each end keeps a spare receive posted for a first buffer like the last one.

This backend cannot bind a wildcard or cross a NAT, and gloo opens one more port of its
own choosing, outside the option `ports`. gloo pairs up before the secret is checked, so
a stranger reaches its C++ parser, and can abort the process with an oversized message.
"""

import collections
import contextlib
import ipaddress
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rpcbackends import _torch
from rpcbackends._protocol import packets
from rpcbackends._scheduling.threads import start_thread
from rpcbackends._wire.buffers import pool, size_class
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports.base import Connection, Endpoint, Feature, Frame, Transport
from rpcbackends.transports.sockets import (
    Acceptor,
    disown_sockets,
    hang_up,
    join_address,
    listen_tcp,
    open_sockets,
    split_address,
)

logger = RuntimeLogger(__name__)

_HEAD_BYTES = 128 << 10
_PACKETS_READ = struct.Struct("<Q")  # starts each head
_TABLE_START = _PACKETS_READ.size + packets.TABLE_LENGTH.size
_MOST_UNCONFIRMED = 8
_DATA_TAG, _UNUSED_TAG, _SPARE_TAG = range(3)
_SPARE_SIZES = range(16 << 10, (2 << 20) + 1)
_PAIRING_TIMEOUT = timedelta(seconds=60)
# An idle receive fails at its timeout, and gloo counts that in nanoseconds.
_FOREVER = timedelta(days=100 * 365)
_THREADS = Path("/proc/self/task")
_GREETING = b"rpcbackends-gloo"
_NUMBER = struct.Struct("<H")


def _read_exactly(control: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := control.recv(size - len(data))):
            raise ConnectionError("the peer hung up while pairing")
        data += piece
    return data


def _read_number(control: socket.socket) -> int:
    return _NUMBER.unpack(_read_exactly(control, _NUMBER.size))[0]


def _listening_ports(host: str) -> set[int]:
    ports = set()
    for found in open_sockets():
        with contextlib.suppress(OSError):  # another thread has closed it
            if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                address = found.getsockname()
                if isinstance(address, tuple) and address[0] == host and address[1]:
                    ports.add(address[1])
    return ports


def _lower_priority(threads: Iterable[Path]) -> None:
    """Keep gloo's I/O thread from taking the core of a thread that holds its lock.

    It spins on that lock, so each time would waste a whole time slice.
    """
    for thread in threads:
        with contextlib.suppress(OSError):  # only a hint, which a sandbox may refuse
            if (thread / "comm").read_text().startswith("gloo"):
                priority = os.sched_param(0)
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, priority)


class _SocketStore(dist.Store):
    """Lets a pair swap gloo's addresses over a plain socket."""

    def __init__(self, control: socket.socket) -> None:
        super().__init__()
        self._control = control
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value
        for field in (key.encode(), value):
            self._control.sendall(_NUMBER.pack(len(field)) + field)

    def get(self, key: str) -> bytes:
        while key not in self._values:
            name = self._read_field().decode(errors="replace")
            self._values[name] = self._read_field()
            if len(self._values) > 16:
                raise packets.ProtocolError("too many keys while pairing")
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def _read_field(self) -> bytes:
        return _read_exactly(self._control, _read_number(self._control))


def _as_tensor(buffer: memoryview | bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _spare_size(table: packets.Table) -> int:
    """Return the room that a packet's first buffer needs, or 0 if it takes no spare."""
    for _, sizes in table:
        if sizes:
            return size_class(sizes[0]) if sizes[0] in _SPARE_SIZES else 0
    return 0


class _GlooConnection(Connection):
    """Packets over a gloo group of two ranks, for one sending and one receiving thread.

    A packet is a head with the table of its frames, then one gloo message per buffer.
    """

    label = "gloo"

    def __init__(self, group: dist.ProcessGroupGloo) -> None:
        self._group: Any = group
        self._peer = 1 - group.rank()
        self._closed = False
        self._head = bytearray(_HEAD_BYTES)
        self._head_tensors = [_as_tensor(self._head)]
        # gloo cannot say that a send is done without blocking, so each head tells
        # how many packets its sender has read.
        self._unconfirmed: collections.deque[list[Any]] = collections.deque()
        self._packets_sent = self._packets_read = self._packets_confirmed = 0
        self._spare_size = self._peer_spare_size = 0
        self._spare: tuple[memoryview, Any] | None = None  # and its posted receive

    def send(self, frames: Sequence[Frame]) -> None:
        self._start_sending(frames)
        try:
            while len(self._unconfirmed) > 1:
                for work in self._unconfirmed[0]:
                    work.wait(_FOREVER)
                self._unconfirmed.popleft()
        except RuntimeError as error:
            raise _broken(error) from None

    def try_send(self, frame: Frame) -> bool:
        if self._packets_sent - self._packets_confirmed >= _MOST_UNCONFIRMED:
            return False
        self._start_sending((frame,))
        return True

    def _start_sending(self, frames: Sequence[Frame]) -> None:
        while len(self._unconfirmed) > self._packets_sent - self._packets_confirmed:
            self._unconfirmed.popleft()
        table = [(frame.header, [len(b) for b in frame.buffers]) for frame in frames]
        head = bytearray(_PACKETS_READ.pack(self._packets_read))
        head += packets.pack_table(table)
        pieces: list[tuple[Any, int]] = [(head, _DATA_TAG)]
        if len(head) > _HEAD_BYTES:
            pieces = [(head[:_HEAD_BYTES], _DATA_TAG), (head[_HEAD_BYTES:], _DATA_TAG)]
        buffers = [bytearray(b) if b.readonly else b for f in frames for b in f.buffers]
        if size := _spare_size(table):
            if size == self._peer_spare_size:
                pieces.append((buffers.pop(0), _SPARE_TAG))
            elif self._peer_spare_size:  # a posted receive cannot be withdrawn
                pieces.append((bytearray(1), _SPARE_TAG))
            self._peer_spare_size = size
        pieces += [(buffer, _DATA_TAG) for buffer in buffers]
        works: list[Any] = []
        self._unconfirmed.append(works)
        self._packets_sent += 1
        # A send's event would end in the thread's next profile, which then fails.
        if profiled := _torch.is_profiling():
            _torch.record_functions(False)
        try:
            for piece, tag in pieces:
                works.append(self._group.send([_as_tensor(piece)], self._peer, tag))
        except RuntimeError as error:
            raise _broken(error) from None
        finally:
            if profiled:
                _torch.record_functions(True)

    def receive(self) -> Sequence[Frame]:
        try:
            return self._read_packet()
        except RuntimeError as error:
            raise _broken(error) from None

    def _read_packet(self) -> list[Frame]:
        head = self._head
        arriving = self._post(self._head_tensors)
        if self._spare_size and self._spare is None:
            spare = pool.allocate_or_wait(self._spare_size)
            self._spare = spare, self._post([_as_tensor(spare)], _SPARE_TAG)
            del spare
        arriving.wait(_FOREVER)
        (self._packets_confirmed,) = _PACKETS_READ.unpack_from(head)
        end = _TABLE_START + packets.table_length(head, _PACKETS_READ.size)
        table = head[_TABLE_START:end]
        if end > _HEAD_BYTES:
            rest = bytearray(end - _HEAD_BYTES)
            self._post([_as_tensor(rest)]).wait(_FOREVER)
            table += rest
        frames = self._read_buffers(packets.unpack_table(table))
        self._packets_read += 1
        return frames

    def _read_buffers(self, table: packets.Table) -> list[Frame]:
        works, spare = [], None
        if spare_size := _spare_size(table):
            if self._spare is not None:
                works.append(self._spare[1])
                spare = self._spare[0] if spare_size == self._spare_size else None
            self._spare, self._spare_size = None, spare_size
        frames = []
        for header, sizes in table:
            buffers = []
            for size in sizes:
                if spare is None:
                    buffers.append(pool.allocate_or_wait(size))
                    works.append(self._post([_as_tensor(buffers[-1])]))
                else:
                    buffers.append(spare[:size])
                    spare = None
            frames.append(Frame(header, buffers))
        for work in works:
            work.wait(_FOREVER)
        return frames

    def _post(self, tensors: list[torch.Tensor], tag: int = _DATA_TAG) -> Any:
        return self._group.recv(tensors, self._peer, tag)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        # Only a timeout makes gloo close its sockets and release blocked threads.
        with contextlib.suppress(RuntimeError):
            unused = [_as_tensor(bytearray(1))]
            work = self._group.recv(unused, self._peer, _UNUSED_TAG)
            work.wait(timedelta(milliseconds=1))


def _broken(error: RuntimeError) -> ConnectionError:
    return ConnectionError(f"the gloo connection broke: {error}")


class GlooTransport(Transport):
    """Listens on a plain socket, over which each pair sets up its gloo group."""

    features = frozenset({Feature.FAILURE_DETECTION, Feature.DYNAMIC_MEMBERSHIP})

    def __init__(self) -> None:
        self._device: Any = None
        self._gloo_port = 0
        self._new_threads: set[Path] = set()
        self._local: set[tuple[str, int]] = set()
        self._remote: set[tuple[str, int]] = set()
        self._acceptor: Acceptor | None = None
        self._pairing: dict[socket.socket, threading.Thread] = {}

    def listen(self, endpoint: Endpoint, accept: Callable[[Connection], None]) -> str:
        def pair_and_accept(control: socket.socket) -> None:
            try:
                accept(self._pair(control, rank=0))
            except OSError as error:
                logger.warning("refused a connection: %s", error)

        def on_socket(control: socket.socket) -> None:
            self._pairing = {s: t for s, t in self._pairing.items() if t.is_alive()}
            self._pairing[control] = start_thread("pairing", pair_and_accept, control)

        if ipaddress.ip_address(endpoint.bind_host).is_unspecified:
            raise ValueError(
                "process_group advertises the address that it binds, so bind_host "
                f"cannot be {endpoint.bind_host}"
            )
        listener = listen_tcp(endpoint)
        before, threads = _listening_ports(endpoint.bind_host), set(_THREADS.glob("*"))
        self._device = _torch.gloo_device(endpoint.bind_host)
        self._new_threads = set(_THREADS.glob("*")) - threads
        # gloo does not tell its port, which `disown` needs at both ends of a pair.
        opened = _listening_ports(endpoint.bind_host) - before
        self._gloo_port = opened.pop() if len(opened) == 1 else 0
        for port in listener.getsockname()[1], self._gloo_port:
            self._local.add((endpoint.bind_host, port))
        self._acceptor = Acceptor(listener, on_socket)
        return join_address(endpoint.advertised_host, listener.getsockname()[1])

    def connect(self, address: str, timeout: float) -> Connection:
        control = socket.create_connection(split_address(address), timeout)
        return self._pair(control, rank=1)

    def _pair(self, control: socket.socket, rank: int) -> Connection:
        with control:
            control.settimeout(_PAIRING_TIMEOUT.total_seconds())
            control.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            control.sendall(_GREETING + _NUMBER.pack(self._gloo_port))
            if _read_exactly(control, len(_GREETING)) != _GREETING:
                raise packets.ProtocolError("that is no process_group worker")
            self._remote.add((control.getpeername()[0], _read_number(control)))
            store = _SocketStore(control)
            try:
                group = _torch.gloo_pair(store, rank, self._device, _PAIRING_TIMEOUT)
            except RuntimeError as error:
                raise _broken(error) from None
        _lower_priority(self._new_threads)
        return _GlooConnection(group)

    def disown(self) -> None:
        disown_sockets(self._local, self._remote)

    def close(self) -> None:
        if self._acceptor is not None:
            self._acceptor.close()
        for control, thread in list(self._pairing.items()):
            hang_up(control)
            thread.join(timeout=1)
        self._device = self._acceptor = None
