"""A complete third-party backend, on plain TCP sockets.

On the wire, a frame is its number of parts, the size of each, then the parts: the
header first and the buffers after it.
"""

import contextlib
import selectors
import socket
import struct
import threading
from collections.abc import Callable, Sequence

from rpcbackends.transports import Connection, Endpoint, Feature, Frame, Transport

_SIZE = struct.Struct("!Q")
# Smaller parts are joined, to save system calls; larger ones go without a copy.
_JOIN_BELOW = 64 * 1024
# Memory grows with the bytes that have arrived, not with what a peer announces.
_READ_STEP = 4 * 1024 * 1024


class TcpConnection(Connection):
    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connected
        self._reader = connected.makefile("rb")

    def send(self, frames: Sequence[Frame]) -> None:
        pending = bytearray()
        for frame in frames:
            parts = [memoryview(frame.header), *frame.buffers]
            for size in (len(parts), *(part.nbytes for part in parts)):
                pending += _SIZE.pack(size)
            for part in parts:
                if part.nbytes < _JOIN_BELOW:
                    pending += part
                else:
                    self._socket.sendall(pending)
                    self._socket.sendall(part)
                    pending.clear()
        self._socket.sendall(pending)

    def receive(self) -> Sequence[Frame]:
        sizes = [self._read_size() for _ in range(self._read_size())]
        if not sizes:
            raise ConnectionError("the peer sent a frame without a header")
        header, *buffers = map(self._read, sizes)
        return [Frame(bytes(header), [memoryview(buffer) for buffer in buffers])]

    def close(self) -> None:
        # Only `shutdown` releases a thread that is blocked on the socket.
        with contextlib.suppress(OSError):  # closed already, at either end
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self._socket.close()

    def _read_size(self) -> int:
        return _SIZE.unpack(self._read(_SIZE.size))[0]

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            try:
                piece = self._reader.read(min(size - len(data), _READ_STEP))
            except ValueError as error:  # what a closed file raises
                raise ConnectionError("the connection is closed") from error
            if not piece:
                raise ConnectionError("the peer closed the connection")
            data += piece
        return data


class TcpTransport(Transport):
    # The kernel closes a dead process's sockets, and a listener accepts at any time.
    features = frozenset({Feature.FAILURE_DETECTION, Feature.DYNAMIC_MEMBERSHIP})

    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()

    def listen(self, endpoint: Endpoint, accept: Callable[[Connection], None]) -> str:
        listener = self._cleanup.enter_context(_bind(endpoint))
        stop, stopped = map(self._cleanup.enter_context, socket.socketpair())
        thread = threading.Thread(
            target=_accept_until,
            args=(stopped, listener, accept),
            name="tcp-example-listener",
            daemon=True,
        )
        thread.start()
        self._cleanup.callback(thread.join)
        self._cleanup.callback(stop.send, b"!")
        return f"{endpoint.advertised_host}:{listener.getsockname()[1]}"

    def connect(self, address: str, timeout: float) -> Connection:
        host, _, port = address.rpartition(":")
        return TcpConnection(socket.create_connection((host, int(port)), timeout))

    def close(self) -> None:
        self._cleanup.close()


def _bind(endpoint: Endpoint) -> socket.socket:
    family = socket.AF_INET6 if ":" in endpoint.bind_host else socket.AF_INET
    refusal = None
    for port in endpoint.ports:
        try:
            return socket.create_server((endpoint.bind_host, port), family=family)
        except OSError as error:
            refusal = error
    raise OSError(f"cannot listen at {endpoint}: {refusal}") from refusal


def _accept_until(
    stopped: socket.socket,
    listener: socket.socket,
    accept: Callable[[Connection], None],
) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(stopped, selectors.EVENT_READ)
        selector.register(listener, selectors.EVENT_READ)
        while all(key.fileobj is listener for key, _ in selector.select()):
            with contextlib.suppress(ConnectionError):  # the peer gave up first
                accept(TcpConnection(listener.accept()[0]))
