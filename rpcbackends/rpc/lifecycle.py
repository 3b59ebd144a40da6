"""Joining a group and leaving it."""

import atexit
import contextlib
import dataclasses
import enum
import operator
import re
import threading
from collections.abc import Callable

from rpcbackends import _process
from rpcbackends._arguments import check_seconds
from rpcbackends._group.joining import store
from rpcbackends._options import RpcBackendOptions
from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.current import (
    clear_agent,
    current_agent,
    find_agent,
    set_agent,
)
from rpcbackends._runtime.futures import collect_all
from rpcbackends._scheduling.executor import in_pool_thread
from rpcbackends._scheduling.signals import call_when_safe, interruptible, shielded
from rpcbackends._thread_count import note_thread_count
from rpcbackends.autograd import checkpoints, ddp, gradients
from rpcbackends.errors import RpcError, WorkerLostError
from rpcbackends.observe.report import report_failure
from rpcbackends.observe.tracebacks import attempt
from rpcbackends.rpc.extensions import extensions
from rpcbackends.rpc.rref import wrap_handle
from rpcbackends.transports import DEFAULT_BACKEND, Feature, Transport, load_transport

_WORKER_NAME = re.compile(r"[A-Za-z0-9_:.\-]{1,127}")
_EXIT_PATIENCE = 0.5

_starting = threading.Lock()


class BackendType(enum.StrEnum):
    """The built-in backends. `backend=` also takes the name of any installed one.

    Attributes:
        HYBRID: The default. It uses a Unix socket and shared memory within a host, and
            TCP between hosts.
        TCP: TCP alone, with or without mutual TLS. Choose it for workers of different
            users on one host, or for one path everywhere.
        GRPC: gRPC alone. Choose it for a network that passes only HTTP/2.
        PROCESS_GROUP: gloo's send and receive, for a trusted network where gloo is
            known to work. It has no TLS, cannot reconnect, and needs a `world_size`.
    """

    GRPC = "grpc"
    PROCESS_GROUP = "process_group"
    HYBRID = "hybrid"
    TCP = "tcp"


def init_rpc(
    name: str,
    backend: BackendType | str | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Join a group, and return when this worker can call every other.

    A process is in one group at a time, and can join another after `shutdown`.

    Args:
        name: A name that is unique in the group, of up to 127 letters, digits and
            characters from `_:.-`.
        backend: How messages travel. Every worker must give the same, and the default
            is `hybrid`.
        rank: A number that is unique in the group, counting from 0. With `env://` the
            default is the variable `RANK`.
        world_size: How many workers to wait for. With `env://` the default is the
            variable `WORLD_SIZE`. A group with no size is dynamic: workers join and
            leave at any time.
        rpc_backend_options: The other settings, including where the workers meet.

    Raises:
        RpcTimeoutError: Some ranks did not come within the option `init_timeout`.
        AuthenticationError: The workers' secrets differ.
        RpcError: The group cannot form, or this process is in one already.
    """
    join(name, backend, rank, world_size, rpc_backend_options)


def join(
    name: str,
    backend: str | None,
    rank: int,
    world_size: int | None,
    options: RpcBackendOptions | None,
    for_pool: Callable[[Agent], None] | None = None,
) -> None:
    """A pool's driver gets its agent before any message comes, in a dynamic group."""
    options = RpcBackendOptions() if options is None else options
    if not isinstance(options, RpcBackendOptions):
        raise TypeError(
            f"rpc_backend_options must be an RpcBackendOptions, not {options!r}"
        )
    options.validate()
    if not isinstance(name, str):
        raise TypeError(f"a worker's name must be a string, not {name!r}")
    if not _WORKER_NAME.fullmatch(name):
        raise ValueError(f"the worker name {name!r} must match {_WORKER_NAME.pattern}")
    if not isinstance(backend, str | None):
        raise TypeError(f"backend must be a BackendType or a name, not {backend!r}")
    backend = str(DEFAULT_BACKEND if backend is None else backend)
    transport = load_transport(backend)
    size = None if world_size is None else _integer("world_size", world_size)
    point = store.parse(options.init_method, _integer("rank", rank), size)
    if for_pool is not None:  # whatever WORLD_SIZE says
        point = dataclasses.replace(point, world_size=None)
    if (
        point.world_size is None
        and Feature.DYNAMIC_MEMBERSHIP not in transport.features
    ):
        raise ValueError(f"the {backend} backend needs a world_size")
    if options.tls is not None and Feature.TLS not in transport.features:
        raise ValueError(f"the {backend} backend has no TLS")
    while_starting = _process.Patches()  # `_start` itself needs the shield
    try:
        while_starting.add(_process.wrap_signal_handlers, call_when_safe)
        _start(name, point, backend, transport, options, for_pool)
    finally:
        while_starting.undo()


@shielded
def _start(
    name: str,
    point: store.StoreAddress,
    backend: str,
    transport: type[Transport],
    options: RpcBackendOptions,
    for_pool: Callable[[Agent], None] | None,
) -> None:
    with _starting:
        if (running := find_agent()) is not None:
            raise RpcError(
                f"RPC is already initialized, as {running.me.name}: call shutdown first"
            )
        agent = Agent(
            name, point, backend, transport(), options, wrap_handle, extensions
        )
        patches = _process.Patches()
        agent.on_stop.append(patches.undo)
        set_agent(agent)
    try:
        patches.add(_process.wrap_signal_handlers, call_when_safe)
        # Before joining, since a peer may call as soon as it is connected.
        patches.add(_process.wrap_checkpoints, *checkpoints.WRAPPERS)
        patches.add(_process.wrap_backward, gradients.divert_nested_backward)
        patches.add(_process.wrap_ddp_forward, ddp.watch_forward)
        patches.add(_process.wrap_collect_all, collect_all)
        patches.add(_process.wrap_set_num_threads, note_thread_count)
        if for_pool is not None:
            for_pool(agent)
        interruptible(agent.start)
        # After joining: a thread that awaits the GIL wakes once an interval, and on a
        # crowded host those waits are long.
        if options.switch_interval:
            patches.add(_process.shorten_switch_interval, options.switch_interval)
    except BaseException as error:
        # A failure spreads from worker to worker. Each passes on the first cause.
        leaving = agent.leaving
        if not (isinstance(error, WorkerLostError) and leaving.startup_failure):
            leaving.startup_failure = _summary(error)
        stop(agent, f"it could not start ({leaving.startup_failure})")
        raise


@shielded
def stop(agent: Agent, why: str, patience: float = 0.0) -> None:
    clear_agent(agent)
    agent.stop(why, patience=patience)


def is_initialized() -> bool:
    """Say whether this process is in a group."""
    return find_agent() is not None


@shielded
def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Leave the group, and undo the runtime's patches to Python and torch.

    A graceful shutdown goes on serving until every live worker has called it and no
    call is left anywhere. Dead workers are not waited for. In a dynamic group it waits
    only until this worker's own work is done. If it is interrupted, as by Ctrl-C, it
    leaves at once.

    Args:
        graceful: If False, leave at once. Calls that are still waiting then raise.
        timeout: Seconds after which to leave anyway. 0 means no limit.

    Raises:
        RpcTimeoutError: It left because the timeout passed.
        RpcError: A served function or a callback asked for a graceful shutdown, which
            would wait for that very code.
    """
    agent = current_agent()
    check_seconds("timeout", timeout)
    if not graceful:
        stop(agent, "it shut down without waiting")
        return
    if in_pool_thread():
        raise RpcError(
            "a graceful shutdown waits for every function and callback, so it cannot "
            "run inside one: signal the main thread, or pass graceful=False"
        )
    try:
        agent.wait_until_finished(timeout or None)
    except BaseException as error:
        stop(agent, f"it gave up a graceful shutdown ({_summary(error)})")
        raise
    stop(agent, "it shut down", patience=1.0)


class session(contextlib.ContextDecorator):
    """Call `init_rpc` on entering a `with` block, and always `shutdown` on leaving it.

    It takes the arguments of `init_rpc`. If the block ends normally or by
    `sys.exit(0)`, the shutdown is graceful. After an exception the worker leaves at
    once, and its peers get a `WorkerLostError` with the exception's first line. One
    traceback is logged, from the entry point to any remote frames, and the exception
    propagates.

    Args:
        reporter: A function that is given that exception, such as
            `sentry_sdk.capture_exception`. If it fails, that is logged and changes
            nothing.
    """

    # Not a generator, whose frames would be in the middle of that traceback.

    def __init__(
        self,
        name: str,
        backend: BackendType | str | None = None,
        rank: int = -1,
        world_size: int | None = None,
        rpc_backend_options: RpcBackendOptions | None = None,
        *,
        reporter: Callable[[BaseException], None] | None = None,
    ) -> None:
        if reporter is not None and not callable(reporter):
            raise TypeError(f"reporter must be callable, not {reporter!r}")
        self._arguments = name, backend, rank, world_size, rpc_backend_options
        self._reporter = reporter

    def __enter__(self) -> None:
        init_rpc(*self._arguments)

    @shielded
    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        agent = find_agent()
        if error is None or (isinstance(error, SystemExit) and not error.code):
            if agent is not None:
                shutdown()
            return
        if agent is not None:
            stop(agent, f"it failed with {_summary(error)}")
        who = f"worker {self._arguments[0]}"
        interruptible(report_failure, error, who, self._reporter)


def _summary(error: BaseException) -> str:
    first_line = attempt(lambda: str(error), "").partition("\n")[0][:500]
    text = f"{type(error).__name__}: {first_line}".removesuffix(": ")
    return text.encode(errors="backslashreplace").decode()


def _integer(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


# Registered at import, so that it runs after a program's own `atexit(shutdown)`.
@atexit.register
def _leave_at_exit() -> None:
    if (agent := find_agent()) is not None:
        stop(agent, "it exited without calling shutdown", patience=_EXIT_PATIENCE)


def _unlock_after_fork() -> None:
    global _starting
    _starting = threading.Lock()


_process.on_fork(in_child=_unlock_after_fork)
