"""Drives the roster: keeps a peer for each member, and reports each change once."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from rpcbackends._group import io_threads
from rpcbackends._group.directory import Directory
from rpcbackends._group.io_threads import IoThreads
from rpcbackends._group.peer import Deliver
from rpcbackends._group.remote_peer import RemotePeer
from rpcbackends._group.router import Router
from rpcbackends._protocol import roster
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.ring import RingRoster
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.timers import Timers
from rpcbackends._scheduling.waiting import Notifier, blocking
from rpcbackends.observe.logs import RuntimeLogger

logger = RuntimeLogger(__name__)

THREAD_END_SECONDS = 5.0
_MOST_WITH_OWN_THREADS = 4  # workers in the group


class GroupListener(Protocol):
    """None of these may block. The first two run under the group's lock."""

    def on_known(self, member: Member) -> None: ...

    def on_joined(self, member: Member) -> None: ...

    def on_lost(self, worker: int, peer: RemotePeer | None) -> None:
        """Nothing more of the worker's will arrive. One never met has no peer."""


class Group:
    def __init__(
        self,
        directory: Directory,
        router: Router,
        timers: Timers,
        changed: Notifier,
        listener: GroupListener,
        size: int | None,
        is_ring: bool,
    ) -> None:
        self.me = directory.me
        self.is_ring = is_ring  # then a live peer is connected only on its first use
        self.timers = timers
        self.changed = changed
        self.deliver: Deliver = router.deliver
        self.live = directory.live
        self.is_leaving = False  # this worker
        self.is_ending = False  # the whole group, by its vote
        self._directory = directory
        self._router = router
        self._listener = listener
        self._lock = threading.Lock()
        self._roster = (RingRoster if is_ring else roster.Roster)(self.me, self)
        self._size = size
        self._io: IoThreads | None = None
        self._starting_io = threading.Lock()
        self._losses: list[tuple[int, str]] = []  # to act on outside the lock
        self._peers: list[RemotePeer] = []  # with those whose threads are still ending
        for message_type in roster.MESSAGES:
            router.route(message_type, self._on_news)

    @property
    def seniority(self) -> int:
        return self._roster.seniority

    @property
    def why_expelled(self) -> str | None:
        return self._roster.why_expelled

    @property
    def ring(self) -> RingRoster:
        assert isinstance(self._roster, RingRoster)
        return self._roster

    def linked(self) -> list[RemotePeer]:
        """Return the live peers that have, or are about to have, a connection."""
        return [peer for peer in list(self.live.values()) if peer.is_linked]

    def shared_io(self) -> IoThreads | None:
        """Threads of its own answer a peer soonest, so a few peers get those."""
        size = self._size or len(self.live) + 1
        if size <= _MOST_WITH_OWN_THREADS or not io_threads.IS_AVAILABLE:
            return None
        with self._starting_io:
            if self._io is None and not self.is_leaving:
                self._io = IoThreads(self.timers)
            return self._io

    @shielded
    def expect(self, members: list[Member]) -> None:
        """Make this a fixed group."""
        with self._changing() as changed:
            changed.expect(members)
            if self.is_ring:
                for peer in self._peers:
                    peer.has_joined = True
                    self.live[peer.member.incarnation] = peer

    @shielded
    def update(self, change: Callable[[roster.Roster], None]) -> None:
        with self._changing() as changed:
            change(changed)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[roster.Roster]:
        """Give the use of the roster, then act on what it decided."""
        with self._lock:
            yield self._roster
            losses, self._losses = self._losses, []
        for worker, why in losses:
            peer = self._directory.by_id.get(worker)
            if peer is None:
                self._listener.on_lost(worker, None)
            elif isinstance(peer, RemotePeer):
                peer.end_after_flush(why)
        self.changed.notify()

    def is_lost(self, worker: int) -> bool:
        return self._roster.is_lost(worker)

    @shielded
    def is_settled(self) -> bool:
        with self._lock:
            return self._roster.is_settled()

    def learn(self, members: Iterable[Member]) -> None:
        """Make a peer for any of these workers whose news has yet to arrive."""
        for member in members:
            if member.incarnation not in self._directory.by_id:
                with self._changing() as changed:
                    changed.learn(member)

    @shielded
    def admit(self, member: Member, seniority: int) -> RemotePeer | None:
        """Return the peer to start on a worker's first connection, if it may join."""
        with self._lock:
            if self.is_leaving or not self._roster.would_connect(member):
                return None
            rivals = self._directory.rivals(member)
        if self._router.myself in rivals:
            return None
        # A joiner has made sure that whoever had its name or rank is gone.
        for rival in rivals:
            rival.end("a new worker has taken its place")
        # So that its loss is reported before this arrival.
        for earlier in list(self._peers):
            is_alike = earlier.member.name == member.name or earlier in rivals
            if is_alike and earlier.why_lost is not None:
                earlier.join(THREAD_END_SECONDS)
        with self._changing() as changed:
            if self.is_leaving or not changed.connect(member, seniority):
                return None
            peer = self._directory.by_id[member.incarnation]
            assert isinstance(peer, RemotePeer)
            self._directory.add(peer)
            self.live[member.incarnation] = peer
            peer.has_joined = peer.is_linked = True
            self._peers = list(filter(RemotePeer.is_running, self._peers))
            self._listener.on_joined(member)
        return peer

    def forget(self, peer: RemotePeer) -> None:
        worker = peer.member.incarnation
        self._router.finish_delivering()
        with self._changing() as changed:
            if not (self.is_ring and self.is_leaving):  # it would seek new neighbours
                changed.lose(worker, peer.why_lost or "")
            self.live.pop(worker, None)
        self._listener.on_lost(worker, peer)
        with self._lock:
            self._directory.replace_by_lost(peer)
        self.changed.notify()

    def close(self) -> None:
        with self._lock:
            self.is_leaving = True
        peers = list(self._peers)
        for peer in peers:
            peer.end("this worker shut down")
        deadline = time.monotonic() + THREAD_END_SECONDS
        for peer in peers:
            peer.join(deadline - time.monotonic())
        with self._starting_io:
            if self._io is not None:
                self._io.close(deadline - time.monotonic())
        self._router.myself.credits.close()

    # The roster's effects, under the lock.

    def send(self, worker: int, message: Any) -> None:
        is_verdict = isinstance(message, roster.Out) and message.worker == worker
        if is_verdict and (peer := self.live.get(worker)) is not None:
            peer.verdict = message.why  # it may hang up before we take our leave
        if not (self.is_leaving or self.is_ending):
            self._router.tell(worker, message)

    def is_linked(self, worker: int) -> bool:
        return worker in self.live and self.live[worker].is_linked

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        self.timers.call_later(seconds, lambda: self.update(lambda _: callback()))

    def on_known(self, member: Member) -> None:
        peer = RemotePeer(member, self)
        self._peers.append(peer)
        self._directory.add(peer)
        self._listener.on_known(member)

    def let_hear(self, worker: int) -> None:
        if (peer := self.live.get(worker)) is not None:
            peer.flush_before_end = True

    def on_lost(self, worker: int, why: str) -> None:
        self._losses.append((worker, why))

    def _on_news(self, sender: Member, message: Any, payload: Any) -> None:
        with self._changing() as changed:
            changed.receive(sender.incarnation, message)


Watcher = Callable[[Member, str | None], None]


class MembershipWatchers:
    """Tells subscribers, in order, of the workers that join and are lost."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._watchers: dict[Watcher, None] = {}
        self._news: collections.deque[tuple[Watcher, Member, str | None]] = (
            collections.deque()
        )
        self._telling = threading.Lock()

    def add(self, watcher: Watcher) -> Callable[[], None]:
        self._watchers[watcher] = None
        return lambda: self._watchers.pop(watcher, None)

    def tell(self, member: Member, why_lost: str | None) -> None:
        for watcher in list(self._watchers):
            self._news.append((watcher, member, why_lost))
            self._executor.submit(self._tell_next)

    def _tell_next(self) -> None:
        with blocking(), self._telling:
            watcher, member, why_lost = self._news.popleft()
            try:
                if watcher in self._watchers:
                    watcher(member, why_lost)
            except BaseException as error:
                logger.failure("a membership callback failed", error)
