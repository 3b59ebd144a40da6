"""One worker's runtime: it joins a group, routes messages, and stops."""

import copy
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from rpcbackends.core import current, extensions, status
from rpcbackends.core.calls import Calls
from rpcbackends.core.devices import parse_device_maps
from rpcbackends.core.leaving import Leaving
from rpcbackends.core.observers import Observers
from rpcbackends.core.references import Handle, References
from rpcbackends.core.serving import Server
from rpcbackends.errors import SerializationError, ShutdownError, WorkerLostError
from rpcbackends.joining.startup import Startup
from rpcbackends.joining.store import StoreAddress
from rpcbackends.mesh.group import Group
from rpcbackends.mesh.peer import Peer, RemotePeer
from rpcbackends.mesh.watchers import Watchers
from rpcbackends.options import RpcBackendOptions
from rpcbackends.protocol.chunks import MOST_BUFFERS, writable
from rpcbackends.protocol.kinds import Kind
from rpcbackends.protocol.members import Member, new_incarnation
from rpcbackends.protocol.packets import ProtocolError
from rpcbackends.scheduling.executor import Executor
from rpcbackends.scheduling.timers import Timers
from rpcbackends.transports import Transport
from rpcbackends.wire import pickling
from rpcbackends.wire.allowlist import Allowlist
from rpcbackends.wire.buffers import pool
from rpcbackends.wire.values import Encoded, Payload

logger = logging.getLogger(__name__)

Handler = Callable[[Member, Any, Payload], None]

_MOST_SMALL_RREFS = 256
_NO_VALUE = Encoded(None, pool.allocate)
# Messages that a graceful shutdown need not outlast.
_HOUSEKEEPING = frozenset({Kind.CREDIT, Kind.MEMBERSHIP, Kind.SHUTDOWN, Kind.RREF})


class _Packers(threading.local):
    def __init__(self) -> None:
        self.pack = msgpack.Packer().pack


_packers = _Packers()


class Agent:
    def __init__(
        self,
        name: str,
        point: StoreAddress,
        backend: str,
        transport: Transport,
        options: RpcBackendOptions,
        wrap_handle: Callable[[Handle], Any],
    ) -> None:
        self.me = Member(name, point.rank, new_incarnation())
        self.backend = backend
        self.options = options = copy.copy(options)
        self.is_dynamic = point.world_size is None
        self.device_maps, self.reverse_device_maps = parse_device_maps(options)
        listed = options.allowlist
        self.allowlist = None if listed is None else Allowlist(listed)
        self.observers = Observers(self.me, options.metrics)
        self.started = threading.Event()  # also set by a start that fails
        self.serving = self.stopped = False
        self.activity = 0  # changes with every message that is work
        self.shutdown_error = functools.partial(
            ShutdownError, f"RPC was shut down on {name}"
        )
        self._point = point
        self._startup: Startup | None = None
        self._handlers: dict[Kind, Handler] = {}
        self._executors: list[Executor] = []
        self._stopping = threading.Lock()

        self.timers = Timers()
        self.workers = self.new_executor("worker", options.num_worker_threads)
        self.callbacks = self.new_executor("callbacks", options.num_worker_threads)
        self.group = Group(self.me, transport, options, self.timers, self._deliver)
        self.group.on_join, self.group.on_loss = self._on_join, self._on_loss
        self.group.status = lambda: status.describe(self)
        self.watchers = Watchers(self.callbacks)
        self.references = References(self, wrap_handle)
        self.calls = Calls(self)
        self.server = Server(self)
        self.leaving = Leaving(self)
        self.on_message(Kind.CREDIT, self._on_credit)
        self.extensions: dict[str, extensions.Extension] = {}
        for extension in extensions.registered:
            self.extensions[extension.key] = extension(self)

    def start(self) -> None:
        """Join the group. On failure, the caller stops the agent."""
        startup = self._startup = Startup(
            self.group, self._point, self.backend, self.options
        )
        pickling.restrict(self.allowlist.find_class if self.allowlist else None)
        current.set_agent(self)
        if self.is_dynamic:
            startup.connect_to_dynamic_group()
        else:
            startup.connect_to_fixed_group()
            self.leaving.say_ready()
            startup.wait_until_all_ready(self.leaving.ready)
        logger.info("%s is at %s://%s", self.me.name, self.backend, self.group.address)
        self.serving = True
        self.started.set()

    def stop(self, why: str, *, patience: float = 0.0) -> None:
        """Leave at once. Running functions get `patience` seconds to end."""
        with self._stopping:
            if self.stopped:
                return
            self.stopped = True
        current.clear_agent(self)
        try:
            self.calls.fail_all(self.shutdown_error)
            self.leaving.say_goodbye(why)
        finally:
            self.group.close()
            if self._startup is not None:
                self._startup.close()
            self.workers.discard_queued()
            self.started.set()
            self.server.jobs.clear()
            for extension in self.extensions.values():
                extension.close()
            self.references.close(self.shutdown_error)
            for executor in self._executors:
                executor.close(patience if executor is self.workers else 1.0)
            self.timers.close()
            pool.clear()

    def disown(self) -> None:
        """Make the copy that a forked child inherited refuse to work."""
        self.stopped = True
        self.shutdown_error = functools.partial(
            ShutdownError, "a forked child cannot use its parent's RPC"
        )
        self.group.disown()

    def new_executor(self, name: str, size: int) -> Executor:
        """Return a pool that graceful shutdown waits for, and that stops with us."""
        executor = Executor(name, size, self.options.max_worker_threads, self.timers)
        self._executors.append(executor)
        return executor

    def is_idle(self) -> bool:
        return not self.calls.table and all(e.is_idle() for e in self._executors)

    def member(self, id: int) -> Member:
        return self.group.by_id[id].member

    def members(self) -> list[Member]:
        """Return the live workers, this one included, by rank."""
        peers = [self.group.myself, *self.group.live.values()]
        live = [peer.member for peer in peers if peer.why_lost is None]
        return sorted(live, key=lambda member: member.rank)

    def is_alive(self, id: int) -> bool:
        peer = self.group.by_id.get(id)
        return peer is not None and peer.why_lost is None

    def lost_error(self, id: int) -> WorkerLostError:
        if (peer := self.group.by_id.get(id)) is not None:
            return peer.lost_error()
        return WorkerLostError("a worker left the group before this one joined")

    def counters(self) -> dict[str, int]:
        found = {"calls_in_flight": len(self.calls.table), **self.references.counters()}
        for extension in self.extensions.values():
            found.update(extension.counters())
        return found

    def on_message(self, kind: Kind, handler: Handler) -> None:
        """Route a kind of message. Readers call `handler`, so it must not block."""
        self._handlers[kind] = handler

    def post(self, peer_id: int, kind: Kind, fields: Any, value: Any = None) -> None:
        """Send a one-way message, exactly once, without blocking."""
        peer = self._peer(peer_id)
        encoded = None if value is None else Encoded(value, peer.allocate)
        self.send(peer, kind, fields, encoded)

    def post_in_order(self, peer_id: int, kind: Kind, fields: Any) -> None:
        """Send housekeeping that nothing sent later may overtake."""
        body = msgpack.packb((fields, _NO_VALUE.content, None))
        self._peer(peer_id).send(kind, body, (), True)

    def send(self, peer: Peer, kind: Kind, fields: Any, encoded: Encoded | None) -> int:
        """Queue a message, and return its size."""
        if encoded is None:
            encoded = _NO_VALUE
        body, small = self.pack(peer, fields, encoded)
        peer.send(kind, body, encoded.buffers, small)
        return len(body) + sum(map(len, encoded.buffers))

    def pack(self, peer: Peer, fields: Any, encoded: Encoded) -> tuple[bytes, bool]:
        """Return a message's body, and whether it is small. It must then be sent."""
        self.activity += 1
        if len(encoded.buffers) > MOST_BUFFERS:
            raise SerializationError(f"a value has over {MOST_BUFFERS} large tensors")
        body = _packers.pack((fields, encoded.content, None))
        small = peer.is_small(body, encoded.buffers)
        if encoded.references:
            small = small and len(encoded.references) <= _MOST_SMALL_RREFS
            copies = self.references.export(encoded.references, peer.member, small)
            body = _packers.pack((fields, encoded.content, copies))
        return body, small

    def _peer(self, id: int) -> Peer:
        if (peer := self.group.by_id.get(id)) is None:
            raise self.lost_error(id)
        return peer

    def _deliver(
        self,
        peer: Peer,
        kind: Kind,
        body: bytes | memoryview,
        buffers: Sequence[memoryview],
    ) -> None:
        size = len(body)
        if buffers:
            size += sum(map(len, buffers))
            buffers = [writable(buffer) for buffer in buffers]
        peer.bytes_received += size
        if kind not in _HOUSEKEEPING:
            self.activity += 1
        try:
            fields, content, copies = msgpack.unpackb(
                body, use_list=False, strict_map_key=False
            )
            rrefs = self.references.adopt(copies) if copies else ()
            trusted = peer is self.group.myself
            payload = Payload(content, buffers, rrefs, size, trusted, peer)
            self._handlers[kind](peer.member, fields, payload)
        except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
            raise ProtocolError(
                f"a {kind.name} message is malformed: {error!r}"
            ) from error

    def _on_credit(self, sender: Member, amount: int, payload: Payload) -> None:
        self.group.by_id[sender.incarnation].credits.repay(amount)

    def _on_join(self, peer: RemotePeer) -> None:
        self.references.on_member_joined(peer.member)
        self.watchers.tell(peer.member, None)

    def _on_loss(self, peer: RemotePeer) -> None:
        if self.stopped:
            return
        self.calls.fail_all(peer.lost_error, peer)
        if self.leaving.is_group_ending:
            return
        level = logging.INFO if self.leaving.has_left(peer) else logging.WARNING
        logger.log(level, "%s: %s", self.me.name, peer.lost_error())
        self.references.on_member_lost(peer.member)
        for extension in self.extensions.values():
            extension.on_member_lost(peer.member)
        self.watchers.tell(peer.member, peer.why_lost)
