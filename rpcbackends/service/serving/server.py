"""`TensorServer`: its options, its handlers and its life cycle.

All servers of a process share one event loop, since grpc.aio copes with only one.
"""

import asyncio
import atexit
import contextlib
import functools
import ipaddress
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from torch import nn

from rpcbackends._arguments import check_positive
from rpcbackends._scheduling.waiting import wait_with
from rpcbackends._wire.buffers import keep_freed_memory_warm
from rpcbackends.observe.report import report_failure
from rpcbackends.service import frames
from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.identity import Endpoint, Identity, Tls, server_credentials
from rpcbackends.service.serving.admission import Admission, Limits
from rpcbackends.service.serving.calls import InputPriority, Servicer
from rpcbackends.service.serving.handlers import Handler
from rpcbackends.service.serving.modules.handler import ModuleHandler
from rpcbackends.service.serving.request import Request
from rpcbackends.service.stats import Stats

Servable = Handler | nn.Module | Callable[..., Any]

MAX_NAME_CHARACTERS = 256
# The time that last replies get to leave, and idle workers to end.
_CLOSING_SECONDS = 1.0

_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", frames.MAX_FRAME_BYTES),
    ("grpc.keepalive_time_ms", 100_000),
]


def as_handler(servable: Servable) -> Handler:
    if isinstance(servable, nn.Module):
        return ModuleHandler(servable)
    return servable if isinstance(servable, Handler) else Handler(servable)


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None)
    except socket.gaierror:
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


class TensorServer:
    """Serves named handlers, in background threads, to callers that sign requests.

    Use it in a `with` block, or call `start` and `stop`. If the block raises, the
    server stops at once, logs the exception, passes it to `reporter`, and lets it
    propagate.

    On a host other than loopback, a handler that callers could change is refused with
    `ValueError`, unless the server has `allow`, `authorize`, client certificates or
    `allow_anyone`. Such a handler has an optimizer, accumulated gradients or a
    `backward` function, or is a module that updates running statistics.

    `priority`, `input_priority` and `authorize` run on the thread that serves the
    network, so they must not block.

    Args:
        handlers: By name, each a `Handler`, a `ModuleHandler`, a module or a forward
            function.
        identity: The server's key. By default it makes a new one.
        host: The address to listen on. With a wildcard, give callers an address that
            reaches the server in place of the one in `endpoint`.
        port: The port to listen on, or 0 for any that is free.
        tls: The files with which to encrypt calls.
        limits: Bounds on what callers can make the server hold or do.
        workers: How many threads run handlers.
        priority: A function from a `Request` to a number. The highest goes first, and
            ties go in order of arrival.
        input_priority: A function of `(request, args, kwargs)`, whose result is added
            to the priority. It must not change the inputs. A request of over 2 MiB, or
            with over 8 KiB of plain data, competes for a place in a full queue by
            `priority` alone.
        priority_ageing: The priority that a request gains for each second that it
            waits.
        allow: The public keys that may call, or an `AllowList`. None allows any.
        allow_anyone: Let unknown callers change a handler, even beyond loopback.
        deny: Public keys that may not call. It wins over `allow`.
        authorize: A function from a `Request` to whether it may run, for rules that
            change or that depend on the method.
        drain_timeout: The seconds for which stopping waits for admitted calls.
        reporter: A function that gets the exception that ends the `with` block.

    Attributes:
        identity: The server's key.
    """

    def __init__(
        self,
        handlers: Mapping[str, Servable] | None = None,
        *,
        identity: Identity | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        tls: Tls | None = None,
        limits: Limits | None = None,
        workers: int = 4,
        priority: Callable[[Request], float] | None = None,
        input_priority: InputPriority | None = None,
        priority_ageing: float = 0.0,
        allow: Iterable[str] | None = None,
        allow_anyone: bool = False,
        deny: Iterable[str] = (),
        authorize: Callable[[Request], bool] | None = None,
        drain_timeout: float = 30.0,
        reporter: Callable[[BaseException], None] | None = None,
    ) -> None:
        check_positive(
            workers=workers,
            priority_ageing=priority_ageing or None,
            drain_timeout=drain_timeout or None,
        )
        if not 0 <= port < 65536:
            raise ValueError(f"port must be from 0 to 65535, not {port}")
        if not isinstance(handlers, Mapping | None):
            raise TypeError('handlers must be a dict, as in {"name": module}')
        if allow_anyone and allow is not None:
            raise ValueError("give an allow list or allow anyone, not both")
        self._knows_callers = any(
            rule is not None for rule in (allow, authorize, tls and tls.trusted)
        )
        self._allow_anyone = allow_anyone
        self.identity = identity or Identity.generate()
        self._host = f"[{host}]" if ":" in host and "[" not in host else host
        self._port = port
        self._credentials = server_credentials(tls) if tls else None
        self._workers = workers
        self._drain_timeout = drain_timeout
        self._reporter = reporter
        limits = limits or Limits()
        admission = Admission(self.identity, limits, allow, deny, authorize)
        self._servicer = Servicer(
            admission, limits, priority, input_priority, priority_ageing
        )
        self._lock = threading.RLock()
        self._handlers_lock = threading.Lock()
        self._resources = contextlib.ExitStack()
        self._endpoint: Endpoint | None = None
        self._stopped = threading.Event()
        for name, handler in (handlers or {}).items():
            self.add(name, handler)

    @property
    def endpoint(self) -> Endpoint:
        """The address that the server listens on, and its public key."""
        if self._endpoint is None:
            raise RuntimeError("the server has no endpoint until it has started")
        return self._endpoint

    @property
    def queue_depth(self) -> int:
        """The number of requests that are arriving or waiting."""
        return self._servicer.scheduler.depth

    def stats(self) -> Stats:
        """Return the counts of calls. Unverified ones are in the total alone."""
        return self._servicer.stats.snapshot()

    def prometheus_collector(self) -> Any:
        """Return a collector to register with prometheus-client.

        It needs the `prometheus` extra. It exports totals, with the prefix
        `rpcbackends_service_`: `calls_total` by `code`, `forwards_total`,
        `backwards_total`, `bytes_in_total`, `bytes_out_total`, the histogram
        `call_seconds`, and `queue_depth`.
        """
        from rpcbackends.service.prometheus import StatsCollector

        return StatsCollector(self.stats, lambda: self.queue_depth)

    def add(self, name: str, handler: Servable) -> None:
        """Serve `handler` from now on, in place of any other of that name."""
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARACTERS:
            raise ValueError(
                f"a handler's name has 1 to {MAX_NAME_CHARACTERS} characters, "
                f"unlike {name!r}"
            )
        handler = as_handler(handler)
        is_open = not (self._knows_callers or self._allow_anyone)
        if is_open and handler._may_learn() and not _is_loopback(self._host):
            raise ValueError(
                f"anyone who reaches {self._host} could change {name!r}, through its "
                "Backward or its running statistics. List the callers (`allow`; for "
                "serve, --allow or --allow-file), or say that this is meant "
                "(`allow_anyone=True`; --allow-anyone)"
            )
        with self._handlers_lock:
            self._publish({**self._servicer.handlers, name: handler})

    def remove(self, name: str) -> None:
        """Refuse new calls to a handler. Those already admitted go on."""
        with self._handlers_lock:
            handlers = dict(self._servicer.handlers)
            del handlers[name]
            self._publish(handlers)

    def _publish(self, handlers: dict[str, Handler]) -> None:
        self._servicer.handlers = handlers
        self._servicer.revision += 1

    def start(self) -> Self:
        """Listen and serve in the background. A server starts only once."""
        with self._lock, contextlib.ExitStack() as resources:
            if self._endpoint is not None or self._stopped.is_set():
                raise RuntimeError("a server starts only once: make a new one")
            keep_freed_memory_warm()
            self._loop = resources.enter_context(shared_loop())
            port = self._run(self._listen())
            self._servicer.scheduler.start(self._workers)
            self._endpoint = Endpoint(f"{self._host}:{port}", self.identity.public_key)
            self._resources = resources.pop_all()
            atexit.register(self._stop_at_exit)
        return self

    def stop(self, drain_timeout: float | None = None) -> None:
        """Refuse new calls, let admitted ones finish, and close. May be repeated.

        The standard gRPC health check fails from the moment that this is called.

        Args:
            drain_timeout: The seconds to wait, in place of the server's own setting.
        """
        timeout = self._drain_timeout if drain_timeout is None else drain_timeout
        with self._lock:
            if self._endpoint is None or self._stopped.is_set():
                self._stopped.set()
                return
            atexit.unregister(self._stop_at_exit)
            with self._resources:
                self._resources.callback(self._stopped.set)
                try:
                    self._run(self._drain(timeout))
                finally:  # Ctrl-C ends the draining, not the closing.
                    self._run(self._close())
                    self._servicer.scheduler.close(_CLOSING_SECONDS)
                    self._servicer.admission.hasher.close()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the server has stopped, and say whether it has."""
        return wait_with(self._stopped.wait, timeout)

    def __enter__(self) -> Self:
        is_running = self._endpoint is not None and not self._stopped.is_set()
        return self if is_running else self.start()

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.stop()
            return
        try:
            self.stop(0)
        finally:
            report_failure(error, "The tensor server's block", self._reporter)

    def _stop_at_exit(self) -> None:
        self.stop(0)

    def _run(self, coroutine: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _listen(self) -> int:
        server = grpc.aio.server(options=_GRPC_OPTIONS)
        # On the wire these are streams all the same. A returned frame leaves in one
        # write with the status, which a written one does not.
        methods: dict[str, Any] = {
            name: grpc.stream_unary_rpc_method_handler(
                functools.partial(self._servicer.serve, method)
            )
            for method, name in frames.METHOD_NAMES.items()
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(frames.SERVICE_NAME, methods)]
        )
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        await self._health.set(
            frames.SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING
        )
        address = f"{self._host}:{self._port}"
        try:
            if self._credentials is None:
                port = server.add_insecure_port(address)
            else:
                port = server.add_secure_port(address, self._credentials)
        except RuntimeError as error:
            raise OSError(
                f"cannot listen on {address}: the port is taken, the host is not "
                "this machine, or the TLS files do not match"
            ) from error
        await server.start()
        self._server = server
        return port

    async def _drain(self, timeout: float) -> None:
        self._servicer.is_draining = True
        await self._health.enter_graceful_shutdown()
        await self._servicer.finish_calls(timeout)

    async def _close(self) -> None:
        for call in list(self._servicer.calls):
            call.interrupt(ServiceError(ReturnCode.NOT_SERVING, "the server stopped"))
        await self._server.stop(_CLOSING_SECONDS)
        del self._server


_lock = threading.Lock()
_running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
_users = 0


@contextlib.contextmanager
def shared_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Keep the loop running. Its thread ends when the last user leaves."""
    global _running, _users
    with _lock:
        if _running is None:
            loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
            name = "rpcbackends-service-loop"
            thread = threading.Thread(target=_run, args=[loop], name=name, daemon=True)
            thread.start()
            _running = loop, thread
        loop, thread = _running
        _users += 1
    try:
        yield loop
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _running = None
                loop.call_soon_threadsafe(loop.stop)
                thread.join()


def _run(loop: asyncio.AbstractEventLoop) -> None:
    # Leaving the runner cancels the tasks that remain, and closes the loop.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
