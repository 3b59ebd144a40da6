"""The values behind RRefs, and the handles that keep them alive."""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rpcbackends.errors import SerializationError, WorkerLostError
from rpcbackends.protocol.kinds import Kind
from rpcbackends.protocol.ledger import Id, Ledger
from rpcbackends.protocol.members import Member
from rpcbackends.scheduling.outcome import Outcome
from rpcbackends.wire.values import Payload

if TYPE_CHECKING:
    from rpcbackends.core.agent import Agent

_MOST_RELEASES = 512  # in one message
# A loop of short-lived RRefs should not pay for a message each time round.
_RELEASE_INTERVAL = 0.005


class Handle:
    """What one RRef object holds: the value's cell on the owner, a hold elsewhere."""

    __slots__ = ("cell", "creation", "hold", "id", "owner", "references")

    def __init__(
        self, references: References, owner: Member, id: Id, cell: Outcome | None = None
    ) -> None:
        self.hold: Id | None = None
        self.references = references
        self.owner = owner
        self.id = id
        self.cell = cell
        self.creation: Outcome | None = None  # the outcome of `remote`, on its caller

    def __del__(self) -> None:
        # This can run inside any other code, so it takes no lock but the queue's.
        if self.hold is not None:
            self.references.dropped.put(self.hold)


class References:
    def __init__(self, agent: Agent, wrap: Callable[[Handle], Any]) -> None:
        self.agent = agent
        self.dropped: queue.SimpleQueue[Id | None] = queue.SimpleQueue()
        self._wrap = wrap
        self._me = agent.me
        self._serials = itertools.count()
        self._lock = threading.Lock()
        self._ledger = Ledger(
            agent.me.incarnation, self._queue_message, self._on_needed
        )
        self._outgoing: dict[int, list[tuple[Any, ...]]] = {}
        self._cells: weakref.WeakValueDictionary[Id, Outcome] = (
            weakref.WeakValueDictionary()
        )
        self._needed: dict[Id, Outcome] = {}
        # Values that were mentioned before the `remote` that makes them arrived.
        self._unannounced: weakref.WeakValueDictionary[Id, Outcome] = (
            weakref.WeakValueDictionary()
        )
        self._lost: set[int] = set()
        agent.on_message(Kind.RREF, self._on_message)
        self._thread = threading.Thread(
            target=self._release_dropped, name="rpcbackends-rrefs", daemon=True
        )
        self._thread.start()

    def counters(self) -> dict[str, int]:
        ledger = self._ledger
        return {"owned_rrefs": ledger.owned_count, "held_rrefs": ledger.held_count}

    def new_id(self) -> Id:
        return self._me.incarnation, next(self._serials)

    def own(self, value: Any) -> Handle:
        handle = Handle(self, self._me, self.new_id(), Outcome())
        assert handle.cell is not None
        handle.cell.settle(value)
        return handle

    def first_handle(self, owner: Member, id: Id) -> Handle:
        """Make the handle that `remote` returns. Its hold has the value's own id."""
        with self._lock:
            if owner == self._me:
                return Handle(self, owner, id, self._cell(id))
            return self._take(owner, id, id)

    def announce(self, id: Id, creator: Member) -> Outcome:
        """Return the cell that an arriving `remote` call is to fill."""
        with self._lock:
            cell = self._cells.get(id)
            if cell is None:
                cell = self._cells[id] = Outcome()
            else:
                self._unannounced.pop(id, None)
            if creator != self._me:
                self._ledger.add_hold(id, id, creator.incarnation)
        return cell

    def cell(self, id: Id) -> Outcome:
        with self._lock:
            return self._cell(id)

    def export(
        self, rrefs: Sequence[Any], to: Member, ordered: bool
    ) -> list[tuple[Any, ...]]:
        """Describe copies for a message. `ordered`: no release can overtake it."""
        handles: list[Handle] = [rref._handle for rref in rrefs]
        if any(handle.references is not self for handle in handles):
            raise SerializationError("an RRef from before a shutdown cannot be sent")
        described = []
        with self._lock:
            for handle in handles:
                owner, hold = handle.owner, None
                if handle.cell is not None:
                    self._cells[handle.id] = handle.cell
                if not (ordered and owner == to):
                    hold = self.new_id()
                    self._ledger.grant(
                        owner.incarnation, handle.id, hold, to.incarnation
                    )
                described.append((tuple(owner), handle.id, hold))
            self._flush()
        return described

    def adopt(self, described: Sequence[Sequence[Any]]) -> list[Any]:
        """Make the RRefs of a message as it arrives, whether or not it is ever read."""
        handles = []
        with self._lock:
            for fields, id, hold in described:
                owner = Member(*fields)
                if owner != self._me:
                    handles.append(self._take(owner, id, hold))
                    continue
                handles.append(Handle(self, owner, id, self._cell(id)))
                if hold is not None:
                    self._ledger.take(owner.incarnation, id, hold)
        return [self._wrap(handle) for handle in handles]

    def on_member_joined(self, member: Member) -> None:
        with self._lock:
            self._ledger.joined(member.incarnation)

    def on_member_lost(self, member: Member) -> None:
        with self._lock:
            self._lost.add(member.incarnation)
            self._ledger.lost(member.incarnation)
            self._flush()
            orphans = [
                c for id, c in self._unannounced.items() if id[0] == member.incarnation
            ]
        for cell in orphans:
            cell.settle(
                failure=functools.partial(self.agent.lost_error, member.incarnation)
            )

    def close(self, failure: Callable[[], BaseException]) -> None:
        with self._lock:
            cells = list(self._cells.values())
            self._ledger = Ledger(
                self._me.incarnation, self._queue_message, self._on_needed
            )
            needed, self._needed = self._needed, {}
        for cell in cells:
            if not cell.done:
                cell.settle(failure=failure)
        del needed
        self.dropped.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=1)

    def _take(self, owner: Member, id: Id, hold: Id) -> Handle:
        handle = Handle(self, owner, id)
        handle.hold = hold
        self._ledger.take(owner.incarnation, id, hold)
        return handle

    def _cell(self, id: Id) -> Outcome:
        cell = self._cells.get(id)
        if cell is None:
            cell = self._cells[id] = self._unannounced[id] = Outcome()
            if id[0] in self._lost:
                cell.settle(failure=functools.partial(self.agent.lost_error, id[0]))
        return cell

    def _on_needed(self, id: Id, needed: bool) -> None:
        if needed:
            self._needed[id] = self._cell(id)
        else:
            # A value's finalizer is user code, so a pool thread lets go of it.
            self.agent.callbacks.submit(list.clear, [self._needed.pop(id)])

    def _on_message(self, sender: Member, messages: Any, payload: Payload) -> None:
        with self._lock:
            for message in messages:
                self._ledger.receive(sender.incarnation, message)
            self._flush()

    def _queue_message(self, worker: int, message: tuple[Any, ...]) -> None:
        self._outgoing.setdefault(worker, []).append(message)

    def _flush(self) -> None:
        while self._outgoing:
            worker, messages = self._outgoing.popitem()
            with contextlib.suppress(WorkerLostError):  # its books died with it
                self.agent.post_in_order(worker, Kind.RREF, messages)

    def _release_dropped(self) -> None:
        while True:
            holds = [self.dropped.get()]
            while len(holds) < _MOST_RELEASES and not self.dropped.empty():
                holds.append(self.dropped.get())
            if None in holds:
                return
            with self._lock:
                for hold in filter(None, holds):
                    self._ledger.release(hold)
                self._flush()
            if self.dropped.empty():
                time.sleep(_RELEASE_INTERVAL)
