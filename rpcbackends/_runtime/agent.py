"""One worker's runtime: makes the parts, hands each its collaborators, and stops."""

import copy
import functools
import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any

from rpcbackends._group.connector import Connector
from rpcbackends._group.directory import Directory
from rpcbackends._group.group import Group, MembershipWatchers
from rpcbackends._group.joining.startup import Startup
from rpcbackends._group.joining.store import StoreAddress
from rpcbackends._group.leaving import Departure, RingDeparture
from rpcbackends._group.remote_peer import RemotePeer
from rpcbackends._group.router import Router
from rpcbackends._options import RpcBackendOptions
from rpcbackends._protocol.members import Member, new_incarnation
from rpcbackends._protocol.ring import LARGEST_MESH
from rpcbackends._runtime import futures, status
from rpcbackends._runtime.calling.calls import Calls
from rpcbackends._runtime.calling.streams import Streams
from rpcbackends._runtime.devices import parse_device_maps
from rpcbackends._runtime.extensions import Extension
from rpcbackends._runtime.loops import LazyLoop
from rpcbackends._runtime.modes import tidy_thread
from rpcbackends._runtime.observers import Observers
from rpcbackends._runtime.references import Handle, References
from rpcbackends._runtime.serving.actors import Actors
from rpcbackends._runtime.serving.producers import Producers
from rpcbackends._runtime.serving.replies import Replies
from rpcbackends._runtime.serving.server import Server
from rpcbackends._runtime.unread import UnreadErrors
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.timers import Timers
from rpcbackends._scheduling.waiting import Notifier, OpenWork
from rpcbackends._wire import pickling
from rpcbackends._wire.allowlist import Allowlist
from rpcbackends._wire.buffers import pool
from rpcbackends.errors import ShutdownError
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports import Feature, Transport

logger = RuntimeLogger(__name__)

_LOOP_PATIENCE = 0.25


class Agent:
    def __init__(
        self,
        name: str,
        store: StoreAddress,
        backend: str,
        transport: Transport,
        options: RpcBackendOptions,
        make_rref: Callable[[Handle], Any],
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
        self.on_stop: list[Callable[[], Any]] = []
        self.shutdown_error = functools.partial(
            ShutdownError, f"RPC was shut down on {name}"
        )
        self._store = store
        self._startup: Startup | None = None
        self._executors: list[Executor] = []
        self._stopping = threading.Lock()

        self.timers = timers = Timers()
        self.work = work = OpenWork(Notifier())
        self.workers = self.new_executor("worker", options.num_worker_threads)
        self.callbacks = self.new_executor("callbacks", options.num_worker_threads)
        self.watchers = MembershipWatchers(self.callbacks)
        self.directory = directory = Directory(self.me)
        self.router = router = Router(directory)
        size, can_dial = store.world_size, Feature.DYNAMIC_MEMBERSHIP
        is_ring = (size or 0) > LARGEST_MESH and can_dial in transport.features
        self.group = group = Group(
            directory, router, timers, work.changed, self, size, is_ring
        )
        self.connector = Connector(group, transport, options, self._describe)
        self.references = References(
            directory, group, router, self.callbacks, make_rref
        )
        self.unread = UnreadErrors(self.references.when_dropped)
        self.calls = Calls(
            router,
            self.references,
            self.extensions,
            self.device_maps,
            self.observers,
            self.unread,
            self.callbacks,
            timers,
            work,
        )
        self.replies = Replies(
            router, self.observers, self.unread, self.callbacks, work
        )
        self.streams = Streams(router, self.calls, self.callbacks, work)
        self.producers = Producers(router, self.replies, self.callbacks, work)
        self._loop = LazyLoop("coroutines")
        self.server = Server(
            directory,
            router,
            self.references,
            self.replies,
            self.producers,
            self._loop,
            self.observers,
            self.extensions,
            self.allowlist,
            self.workers,
            self.callbacks,
        )
        self.actors = Actors(
            router, self.references, self.server, self.replies, self.callbacks
        )
        self.departure = (RingDeparture if is_ring else Departure)(
            directory,
            group,
            router,
            self.replies.excuse_abandoned,
            work,
            self.is_dynamic,
        )
        for make_extension in extensions:
            extension = make_extension(self)
            self.extensions[extension.key] = extension

    def start(self) -> None:
        """Join the group. On failure, the caller stops the agent."""
        pickling.restrict(self.allowlist.find_class if self.allowlist else None)
        futures.binders[:] = [extension.bind for extension in self.extensions.values()]
        futures.unread_errors[:] = [self.unread]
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
        self.calls.watch_all_deadlines()
        self.streams.on_graceful_shutdown()
        for extension in self.extensions.values():
            extension.on_graceful_shutdown()
        self.departure.wait_until_finished(timeout)

    @shielded
    def stop(self, why: str, *, patience: float = 0.0) -> None:
        """Leave at once. Running functions get `patience` seconds to end."""
        with self._stopping:
            if self.stopped:
                return
            self.stopped = True
        self.references.why_closed = self.shutdown_error
        futures.binders.clear()
        futures.unread_errors.clear()
        try:
            self.calls.close(self.shutdown_error)
            self.streams.fail_all(self.shutdown_error)
            self.departure.say_goodbye(why)
        finally:
            self.connector.abandon_handshakes()
            self.group.close()
            self.connector.close()
            if self._startup is not None:
                self._startup.close()
            self.workers.discard_queued()
            self.producers.close()
            self.replies.unanswered.clear()
            for extension in self.extensions.values():
                extension.close()
            self.references.close(self.shutdown_error)
            self.actors.close(self.shutdown_error, patience)
            for thread in self._loop.close():
                if thread is not threading.current_thread():
                    thread.join(max(patience, _LOOP_PATIENCE))
            for executor in self._executors:
                executor.close(patience if executor is self.workers else 1.0)
            self.timers.close()
            self.unread.close()
            for callback in self.on_stop:
                callback()
            pool.clear()

    def disown(self) -> None:
        """Make the copy that a forked child inherited refuse to work."""
        self.stopped = True
        self.shutdown_error = self.references.why_closed = functools.partial(
            ShutdownError, "a forked child cannot use its parent's RPC"
        )
        futures.binders.clear()
        futures.unread_errors.clear()
        self.connector.disown()

    def new_executor(self, name: str, size: int) -> Executor:
        """Return a pool that graceful shutdown waits for, and that stops with us."""
        most = self.options.max_worker_threads
        executor = Executor(name, size, most, self.timers, self.work, tidy_thread)
        self._executors.append(executor)
        return executor

    @property
    def address(self) -> str:
        return f"{self.backend}://{self.connector.address}"

    @shielded
    def counters(self) -> dict[str, int]:
        found = {"calls_in_flight": len(self.calls.table), **self.references.counters()}
        for extension in self.extensions.values():
            found.update(extension.counters())
        return found

    def gauges(self) -> dict[str, int]:
        actors = self.actors.metrics()
        return {
            **self.counters(),
            "queued_calls": self.workers.queued,
            "actors": len(actors),
            "queued_actor_calls": sum(actor.queued for actor in actors),
            "open_streams": len(self.streams.open) + len(self.producers.open),
        }

    def calls_in_flight(self) -> list[status.CallInfo]:
        return status.list_calls(
            self.calls.table.values(), self.replies.unanswered.values()
        )

    def _describe(self) -> dict[str, Any]:
        address, calls = self.connector.address, self.calls_in_flight()
        return status.describe(
            self.directory, address, self.gauges(), calls, self.actors.metrics()
        )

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
            self.calls.fail_all(peer.lost_error, peer)
            self.streams.fail_all(peer.lost_error, peer)
            self.server.on_lost(peer)
            self.actors.on_lost(peer)
        if self.group.is_ending:
            return
        self.references.on_member_lost(worker)
        if peer is None:
            return
        is_surprise = peer.has_joined and not self.departure.has_left(worker)
        level = logging.WARNING if is_surprise else logging.INFO
        logger.log(level, "%s: %s", self.me.name, peer.lost_error())
        for extension in self.extensions.values():
            extension.on_member_lost(peer.member)
        if peer.has_joined:
            self.watchers.tell(peer.member, peer.why_lost)
