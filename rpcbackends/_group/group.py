"""Keeps a peer for each member of the roster, and reports each join and loss once.

The roster decides under a lock, but ending a peer takes other locks and calls back
here. So the roster's losses are only noted, and are carried out after the lock is
released. Every loss then takes the same path, whoever noticed it:

    RemotePeer.end -> its reader stops -> Group.forget -> GroupListener.on_lost

So the rest of the runtime hears of a loss after the last message from that worker.
"""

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
    """What the group tells the agent. None of these may block."""

    def on_known(self, member: Member) -> None:
        """A worker may now be sent messages. Runs under the group's lock."""

    def on_joined(self, member: Member) -> None:
        """A worker has connected to a group that is not a ring. Runs under the lock."""

    def on_lost(self, worker: int, peer: RemotePeer | None) -> None:
        """No more of the worker's messages will come. `peer` is None if never met."""


class Group:
    """Drives the roster, and is the only writer of the directory's remote peers.

    Readers, handshakes, the timer thread and `init_rpc` all call it. One lock guards
    the roster and the changes to the directory. The loss of a worker is reported before
    the join of another with the same name or rank, unless its reader hangs.
    """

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
        self.changed = changed  # notified of each join and loss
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
        self._losses: list[tuple[int, str, bool]] = []  # to act on outside the lock
        self._peers: list[RemotePeer] = []  # and the lost whose threads still run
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
        """Return the shared threads, or None in a small group: own ones are faster."""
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
        with self._changing_roster() as current:
            current.expect(members)
            if self.is_ring:
                for peer in self._peers:
                    peer.has_joined = True
                    self.live[peer.member.incarnation] = peer

    @shielded
    def update(self, change: Callable[[roster.Roster], None]) -> None:
        """Call `change` with the roster, under the lock."""
        with self._changing_roster() as current:
            change(current)

    @contextlib.contextmanager
    def _changing_roster(self) -> Iterator[roster.Roster]:
        """Yield the roster under the lock, then end the peers that it has lost."""
        with self._lock:
            yield self._roster
            losses, self._losses = self._losses, []
        for worker, why, flush in losses:
            peer = self._directory.by_id.get(worker)
            if peer is None:
                self._listener.on_lost(worker, None)
            elif flush and isinstance(peer, RemotePeer):
                peer.end_after_flush(why)
            else:
                peer.end(why)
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
                with self._changing_roster() as current:
                    current.learn(member)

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
        # Wait for a predecessor's reader, so its loss is reported before this join.
        for earlier in list(self._peers):
            is_alike = earlier.member.name == member.name or earlier in rivals
            if is_alike and earlier.why_lost is not None:
                earlier.join(THREAD_END_SECONDS)
        with self._changing_roster() as current:
            if self.is_leaving or not current.connect(member, seniority):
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
        """Report an ended peer to the roster and the listener. Once for each peer."""
        worker = peer.member.incarnation
        self._router.finish_delivering()
        with self._changing_roster() as current:
            # A ring would dial new neighbours, even as this worker leaves.
            if not (self.is_ring and self.is_leaving):
                current.lose(worker, peer.why_lost or "")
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

    # `roster.Effects`. Only the roster calls these, under the lock.

    def send(self, worker: int, message: tuple[Any, ...]) -> None:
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

    def on_dropping(self, worker: int, why: str) -> None:
        if isinstance(peer := self._directory.by_id.get(worker), RemotePeer):
            peer.note_dropped(why)

    def on_lost(self, worker: int, why: str, flush: bool) -> None:
        self._losses.append((worker, why, flush))

    def _on_news(self, sender: Member, message: roster.News, payload: object) -> None:
        with self._changing_roster() as current:
            current.receive(sender.incarnation, message)


# Called with the member, and why it was lost, or None if it has joined.
Watcher = Callable[[Member, str | None], None]


class MembershipWatchers:
    """Tells the program's callbacks of the workers that join and are lost.

    They run on the executor, one at a time and in the order of the events.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._watchers: dict[Watcher, None] = {}
        self._news: collections.deque[tuple[Watcher, Member, str | None]] = (
            collections.deque()
        )
        self._telling = threading.Lock()

    def add(self, watcher: Watcher) -> Callable[[], None]:
        """Subscribe, and return a function that unsubscribes."""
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
