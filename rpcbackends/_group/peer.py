"""A worker that messages can be sent to, and the limits on what may wait for it."""

import abc
import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rpcbackends._group.credits import Credits
from rpcbackends._protocol.frames import Kind
from rpcbackends._protocol.members import Member
from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.waiting import Notifier
from rpcbackends._wire.buffers import pool
from rpcbackends.errors import WorkerLostError

Deliver = Callable[["Peer", Kind, "bytes | memoryview", Sequence[memoryview]], None]

# A peer with less than this unacknowledged never waits, however slow the others are.
ALWAYS_ALLOWED_BYTES = 8 << 20


class Limits(NamedTuple):
    """Limits on the bytes that have been sent but not acknowledged."""

    own: float  # by this peer
    others: float  # by all the other peers together


TO_START = Limits(128 << 20, 256 << 20)  # work whose result would add to them
TO_SEND = Limits(256 << 20, 512 << 20)  # a result that is already there
TO_CALL = Limits(float("inf"), TO_SEND.others)  # credits bound the calls to one peer


class _Parked(NamedTuple):
    submit: Callable[..., None]
    task: Callable[[], Any]
    is_obsolete: Callable[[], bool] | None


class Peer(abc.ABC):
    """A worker as its callers and callees see it. Any thread may use it.

    Sending never blocks. Work that would add to a slow peer's backlog asks `has_room`
    first, and is parked until there is room, so that it holds no thread meanwhile.
    """

    def __init__(self, member: Member) -> None:
        self.member = member
        self.why_lost: str | None = None
        self.bytes_sent = self.bytes_received = 0
        self.is_behind = False  # a quick check: if False, `has_room` is True
        self._room_changed = Notifier()
        self.credits = Credits(self._room_changed)
        self._parked: collections.deque[_Parked] = collections.deque()

    def lost_error(self) -> WorkerLostError:
        name = self.member.name
        return WorkerLostError(f"worker {name!r} is gone: {self.why_lost}", name)

    @abc.abstractmethod
    def send(
        self, kind: Kind, body: bytes, buffers: Sequence[memoryview], small: bool
    ) -> None:
        """Queue a message without blocking. Small ones arrive in the order sent."""

    @shielded
    def allocate(self, size: int) -> memoryview:
        """Return memory for a buffer that will be sent to this peer."""
        return pool.allocate(size)

    def common_allocator(self) -> Callable[[int], memoryview | None] | None:
        """Return a source of memory that all peers like this one can read in place."""
        return None

    def is_small(self, body: bytes, buffers: Sequence[memoryview]) -> bool:
        return True

    def end(self, why: str) -> None:
        """Give the peer up."""
        return

    def reject(self, error: Exception) -> None:
        """Give the peer up, for sending what no worker would."""
        return

    def has_room(self, limits: Limits) -> bool:
        return True

    def wait_until_callable(self, timeout: float | None) -> bool:
        """Hold a caller back while too much waits. Then any call may go."""
        if self.credits.is_left and not self.is_behind:
            return True
        return self._room_changed.wait_for(self._is_callable, timeout)

    def park(
        self,
        submit: Callable[..., None],
        task: Callable[[], Any],
        is_obsolete: Callable[[], bool] | None = None,
    ) -> None:
        """Keep a task as data, and `submit` it when the peer has room or is lost."""
        if is_obsolete is not None:
            self._drop_obsolete()
        self._parked.append(_Parked(submit, task, is_obsolete))
        self._submit_next_parked()

    def _is_callable(self) -> bool:
        return self.credits.is_left and self.has_room(TO_CALL)

    def _on_more_room(self) -> None:
        self._room_changed.notify()
        self._submit_next_parked()

    def _submit_next_parked(self) -> None:
        if self._parked and self.has_room(TO_START):
            try:
                parked = self._parked.popleft()
            except IndexError:  # another thread took the last
                return
            parked.submit(self._run_parked, parked)

    def _run_parked(self, parked: _Parked) -> None:
        # Each task submits the next, so a long queue costs nothing while it waits.
        if self.has_room(TO_START):
            self._submit_next_parked()
            parked.task()
        else:
            self._parked.appendleft(parked)
            self._submit_next_parked()

    def _drop_obsolete(self) -> None:
        for parked in list(self._parked):
            if parked.is_obsolete is not None and parked.is_obsolete():
                with contextlib.suppress(
                    ValueError, IndexError
                ):  # it has been submitted
                    self._parked.remove(parked)


class Myself(Peer):
    """Calls to self take the same path as any other, less the link."""

    def __init__(self, member: Member, deliver: Deliver) -> None:
        super().__init__(member)
        self._deliver = deliver

    def send(
        self, kind: Kind, body: bytes, buffers: Sequence[memoryview], small: bool
    ) -> None:
        self._deliver(self, kind, body, buffers)


class LostPeer(Peer):
    """Explains errors. A group that workers keep joining would hoard whole peers."""

    def __init__(self, peer: Peer) -> None:
        super().__init__(peer.member)
        self.why_lost = peer.why_lost
        self.credits.close()

    def send(
        self, kind: Kind, body: bytes, buffers: Sequence[memoryview], small: bool
    ) -> None:
        raise self.lost_error()
