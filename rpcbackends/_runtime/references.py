"""The values behind RRefs, and the handles that keep them alive.

A value lives on its owner for as long as any worker has an RRef to it. On the owner,
an RRef simply refers to the value. Elsewhere it is a hold, which `_protocol/ledger.py`
counts without I/O. This module ties the ledger to Python's objects: it grants a hold
when an RRef is sent, releases one when an RRef is collected, and keeps a value while
the ledger says that it is needed.

Messages arrive in any order, so a value can be asked for before the `remote` call
that makes it. Each value is therefore an `Outcome`, made by whoever names it first.
"""

import functools
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from rpcbackends._group.directory import Directory
from rpcbackends._group.group import Group
from rpcbackends._group.router import Router
from rpcbackends._protocol.ledger import Ledger
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import Bookkeeping, Copies, Id, checked
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.outcome import MakeError, Outcome
from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.threads import start_thread
from rpcbackends._wire.values import Payload
from rpcbackends.errors import SerializationError
from rpcbackends.observe.logs import RuntimeLogger

logger = RuntimeLogger(__name__)

_MOST_ENTRIES = 128  # of the ledger's, in one message
_MOST_RELEASES = 512  # at a time
# A loop of short-lived RRefs should not pay for a message each time round.
_RELEASE_INTERVAL = 0.02


class Handle:
    """What one RRef object holds: the value on the owner, a hold elsewhere."""

    __slots__ = ("__weakref__", "creation", "id", "owner", "references", "value")

    def __init__(
        self,
        references: "References",
        owner: Member,
        id: Id,
        value: Outcome | None = None,
    ) -> None:
        self.references = references
        self.owner = owner
        self.id = id
        self.value = value
        self.creation: Outcome | None = None  # how `remote` ended, on its caller


class _Watch(weakref.ref[Any]):
    """A weak reference that is a key of its own, though others have its referent."""

    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__


class _WeakValues:
    """Unlike `WeakValueDictionary`, runs no Python when a value goes.

    A signal's exception is lost in a finalizer, along with the rest of its work.
    """

    def __init__(self) -> None:
        self._refs: dict[Id, weakref.ref[Outcome]] = {}

    def get(self, id: Id) -> Outcome | None:
        return None if (ref := self._refs.get(id)) is None else ref()

    def set(self, id: Id, value: Outcome) -> None:
        self._refs[id] = weakref.ref(value, functools.partial(self._refs.pop, id))

    def discard(self, id: Id) -> None:
        self._refs.pop(id, None)

    def items(self) -> list[tuple[Id, Outcome]]:
        found = [(id, ref()) for id, ref in self._refs.copy().items()]
        return [(id, value) for id, value in found if value is not None]


class References:
    """This worker's owned values and holds. Any thread may use it.

    It runs no user code: values are let go of on the callback pool. A thread of its own
    releases the holds of collected RRefs, in batches.
    """

    def __init__(
        self,
        directory: Directory,
        group: Group,
        router: Router,
        callbacks: Executor,
    ) -> None:
        self.why_closed: MakeError | None = None
        self._me = directory.me
        self._directory = directory
        self._group = group
        self._router = router
        self._callbacks = callbacks
        self._serials = itertools.count()
        self._lock = threading.Lock()
        self._ledger = self._new_ledger()
        self._outgoing: dict[int, list[tuple[Any, ...]]] = {}
        self._values = _WeakValues()
        self._needed: dict[Id, Outcome] = {}
        # Values that were mentioned before the `remote` that makes them arrived.
        self._unannounced = _WeakValues()
        self._holds: dict[weakref.ref[Handle], Id] = {}
        self._dropped: queue.SimpleQueue[weakref.ref[Any] | None] = queue.SimpleQueue()
        self._watched: dict[weakref.ref[Any], Callable[[], Any]] = {}
        self._lost: set[int] = set()
        self._closing = threading.Event()
        router.route(Bookkeeping, self._on_bookkeeping)
        self._thread = start_thread("rrefs", self._release_dropped)

    def counters(self) -> dict[str, int]:
        ledger = self._ledger
        return {"owned_rrefs": ledger.owned_count, "held_rrefs": ledger.held_count}

    @shielded
    def count_copies(self) -> int:
        """Return how many RRefs to this worker's values the others have."""
        with self._lock:
            return self._ledger.hold_count

    def new_id(self) -> Id:
        return self._me.incarnation, next(self._serials)

    def when_dropped(self, subject: Any, callback: Callable[[], Any]) -> None:
        """Once `subject` is collected, call back on a pool thread, not a finalizer."""
        self._watched[_Watch(subject, self._dropped.put)] = callback

    def own(self, value: Any) -> Handle:
        outcome = Outcome()
        outcome.settle(value)
        return Handle(self, self._me, self.new_id(), outcome)

    def first_handle(self, owner: Member, id: Id) -> Handle:
        """Make the handle that `remote` returns. Its hold has the value's own id."""
        with self._lock:
            if owner == self._me:
                return Handle(self, owner, id, self._value(id))
            return self._take(owner, id, id)

    def announce(self, id: Id, creator: Member) -> Outcome:
        """Return the outcome that an arriving `remote` call is to fill."""
        with self._lock:
            value = self._values.get(id)
            if value is None:
                self._values.set(id, value := Outcome())
            else:
                self._unannounced.discard(id)
            if creator != self._me:
                self._ledger.add_hold(id, id, creator.incarnation)
        return value

    def value(self, id: Id) -> Outcome:
        with self._lock:
            return self._value(id)

    def export(self, rrefs: Sequence[Any], to: Member, ordered: bool) -> Copies:
        """Grant holds for the RRefs of a message. See `ReferenceCounter.export`."""
        handles: list[Handle] = [rref._handle for rref in rrefs]
        if any(handle.references is not self for handle in handles):
            raise SerializationError("an RRef from before a shutdown cannot be sent")
        copies = []
        with self._lock:
            for handle in handles:
                owner, id, hold = handle.owner, handle.id, None
                if handle.value is not None and self._values.get(id) is None:
                    self._values.set(id, handle.value)
                if not (ordered and owner == to):
                    hold = self.new_id()
                    self._ledger.grant(owner.incarnation, id, hold, to.incarnation)
                copies.append((owner, id, hold))
            self._flush()
        return tuple(copies)

    def adopt(self, copies: Copies) -> list[Handle]:
        """Return a handle for each RRef of a message that has arrived."""
        self._group.learn([owner for owner, _, _ in copies])
        handles = []
        with self._lock:
            for owner, id, hold in copies:
                if owner != self._me:
                    handles.append(self._take(owner, id, hold or checked(hold, Id)))
                    continue
                handles.append(Handle(self, owner, id, self._value(id)))
                if hold is not None:
                    self._ledger.take(owner.incarnation, id, hold)
        return handles

    def on_member_known(self, worker: int) -> None:
        with self._lock:
            self._ledger.joined(worker)

    def on_member_lost(self, worker: int) -> None:
        with self._lock:
            self._lost.add(worker)
            self._ledger.lost(worker)
            self._flush()
            orphans = [v for id, v in self._unannounced.items() if id[0] == worker]
        for value in orphans:
            value.settle(failure=functools.partial(self._directory.lost_error, worker))

    def close(self, failure: MakeError) -> None:
        with self._lock:
            values = self._values.items()
            self._ledger = self._new_ledger()
            needed, self._needed = self._needed, {}
        for _, value in values:
            if not value.done:
                value.settle(failure=failure)
        del needed
        self._watched.clear()
        self._dropped.put(None)
        self._closing.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=1)

    def _new_ledger(self) -> Ledger:
        me, lazy_audit = self._me.incarnation, self._group.is_ring
        return Ledger(me, self._queue_entry, self._on_needed, lazy_audit)

    def _take(self, owner: Member, id: Id, hold: Id) -> Handle:
        handle = Handle(self, owner, id)
        # A handle can go inside any other code. This callback takes no lock there, and
        # is not Python, so no signal can land in it.
        self._holds[weakref.ref(handle, self._dropped.put)] = hold
        self._ledger.take(owner.incarnation, id, hold)
        return handle

    def _value(self, id: Id) -> Outcome:
        value = self._values.get(id)
        if value is None:
            self._values.set(id, value := Outcome())
            self._unannounced.set(id, value)
            if id[0] in self._lost:
                lost = functools.partial(self._directory.lost_error, id[0])
                value.settle(failure=lost)
        return value

    def _on_needed(self, id: Id, needed: bool) -> None:
        if needed:
            self._needed[id] = self._value(id)
        else:
            # A value's finalizer is user code, so a pool thread lets go of it.
            self._callbacks.submit(list.clear, [self._needed.pop(id)])

    def _on_bookkeeping(self, sender: Member, books: Bookkeeping, _: Payload) -> None:
        with self._lock:
            for entry in books.entries:
                self._ledger.receive(sender.incarnation, entry)
            self._flush()

    def _queue_entry(self, worker: int, entry: tuple[Any, ...]) -> None:
        self._outgoing.setdefault(worker, []).append(entry)

    def _flush(self) -> None:
        while self._outgoing:
            worker, entries = self._outgoing.popitem()
            for start in range(0, len(entries), _MOST_ENTRIES):
                part = tuple(entries[start : start + _MOST_ENTRIES])
                self._router.tell(worker, Bookkeeping(part))

    def _release_dropped(self) -> None:
        while (first := self._dropped.get()) is not None:
            try:
                self._release_from(first)
            except Exception as error:
                logger.failure("releasing RRefs failed", error)
            if self._dropped.empty():
                self._closing.wait(_RELEASE_INTERVAL)

    def _release_from(self, first: weakref.ref[Handle]) -> None:
        with self._lock:
            self._release(first)
            for _ in range(min(self._dropped.qsize(), _MOST_RELEASES)):
                if (gone := self._dropped.get()) is None:
                    self._dropped.put(None)
                    break
                self._release(gone)
            self._flush()

    def _release(self, gone: weakref.ref[Any]) -> None:
        if type(gone) is not _Watch:
            self._ledger.release(self._holds.pop(gone))
        elif (callback := self._watched.pop(gone, None)) is not None:
            self._callbacks.submit(callback)
