"""One worker's runtime: makes the parts, hands each its collaborators, and stops."""

import copy
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rpcbackends._group.connector import Connector
from rpcbackends._group.directory import Directory
from rpcbackends._group.group import Group, MembershipWatchers
from rpcbackends._group.joining.startup import Startup
from rpcbackends._group.joining.store import StoreAddress
from rpcbackends._group.leaving import GracefulShutdown, RingShutdown
from rpcbackends._group.remote_peer import RemotePeer
from rpcbackends._group.router import Router
from rpcbackends._options import RpcBackendOptions
from rpcbackends._process import run_all
from rpcbackends._protocol.members import Member, new_incarnation
from rpcbackends._protocol.messages import Copies
from rpcbackends._protocol.ring import LARGEST_MESH
from rpcbackends._runtime import status
from rpcbackends._runtime.calling.calls import Calls
from rpcbackends._runtime.calling.pending import PendingCalls
from rpcbackends._runtime.calling.sender import Sender
from rpcbackends._runtime.calling.streams import Streams
from rpcbackends._runtime.devices import parse_device_maps
from rpcbackends._runtime.extensions import Extension
from rpcbackends._runtime.futures import Future
from rpcbackends._runtime.modes import tidy_thread
from rpcbackends._runtime.observers import Observers
from rpcbackends._runtime.references import Handle, References
from rpcbackends._runtime.serving.actors import Actors
from rpcbackends._runtime.serving.invoker import Invoker
from rpcbackends._runtime.serving.job_table import JobTable
from rpcbackends._runtime.serving.producers import Producers
from rpcbackends._runtime.serving.replies import Replies
from rpcbackends._runtime.serving.runners import LoopRunner, PoolRunner
from rpcbackends._runtime.serving.server import Server
from rpcbackends._runtime.unread import UnreadErrors
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.timers import Timers
from rpcbackends._scheduling.waiting import Notifier, OpenWork
from rpcbackends._thread_count import follow_thread_count
from rpcbackends._wire import pickling
from rpcbackends._wire.allowlist import Allowlist
from rpcbackends._wire.buffers import pool
from rpcbackends._wire.names import Reference
from rpcbackends.errors import ShutdownError
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports import Feature, Transport

logger = RuntimeLogger(__name__)

_LOOP_PATIENCE = 0.25  # seconds for the event loop to end, however hasty the stop


class Agent:
    """Everything that `init_rpc` starts and `shutdown` stops. A process has one.

    Each part is given what it needs when it is made, and uses only parts that were made
    before it. The router and the group come first, so what they report to later parts,
    such as the loss of a worker, is passed on by the methods at the end of this class.
    Any thread may use it.
    """

    def __init__(
        self,
        name: str,
        store: StoreAddress,
        backend: str,
        transport: Transport,
        options: RpcBackendOptions,
        make_rref: Callable[[Handle], Reference],
        extensions: Iterable[Callable[["Agent"], Extension]],
    ) -> None:
        self.me = Member(name, store.rank, new_incarnation())
        self.backend = backend
        self.options = options = copy.copy(options)
        self.is_dynamic = store.world_size is None
        self.device_maps = parse_device_maps(options)
        listed = options.allowlist
        self.allowlist = None if listed is None else Allowlist(listed)
        self.observers = Observers(self.me, options.metrics)
        self.extensions: dict[str, Extension] = {}
        self.stopped = False
        self.on_stop: list[Callable[[], object]] = []
        # Each may briefly hold up the failing of a lost peer's calls, to say why.
        self.before_loss: list[Callable[[RemotePeer], None]] = []
        self.shutdown_error = functools.partial(
            ShutdownError, f"RPC was shut down on {name}"
        )
        self._store = store
        self._startup: Startup | None = None
        self._executors: list[Executor] = []
        self._stopping = threading.Lock()

        self.timers = Timers()
        self.work = OpenWork(Notifier())
        self.callbacks = self.new_executor("callbacks", options.num_worker_threads)
        self._make_group(transport)
        self._make_calling_side()
        self._make_serving_side()
        for make_extension in extensions:
            extension = make_extension(self)
            self.extensions[extension.key] = extension
            make_rref = extension.make_rref or make_rref
        self._make_rref = make_rref

    def _make_group(self, transport: Transport) -> None:
        # A large group links neighbours only, and makes other links when it needs them.
        size = self._store.world_size
        can_link_later = Feature.DYNAMIC_MEMBERSHIP in transport.features
        is_ring = (size or 0) > LARGEST_MESH and can_link_later
        self.watchers = MembershipWatchers(self.callbacks)
        self.directory = directory = Directory(self.me)
        self.router = router = Router(directory, self)
        self.group = group = Group(
            directory, router, self.timers, self.work.changed, self, size, is_ring
        )
        self.connector = Connector(group, transport, self.options, self._describe)
        self.leaving = (RingShutdown if is_ring else GracefulShutdown)(
            directory, group, router, self.work, self.is_dynamic
        )
        self.references = References(directory, group, router, self.callbacks)
        self.unread = UnreadErrors(self.references.when_dropped)

    def _make_calling_side(self) -> None:
        router, work, callbacks = self.router, self.work, self.callbacks
        self.pending = pending = PendingCalls(router, self.observers, self.timers, work)
        self._sender = sender = Sender(
            router, pending, self.extensions, self.device_maps
        )
        self.calls = Calls(
            pending, sender, self.references, self.extensions, self.unread, callbacks
        )
        self.streams = Streams(router, pending, sender, callbacks, work)

    def _make_serving_side(self) -> None:
        router, callbacks, allowlist = self.router, self.callbacks, self.allowlist
        references, options = self.references, self.options
        replies = Replies(router, self.unread)
        self.jobs = jobs = JobTable(
            router, replies, self.observers, callbacks, self.work
        )
        producers = Producers(jobs, replies, callbacks)
        invoker = Invoker(
            jobs, producers, self.observers, self.extensions, allowlist, callbacks
        )
        # This pool is not open work, as each of its jobs says for itself whether it is.
        self._workers = self._make_executor("worker", options.num_worker_threads, None)
        self._loop = LoopRunner("coroutines")
        runner = PoolRunner(self._workers, self._loop)
        self.actors = actors = Actors(
            router, references, jobs, allowlist, callbacks, self.pending.cancel
        )
        self._server = Server(
            self.directory, router, references, jobs, invoker, producers, runner, actors
        )

    def start(self) -> None:
        """Join the group. On failure, the caller stops the agent."""
        pickling.restrict(self.allowlist.find_class if self.allowlist else None)
        self._startup = Startup(
            self.directory,
            self.group,
            self.router,
            self.connector,
            self._store,
            self.backend,
            self.options,
        )
        self._startup.join()
        logger.info("%s is at %s", self.me.name, self.address)

    @shielded
    def wait_until_finished(self, timeout: float | None) -> None:
        """Serve until a graceful shutdown may go ahead."""
        # If this is a signal handler, the call beneath it cannot time itself out.
        self.pending.deadlines.watch(time.monotonic())
        self.streams.close_for_this_thread()
        for extension in self.extensions.values():
            extension.on_graceful_shutdown()
        self.leaving.wait_until_finished(timeout)

    @shielded
    def stop(self, why: str, *, patience: float = 0.0) -> None:
        """Leave at once. Running functions get `patience` seconds to end."""
        with self._stopping:
            if self.stopped:
                return
            self.stopped = True
        self.references.why_closed = self.shutdown_error
        error = self.shutdown_error
        run_all(
            [
                lambda: self.pending.close(error),
                lambda: self.streams.fail_all(error),
                lambda: self.leaving.say_goodbye(why),
                self.connector.abandon_handshakes,
                self.group.close,
                self.connector.close,
                *([] if self._startup is None else [self._startup.close]),
                self._workers.discard_queued,
                self._server.close,
                *(extension.close for extension in self.extensions.values()),
                lambda: self.references.close(error),
                lambda: _join_all(self.actors.close(error), patience),
                lambda: _join_all(self._loop.close(), max(patience, _LOOP_PATIENCE)),
                lambda: self._workers.close(patience),
                *(functools.partial(each.close, 1.0) for each in self._executors),
                self.timers.close,
                self.unread.close,
                *self.on_stop,
                pool.clear,
            ]
        )

    def disown(self) -> None:
        """Make the copy that a forked child inherited refuse to work."""
        self.stopped = True
        self.shutdown_error = self.references.why_closed = functools.partial(
            ShutdownError, "a forked child cannot use its parent's RPC"
        )
        self.connector.disown()

    def new_executor(self, name: str, size: int) -> Executor:
        """Return a pool that graceful shutdown waits for, and that stops with us."""
        executor = self._make_executor(name, size, self.work)
        self._executors.append(executor)
        return executor

    def _make_executor(self, name: str, size: int, work: OpenWork | None) -> Executor:
        most, timers = self.options.max_worker_threads, self.timers
        return Executor(
            name, size, most, timers, work, follow_thread_count, tidy_thread
        )

    def new_future(self) -> Future[Any]:
        """Return a future that belongs to no call, for its maker to complete."""
        return Future(self.calls.future_host)

    @property
    def address(self) -> str:
        return f"{self.backend}://{self.connector.address}"

    @shielded
    def counters(self) -> dict[str, int]:
        found = {"calls_in_flight": len(self.pending.table)}
        found.update(self.references.counters())
        for extension in self.extensions.values():
            found.update(extension.counters())
        return found

    def gauges(self) -> dict[str, int]:
        actors, jobs = self.actors.metrics(), list(self.jobs.unanswered.values())
        return {
            **self.counters(),
            "queued_calls": self._workers.queued,
            "actors": len(actors),
            "queued_actor_calls": sum(actor.queued for actor in actors),
            "open_streams": len(self.streams.open) + sum(j.is_stream for j in jobs),
        }

    def calls_in_flight(self) -> list[status.CallInfo]:
        return status.list_calls(
            self.pending.table.values(), self.jobs.unanswered.values()
        )

    def _describe(self, with_stacks: bool) -> dict[str, Any]:
        address, calls = self.connector.address, self.calls_in_flight()
        found = status.describe(
            self.directory, address, self.gauges(), calls, self.actors.metrics()
        )
        return {**found, "stacks": status.list_stacks()} if with_stacks else found

    # What the router asks, for the RRefs that messages carry.

    def export(self, rrefs: Sequence[Reference], to: Member, ordered: bool) -> Copies:
        return self.references.export(rrefs, to, ordered)

    def adopt(self, copies: Copies) -> list[Reference]:
        return list(map(self._make_rref, self.references.adopt(copies)))

    # What the group reports.

    def on_known(self, member: Member) -> None:
        self.references.on_member_known(member.incarnation)

    def on_joined(self, member: Member) -> None:
        self.watchers.tell(member, None)

    def on_lost(self, worker: int, peer: RemotePeer | None) -> None:
        self.connector.forget(worker)
        if self.stopped:
            return
        if peer is not None:
            for callback in self.before_loss:
                callback(peer)
            self.pending.fail_all(peer.lost_error, peer)
            self.streams.fail_all(peer.lost_error, peer)
            self._sender.on_lost(peer)
            self._server.on_lost(peer)
        if self.group.is_ending:
            return
        self.references.on_member_lost(worker)
        if peer is None:
            return
        is_surprise = peer.has_joined and not self.leaving.has_left(worker)
        level = logging.WARNING if is_surprise else logging.INFO
        logger.log(level, "%s: %s", self.me.name, peer.lost_error())
        for extension in self.extensions.values():
            extension.on_member_lost(peer.member)
        if peer.has_joined:
            self.watchers.tell(peer.member, peer.why_lost)


def _join_all(threads: list[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
