"""The `grpc` backend: each connection is one two-way stream of proto/link.proto.

gRPC pulls messages from an iterator, where a connection is told to send. So `send`
queues frames, and blocks while an earlier batch is still queued. gRPC's own pings
detect a silent peer.
"""

import concurrent.futures
import errno
import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc

from rpcbackends import _process
from rpcbackends._protocol import packets
from rpcbackends._scheduling.threads import start_thread
from rpcbackends._tls import Tls, TlsContexts, read_pem
from rpcbackends._wire.buffers import keep_freed_memory_warm
from rpcbackends._wire.generated import link_pb2
from rpcbackends.errors import RpcError
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports.base import (
    Connection,
    Endpoint,
    Feature,
    Frame,
    Transport,
)
from rpcbackends.transports.grpc_packets import decode_packet, encode_packet
from rpcbackends.transports.sockets import (
    SILENCE_TIMEOUT,
    disown_sockets,
    join_address,
    no_free_port,
    split_address,
)

logger = RuntimeLogger(__name__)

_SERVICE = link_pb2.DESCRIPTOR.services_by_name["Link"]
_METHOD = _SERVICE.methods_by_name["Exchange"]
_MOST_MESSAGE_BYTES = packets.MOST_TABLE_BYTES + packets.MOST_BUFFER_BYTES + 64

_SMALL_PACKET_BYTES = 64 << 10
_MOST_QUEUED = 4

_STOP_GRACE = 0.5
# A link of ours goes quiet for as long as its calls take, so any ping is fine.
_COMMON_OPTIONS = [
    # The link has its own window, so gRPC need not find one by trial.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", _MOST_MESSAGE_BYTES),
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.max_receive_message_length", _MOST_MESSAGE_BYTES),
    ("grpc.max_send_message_length", _MOST_MESSAGE_BYTES),
]
_SERVER_OPTIONS = [
    ("grpc.http2.min_ping_interval_without_data_ms", 1),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.so_reuseport", 0),  # or two workers could share a port unawares
]
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel inherits a backoff
]

_started_in: int | None = None  # the process that first made a gRPC object


class _GrpcConnection(Connection):
    """Either end of an Exchange call. A thread of gRPC's drains `outgoing`."""

    label = "grpc"
    resumable = True
    is_reliable = True
    detects_silence = True

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Frame | list[Frame] | None] = queue.SimpleQueue()
        self._batch_slot = threading.Lock()  # held while a batch is in the queue
        self._closed = False
        self._incoming: Iterator[bytes] = iter(())
        self._cancel: Callable[[], Any] = lambda: None

    def attach(self, incoming: Iterator[bytes], cancel: Callable[[], Any]) -> None:
        self._incoming, self._cancel = incoming, cancel

    def outgoing(self) -> Iterator[bytes]:
        while frames := self._next_packet():
            message = encode_packet(frames)
            del frames
            yield message

    def _next_packet(self) -> list[Frame]:
        """Join what is queued: a message costs gRPC far more than a frame does."""
        frames: list[Frame] = []
        size = 0
        while not frames or (size < _SMALL_PACKET_BYTES and not self._queue.empty()):
            queued = self._queue.get()
            if queued is None:
                self._queue.put(None)
                break
            if isinstance(queued, Frame):
                frames.append(queued)
                size += len(queued.header) + sum(map(len, queued.buffers))
            else:
                self._free_batch_slot()
                return frames + queued
        return frames

    def _free_batch_slot(self) -> None:
        try:
            self._batch_slot.release()
        except RuntimeError:
            return  # `close` came first

    def send(self, frames: Sequence[Frame]) -> None:
        if not frames:
            return
        if not self._closed:
            self._batch_slot.acquire()
        if self._closed:
            raise ConnectionError("the gRPC stream is closed")
        self._queue.put(list(frames))

    def try_send(self, frame: Frame) -> bool:
        if self._queue.qsize() >= _MOST_QUEUED:
            return False
        self._queue.put(frame)
        return True

    def receive(self) -> Sequence[Frame]:
        try:
            return decode_packet(next(self._incoming))
        except StopIteration:
            raise ConnectionError("the gRPC stream ended") from None
        except grpc.RpcError as error:
            raise _connection_error(error) from None

    def close(self) -> None:
        self._closed = True
        self._queue.put(None)
        self._free_batch_slot()
        self._cancel()


def _connection_error(error: grpc.RpcError) -> ConnectionError:
    details = error.details() if isinstance(error, grpc.Call) else "it was cancelled"
    if os.strerror(errno.ECONNREFUSED) in (details or ""):
        return ConnectionRefusedError(details)
    return ConnectionError(f"the gRPC stream broke: {details}")


class _ThreadPerCall(concurrent.futures.ThreadPoolExecutor):
    """Runs each stream on a daemon thread: a pool's threads would hold up exit."""

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run() -> None:
            future.set_result(fn(*args, **kwargs))

        try:
            start_thread("grpc", run)
        except (RuntimeError, MemoryError) as error:  # it would end the server's thread
            logger.warning("cannot take a connection: %s", error)
            future.set_exception(error)
        return future


def _keepalive_options(silence_timeout: float) -> list[tuple[str, Any]]:
    # gRPC's own threads answer pings, so a peer that holds the GIL still does.
    interval = max(round(silence_timeout * 1000 / 4), 1)
    return [
        ("grpc.keepalive_time_ms", interval),
        ("grpc.keepalive_timeout_ms", 3 * interval),
        ("grpc.http2.ping_timeout_ms", 3 * interval),
    ]


def _credentials(tls: Tls) -> tuple[grpc.ServerCredentials, grpc.ChannelCredentials]:
    authority, certificate, key = map(
        read_pem, (tls.authority, tls.certificate, tls.key)
    )
    return (
        grpc.ssl_server_credentials([(key, certificate)], authority, True),
        grpc.ssl_channel_credentials(authority, key, certificate),
    )


class GrpcTransport(Transport):
    features = frozenset(Feature)

    def __init__(self) -> None:
        global _started_in
        if _started_in not in (None, os.getpid()):
            raise RpcError(
                "gRPC cannot start in a process that was forked after its parent had "
                "used it: start this process with the 'spawn' method instead"
            )
        _started_in = os.getpid()
        self._patches = _process.Patches()
        self._patches.add(_process.disable_grpc_fork_support)
        keep_freed_memory_warm()
        self._server: grpc.Server | None = None
        self._addresses: set[tuple[str, int]] = set()  # ours, and those that we dialled
        self._channel_options: list[tuple[str, Any]] = []
        self._channel_credentials: grpc.ChannelCredentials | None = None

    def listen(self, endpoint: Endpoint, accept: Callable[[Connection], None]) -> str:
        # First: gRPC would report a bad file only as a port that it cannot bind.
        tls = None if endpoint.tls is None else TlsContexts(endpoint.tls)

        def exchange(requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
            try:
                if tls is not None:
                    tls.check_dialler(map(os.fsdecode, context.peer_identities() or ()))
            except OSError as error:
                logger.warning("refused a connection: %s", error)
                context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
            stream = _GrpcConnection()
            stream.attach(requests, context.cancel)
            accept(stream)
            return stream.outgoing()

        options: list[tuple[str, Any]] = [
            *_COMMON_OPTIONS,
            *_keepalive_options(endpoint.silence_timeout or SILENCE_TIMEOUT),
        ]
        self._channel_options = options + _CHANNEL_OPTIONS
        credentials = None
        if endpoint.tls is not None:
            credentials, self._channel_credentials = _credentials(endpoint.tls)
            if name := endpoint.tls.server_name:
                self._channel_options.append(("grpc.ssl_target_name_override", name))
        methods: dict[str, Any] = {
            _METHOD.name: grpc.stream_stream_rpc_method_handler(exchange)
        }
        server = grpc.server(
            _ThreadPerCall(),
            [grpc.method_handlers_generic_handler(_SERVICE.full_name, methods)],
            options=options + _SERVER_OPTIONS,
        )
        for wanted in endpoint.ports:
            address = join_address(endpoint.bind_host, wanted)
            try:
                if credentials is None:
                    port = server.add_insecure_port(address)
                else:
                    port = server.add_secure_port(address, credentials)
            except RuntimeError:
                continue
            server.start()
            self._server = server
            self._addresses.add((endpoint.bind_host, port))
            return join_address(endpoint.advertised_host, port)
        raise no_free_port(endpoint)

    def connect(self, address: str, timeout: float) -> Connection:
        # A failure to connect shows at the first `receive`, in the handshake.
        host, port = split_address(address)
        for *_, target in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            self._addresses.add((str(target[0]), port))
        options, credentials = self._channel_options, self._channel_credentials
        if credentials is None:
            channel = grpc.insecure_channel(address, options)
        else:
            channel = grpc.secure_channel(address, credentials, options)
        stream = _GrpcConnection()
        method: Any = channel.stream_stream(f"/{_SERVICE.full_name}/{_METHOD.name}")
        stream.attach(method(stream.outgoing()), channel.close)
        return stream

    def disown(self) -> None:
        disown_sockets(self._addresses, self._addresses)

    def close(self) -> None:
        self._patches.undo()
        server, self._server = self._server, None
        if server is None:
            return
        try:
            # With no grace at all, gRPC prints a complaint in every peer.
            server.stop(_STOP_GRACE).wait(_STOP_GRACE + 1)
        except RuntimeError:  # a grace needs a thread, which Python refuses at exit
            server.stop(None)
