"""Distributed reference counting, as a state machine with no I/O or lock.

An owner must keep a value while any worker has an RRef to it. A plain count fails: when
A passes a copy to B, B's "minus one" can reach the owner before A's "plus one", and the
count touches zero early. So copies are tracked by name.

Every copy outside its owner is a hold. A hold's id is `(parent, serial number)`, where
the parent is the worker that passed the copy on. A parent tells the owner of a new hold
before it releases its own, and the link keeps that order, so a value in use always has
some hold on record. A release that overtakes the news of its hold is kept, and cancels
it.

A parent can die after passing a copy on, before the owner hears of it. So the owner
keeps a dead worker's holds until it has audited that worker: every survivor lists the
copies that it got from there.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from rpcbackends._protocol.frames import ProtocolError
from rpcbackends._protocol.messages import Id, checked

_MOST_LISTED = 1024  # holds in one part of a report
_Holds = tuple[tuple[Id, Id], ...]


class Op(enum.IntEnum):
    """The first item of a message between ledgers. The comments give the rest."""

    HOLD = 0  # (value, hold, holder): a copy has been passed on
    RELEASE = 1  # (value, hold): a copy has been dropped
    AUDIT = 2  # (dead worker,): which of my values did you get from this worker?
    LIST = 3  # (dead worker, [(value, hold), ...]): a part of the answer
    REPORT = 4  # (dead worker,): the answer is complete


class _Account:
    """What an owner knows of one value. The value is needed while this exists."""

    __slots__ = ("holders", "released_early")

    def __init__(self) -> None:
        self.holders: dict[Id, int] = {}  # the worker that has each hold
        # Releases that overtook their HOLD. A dict, as the garbage collector visits
        # even an empty set.
        self.released_early: dict[Id, None] = {}


class Ledger:
    """One worker's record of the holds on its values, and of the holds that it has.

    `References` calls it under one lock. `send(worker, message)` must deliver exactly
    once and in order. `on_needed(value, is_needed)` is called when a value gains its
    first hold, and when it loses its last: never while a live worker has a copy.

    An audit asks every survivor, which is too costly for each loss in a large group.
    With `lazy_audit` it is put off until an account names the dead worker, since only
    such an account can be wrong.
    """

    def __init__(
        self,
        me: int,
        send: Callable[[int, tuple[Any, ...]], None],
        on_needed: Callable[[Id, bool], None],
        lazy_audit: bool = False,
    ) -> None:
        self._lazy_audit = lazy_audit
        self._unaudited: set[int] = set()  # dead workers
        self._me = me
        self._send = send
        self._on_needed = on_needed
        self._accounts: dict[Id, _Account] = {}
        self._held: dict[Id, tuple[int, Id]] = {}  # hold: (owner, value)
        self._live: set[int] = set()
        self._dead: set[int] = set()
        self._reports_awaited: set[tuple[int, int]] = set()  # (survivor, dead)
        # (owner, dead): more copies may come from a worker that is still live here.
        self._audits_postponed: set[tuple[int, int]] = set()
        self._listed: dict[tuple[int, int], dict[Id, Id]] = {}  # reports in progress

    @property
    def owned_count(self) -> int:
        return len(self._accounts)

    @property
    def held_count(self) -> int:
        return len(self._held)

    @property
    def hold_count(self) -> int:
        """The number of copies, elsewhere, of the values owned here."""
        return sum(len(account.holders) for account in self._accounts.values())

    def joined(self, worker: int) -> None:
        self._live.add(worker)

    def grant(self, owner: int, value: Id, hold: Id, holder: int) -> None:
        """Record a copy that is about to be sent. Our own hold must still stand."""
        if owner == self._me:
            self.add_hold(value, hold, holder)
        else:
            self._send(owner, (Op.HOLD, value, hold, holder))

    def take(self, owner: int, value: Id, hold: Id) -> None:
        """Record a copy that has arrived, or the first one, which `remote` makes."""
        if owner == self._me:
            self._remove_hold(value, hold)  # an owner needs no hold
        elif owner not in self._dead:
            self._held[hold] = owner, value

    def release(self, hold: Id) -> None:
        """Tell the owner that this worker has dropped a copy."""
        if (found := self._held.pop(hold, None)) is not None:
            owner, value = found
            self._send(owner, (Op.RELEASE, value, hold))

    def add_hold(self, value: Id, hold: Id, holder: int) -> None:
        if holder in self._unaudited or hold[0] in self._unaudited:
            self._audit()
        account = self._open_account(value)
        if hold in account.released_early:
            del account.released_early[hold]
        elif holder not in self._dead or self._reports_awaited:
            account.holders[hold] = holder
        self._close_if_empty(value)

    def receive(self, sender: int, message: Sequence[Any]) -> None:
        match message:
            case Op.HOLD, (int(), int()) as value, (int(), int()) as hold, int(holder):
                self.add_hold(value, hold, holder)
            case Op.RELEASE, (int(), int()) as value, (int(), int()) as hold:
                self._remove_hold(value, hold)
            case Op.AUDIT, int(dead) if dead in self._live:
                self._audits_postponed.add((sender, dead))
            case Op.AUDIT, int(dead):
                self._report(sender, dead)
            case Op.LIST, int(dead), holds:
                listed = self._listed.setdefault((sender, dead), {})
                listed.update((hold, value) for value, hold in checked(holds, _Holds))
            case Op.REPORT, int(dead):
                self._reconcile(sender, dead, self._listed.pop((sender, dead), {}))
                self._reports_awaited.discard((sender, dead))
                self._drop_holds_of_the_dead()
            case _:
                raise ProtocolError(
                    f"not a part of reference counting: {message!r:.80}"
                )

    def lost(self, dead: int) -> None:
        """A worker is gone, and none of its messages will be received any more."""
        was_auditing = bool(self._reports_awaited)
        self._live.discard(dead)
        self._dead.add(dead)
        self._held = {
            hold: entry for hold, entry in self._held.items() if entry[0] != dead
        }
        self._reports_awaited = {
            pair for pair in self._reports_awaited if pair[0] != dead
        }
        self._listed = {k: entry for k, entry in self._listed.items() if k[0] != dead}
        for owner, _ in [pair for pair in self._audits_postponed if pair[1] == dead]:
            self._audits_postponed.remove((owner, dead))
            self._report(owner, dead)
        self._unaudited.add(dead)
        if not self._lazy_audit or was_auditing or self._has_account_naming(dead):
            self._audit()

    def _has_account_naming(self, worker: int) -> bool:
        return any(
            worker in account.holders.values()
            or any(hold[0] == worker for hold in account.holders)
            or any(hold[0] == worker for hold in account.released_early)
            for account in self._accounts.values()
        )

    def _audit(self) -> None:
        # Audit every dead worker: a copy may have passed from one to another.
        while self._unaudited:
            dead = self._unaudited.pop()
            for survivor in self._live:
                self._reports_awaited.add((survivor, dead))
                self._send(survivor, (Op.AUDIT, dead))
            self._reconcile(self._me, dead, {})
        self._drop_holds_of_the_dead()

    def _report(self, owner: int, dead: int) -> None:
        """Answer an audit: list the copies of `owner`'s values got from `dead`."""
        holds = [
            (value, hold)
            for hold, (its_owner, value) in self._held.items()
            if its_owner == owner and hold[0] == dead
        ]
        for start in range(0, len(holds), _MOST_LISTED):
            self._send(owner, (Op.LIST, dead, holds[start : start + _MOST_LISTED]))
        self._send(owner, (Op.REPORT, dead))

    def _reconcile(self, holder: int, dead: int, listed: dict[Id, Id]) -> None:
        """Make the holds that `holder` got from `dead` exactly those listed."""
        for hold, value in listed.items():
            self._open_account(value).holders[hold] = holder
        for value, account in list(self._accounts.items()):
            for hold, its_holder in list(account.holders.items()):
                if its_holder == holder and hold[0] == dead and hold not in listed:
                    del account.holders[hold]
            self._close_if_empty(value)

    def _drop_holds_of_the_dead(self) -> None:
        """Finish the audits, unless a survivor has yet to report."""
        if self._reports_awaited:
            return
        dead = self._dead
        for value, account in list(self._accounts.items()):
            account.holders = {
                h: w for h, w in account.holders.items() if w not in dead
            }
            account.released_early = {
                hold: None for hold in account.released_early if hold[0] not in dead
            }
            self._close_if_empty(value)

    def _remove_hold(self, value: Id, hold: Id) -> None:
        account = self._open_account(value)
        if account.holders.pop(hold, None) is None:
            account.released_early[hold] = None
        self._close_if_empty(value)
        if hold[0] in self._unaudited:
            self._audit()

    def _open_account(self, value: Id) -> _Account:
        account = self._accounts.get(value)
        if account is None:
            account = self._accounts[value] = _Account()
            self._on_needed(value, True)
        return account

    def _close_if_empty(self, value: Id) -> None:
        account = self._accounts[value]
        if not account.holders and not account.released_early:
            del self._accounts[value]
            self._on_needed(value, False)
