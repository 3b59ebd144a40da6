"""Seeded histories of RRefs being made, passed and dropped while workers die."""

import collections
import functools
import itertools
import random

import pytest

from rpcbackends._protocol.ledger import Ledger
from tests.protocol.network import Network

WORKERS = [1, 2, 3, 4, 5]


class World:
    def __init__(self, seed, ledger=Ledger):
        self.random = random.Random(seed)
        self.network = Network(self.random, WORKERS, self.deliver)
        self.ledgers = {
            me: ledger(me, functools.partial(self.send, me), self.on_needed)
            for me in WORKERS
        }
        for me, other in itertools.permutations(WORKERS, 2):
            self.ledgers[me].joined(other)
        self.serials = itertools.count()
        self.handles = {me: [] for me in WORKERS}  # (owner, value, hold or None)
        self.owner_of, self.needed, self.made, self.freed = {}, set(), set(), set()
        self.unnoticed = []  # (survivor, dead worker)
        self.events = collections.Counter()

    def send(self, me, to, message):
        self.network.send(me, to, ("ledger", message))

    def on_needed(self, value, needed):
        (self.needed.add if needed else self.needed.remove)(value)

    def deliver(self, source, me, message):
        match message:
            case "ledger", content:
                self.ledgers[me].receive(source, content)
            case "create", value:
                self.made.add(value)
                self.ledgers[me].add_hold(value, value, source)
            case "copy", owner, value, hold:
                if hold is not None:
                    self.ledgers[me].take(owner, value, hold)
                self.handles[me].append((owner, value, None if owner == me else hold))

    def create(self, me, other):
        value = (me, next(self.serials))
        self.owner_of[value] = other
        self.ledgers[me].take(other, value, value)
        self.handles[me].append((other, value, value))
        self.network.send(me, other, ("create", value), self.random.random() < 0.5)

    def share(self, me, other):
        if self.handles[me]:
            owner, value, _ = self.random.choice(self.handles[me])
            large, hold = self.random.random() < 0.5, None
            if large or other != owner:
                hold = (me, next(self.serials))
                self.ledgers[me].grant(owner, value, hold, other)
            self.network.send(me, other, ("copy", owner, value, hold), large)

    def drop(self, me, other=None):
        if handles := self.handles[me]:
            hold = handles.pop(self.random.randrange(len(handles)))[2]
            if hold is not None:
                self.ledgers[me].release(hold)

    def kill(self, me, other):
        if len(self.network.alive) > 2:
            # The worst moment: a copy is on its way, and so is the news of it.
            self.create(me, self.random.choice(sorted(self.network.alive - {me})))
            self.network.run_until(self.network.is_quiet)
            self.share(me, other)
            self.network.kill(me)
            self.handles[me] = []
            self.unnoticed += [(survivor, me) for survivor in self.network.alive]
            self.events["deaths"] += 1

    def notice(self, me=None, other=None):
        if self.unnoticed:
            self.random.shuffle(self.unnoticed)
            survivor, dead = self.unnoticed.pop()
            if survivor in self.network.alive:
                self.network.hang_up(survivor, dead)
                self.ledgers[survivor].lost(dead)

    def check_nothing_held_is_freed(self):
        held = {value for mine in self.handles.values() for _, value, _ in mine}
        for value in self.made:
            owner = self.owner_of[value]
            kept_there = any(found == value for _, found, _ in self.handles[owner])
            if value not in self.needed and not kept_there:
                self.freed.add(value)
            if value in self.freed and owner in self.network.alive:
                assert value not in held, f"{value} was freed too early"

    def run(self, deaths):
        actions = [self.create, self.share, self.drop, self.kill, self.notice]
        for _ in range(150):
            action = self.random.choices(actions, [2, 12, 11, 0.5 * deaths, 3])[0]
            action(*self.random.sample(sorted(self.network.alive), 2))
            for _ in range(self.random.randrange(12)):
                self.network.step()
                self.check_nothing_held_is_freed()
        while self.unnoticed:
            self.notice()
        self.network.run_until(
            lambda: self.check_nothing_held_is_freed() or self.network.is_quiet()
        )
        survivors = sorted(self.network.alive)
        wanted = {
            value
            for me in survivors
            for owner, value, _ in self.handles[me]
            if owner != me and owner in survivors
        }
        assert {v for v in self.needed if self.owner_of[v] in survivors} == wanted
        for me in survivors:
            while self.handles[me]:
                self.drop(me)
        self.network.run_until(self.network.is_quiet)
        for me in survivors:
            assert (self.ledgers[me].owned_count, self.ledgers[me].held_count) == (0, 0)


@pytest.mark.parametrize("deaths", [False, True], ids=["all-live", "deaths"])
@pytest.mark.parametrize("batch", range(4))
def test_a_value_is_kept_exactly_while_someone_holds_it(batch, deaths):
    freed = died = 0
    for seed in range(batch * 50, batch * 50 + 50):
        world = World(seed)
        try:
            world.run(deaths)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        freed, died = freed + len(world.freed), died + world.events["deaths"]
    assert freed > 100 and (died > 50) == deaths


class LedgerThatTrustsADeath(Ledger):
    """Releases a dead worker's holds without asking what it had passed on."""

    def _drop_holds_of_the_dead(self):
        self._reports_awaited.clear()
        super()._drop_holds_of_the_dead()


def test_the_simulation_catches_a_ledger_that_skips_the_audit():
    with pytest.raises(AssertionError, match="freed too early"):
        for seed in range(200):
            World(seed, LedgerThatTrustsADeath).run(deaths=True)
