"""The real roster, ledger and vote of a ring, over links that are made on first use."""

import collections
import itertools
import random

from rpcbackends._protocol.ledger import Ledger
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import Ready
from rpcbackends._protocol.ring import RingRoster, RingVote, Tally

Books = collections.namedtuple("Books", "entry")
Copy = collections.namedtuple("Copy", "owner value hold")
Work = collections.namedtuple("Work", "hops")
Goodbye = collections.namedtuple("Goodbye", "")
HANDSHAKE_MESSAGES = 4


class Worker:
    def __init__(self, world, member, make_roster):
        self.world, self.id = world, member.incarnation
        self.roster = make_roster(member, self)
        self.ledger = Ledger(self.id, self.send_books, self.on_needed, lazy_audit=True)
        self.vote = RingVote(self.id, self.send)
        self.live, self.linked = {self.id: None}, set()
        self.handles, self.needed = [], set()
        self.activity = self.unacknowledged = self.voters = 0
        self.is_alive, self.is_voting, self.is_ending = True, False, False

    def send(self, worker, message):
        if not self.is_ending or type(message) is Goodbye:
            self.world.carry(self, self.world.workers[worker], message)

    def send_books(self, worker, entry):
        self.send(worker, Books(entry))

    def call_later(self, seconds, callback):
        self.world.timers.append((self, callback))

    def is_linked(self, worker):
        return worker in self.linked

    def on_known(self, member):
        self.live[member.incarnation] = None
        self.ledger.joined(member.incarnation)

    def on_dropping(self, worker, why):
        pass

    def on_lost(self, worker, why, flush):
        # No flush: a hang-up must be safe even if it loses the verdict.
        self.world.hang_up(self, self.world.workers[worker])
        self.world.later(self, lambda: self.forget(worker))

    def forget(self, worker):
        del self.live[worker]
        self.ledger.lost(worker)

    def on_needed(self, value, is_needed):
        (self.needed.add if is_needed else self.needed.remove)(value)

    def receive(self, sender, message):
        match message:
            case Books(entry):
                self.ledger.receive(sender, entry)
            case Copy(owner, value, hold):
                self.ledger.take(owner, value, hold)
                self.handles.append((owner, value, None if owner == self.id else hold))
            case Work(hops):
                assert not self.is_ending, "work came after the vote had ended"
                self.work(hops - 1)
            case Tally():
                self.vote.receive(message)
            case Goodbye():
                self.end()
            case Ready():
                self.roster.pass_on_ready()
            case _:
                self.roster.receive(sender, message)

    def work(self, hops):
        self.activity += 1
        if hops and (others := [w for w in self.live if w != self.id]):
            self.send(self.world.random.choice(others), Work(hops))

    def go_on_voting(self):
        while self.is_voting and self.is_alive and not self.is_ending:
            if len(self.live) != self.voters:
                self.voters = len(self.live)
                self.vote.follow(sorted(self.live))
            if self.vote.round and self.vote.awaited():
                return
            if self.vote.round and self.vote.is_over():
                self.end()
            elif self.unacknowledged:
                return
            else:
                self.vote.report(self.activity)

    def end(self):
        if not self.is_ending:
            self.is_ending = True
            for worker in list(self.linked):
                self.send(worker, Goodbye())


class World:
    def __init__(self, seed, size, make_roster=RingRoster):
        self.random = random.Random(seed)
        self.messages = 0
        self.channels = collections.defaultdict(collections.deque)
        self.events, self.timers, self.cuts = [], [], set()
        self.serials = itertools.count()
        members = [Member(f"worker{rank}", rank, rank) for rank in range(size)]
        self.workers = [Worker(self, member, make_roster) for member in members]
        for worker in self.workers:
            worker.roster.expect(members)

    @property
    def alive(self):
        return [worker for worker in self.workers if worker.is_alive]

    def start(self):
        for worker in self.workers:
            for neighbour in worker.roster.neighbours:
                self.link(worker, self.workers[neighbour])
        self.workers[0].roster.pass_on_ready()
        self.settle()

    def later(self, worker, event):
        self.events.append((worker, event))

    def link(self, one, other):
        if other.id in one.linked:
            return
        one.linked.add(other.id)
        self.messages += HANDSHAKE_MESSAGES
        is_cut = frozenset((one.id, other.id)) in self.cuts
        if is_cut or not other.is_alive or other.roster.is_lost(one.id):
            self.notice(one, other)
        else:
            other.linked.add(one.id)

    def carry(self, one, other, message):
        if not one.roster.is_lost(other.id) or other.id in one.linked:
            self.link(one, other)
            self.messages += 1
            one.unacknowledged += 1
            self.channels[one.id, other.id].append(message)
            self.later(None, lambda: self.deliver(one, other))

    def deliver(self, one, other):
        one.unacknowledged -= 1
        if channel := self.channels[one.id, other.id]:
            message = channel.popleft()
            is_open = frozenset((one.id, other.id)) not in self.cuts
            if is_open and other.is_alive and not other.roster.is_lost(one.id):
                other.receive(one.id, message)
                other.go_on_voting()
        one.go_on_voting()

    def notice(self, one, other):
        self.later(one, lambda: one.roster.lose(other.id, "its connection ended"))

    def hang_up(self, one, other):
        channel = self.channels[one.id, other.id]
        for _ in range(self.random.randint(0, len(channel))):
            channel.pop()
        one.linked.discard(other.id)
        if one.id in other.linked:
            self.notice(other, one)

    def kill(self, worker):
        worker.is_alive = False
        for other in list(worker.linked):
            self.hang_up(worker, self.workers[other])

    def cut(self, one, other):
        self.cuts.add(frozenset((one.id, other.id)))
        self.notice(one, other)

    def create(self, owner, holder):
        value = hold = owner.id, next(self.serials)
        owner.ledger.grant(owner.id, value, hold, holder.id)
        owner.send(holder.id, Copy(owner.id, value, hold))

    def share(self, one, other):
        if one.handles:
            owner, value, hold = self.random.choice(one.handles)
            if hold is not None and owner != other.id:
                hold = one.id, next(self.serials)
                one.ledger.grant(owner, value, hold, other.id)
                one.send(other.id, Copy(owner, value, hold))

    def drop(self, one, other=None):
        if one.handles:
            hold = one.handles.pop(self.random.randrange(len(one.handles)))[2]
            one.ledger.release(hold)

    def step(self):
        events = self.events
        index = self.random.randrange(len(events))
        events[index], events[-1] = events[-1], events[index]
        worker, event = events.pop()
        if worker is None:
            event()
        elif worker.is_alive:
            event()
            worker.go_on_voting()

    def settle(self):
        for _ in range(5_000_000):
            if self.events:
                self.step()
            elif self.timers:
                self.events, self.timers = self.timers, []
            else:
                return
        raise AssertionError("the group never settled")

    def vote(self):
        for worker in self.alive:
            worker.is_voting = True
            self.later(worker, lambda: None)
