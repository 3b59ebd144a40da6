"""The real roster, ledger and vote of each worker, over real links and seeded faults.

A death or a cut may be noticed late, or by one worker alone.
"""

import collections
import itertools
import random

from rpcbackends._protocol import roster
from rpcbackends._protocol.ledger import Ledger
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import checked
from rpcbackends._protocol.vote import ShutdownVote
from tests.protocol.network import Network

MOST_WORKERS = 7
NEWS = {kind.__name__: kind for kind in roster.MESSAGES}


class Worker:
    def __init__(self, world, number, make_roster):
        self.world, self.id = world, number
        self.member = Member(f"worker{number}", number, number)
        self.roster = make_roster(self.member, self)
        self.ledger = Ledger(number, self.send_books, self.on_needed)
        self.vote = ShutdownVote()
        self.peers, self.lost = set(), set()  # connected, and forgotten
        self.to_forget, self.to_dial = [], []
        self.held_back = []  # until it has joined; then None
        self.handles = []  # (owner, value, hold or None)
        self.made, self.needed = set(), set()
        self.activity = 0
        self.is_ending = False

    # The roster's effects.

    def send(self, worker, message):
        self.post(worker, ("roster", type(message).__name__, message))

    def call_later(self, seconds, callback):
        self.world.timers.append((self, callback))

    def on_known(self, member):
        self.ledger.joined(member.incarnation)

    def on_dropping(self, worker, why):
        pass

    def on_lost(self, worker, why, flush):
        # No flush: a hang-up must be safe even if it loses the verdict.
        self.world.network.hang_up(self.id, worker)
        self.world.unnoticed.append((worker, self.id))
        self.to_forget.append(worker)

    # What the runtime does around the three.

    def post(self, worker, message, large=False):
        if worker != self.id:
            self.world.network.send(self.id, worker, message, large)

    def send_books(self, worker, entry):
        self.post(worker, ("ledger", entry))

    def on_needed(self, value, is_needed):
        (self.needed.add if is_needed else self.needed.remove)(value)

    def receive(self, sender, message):
        if self.roster.is_lost(sender):
            return
        if message[0] == "roster":
            self.roster.receive(sender, checked(message[2], NEWS[message[1]]))
        elif self.held_back is not None:
            self.held_back.append((sender, message))
        else:
            getattr(self, f"on_{message[0]}")(sender, *message[1:])

    def on_ledger(self, sender, entry):
        self.ledger.receive(sender, entry)

    def on_create(self, sender, value):
        self.activity += 1
        self.made.add(value)
        self.ledger.add_hold(value, value, sender)

    def on_copy(self, sender, owner, value, hold):
        self.activity += 1
        self.roster.learn(self.world.workers[owner].member)
        if hold is not None:
            self.ledger.take(owner, value, hold)
        self.handles.append((owner, value, None if owner == self.id else hold))

    def on_ballot(self, sender, *ballot):
        self.vote.receive(sender, *ballot)

    def on_goodbye(self, sender):
        self.is_ending = True

    def forget_one(self):
        worker = self.to_forget.pop(0)
        self.peers.discard(worker)
        self.lost.add(worker)
        self.ledger.lost(worker)

    def go_on_joining(self):
        if self.to_dial:
            self.world.dial(self, self.world.workers[self.to_dial.pop(0)])
            if not self.to_dial:
                self.roster.finish_dialling()
        elif self.roster.is_settled():
            held_back, self.held_back = self.held_back, None
            for sender, message in held_back:
                self.receive(sender, message)

    def go_on_voting(self):
        if self.vote.round and self.vote.awaited(self.peers):
            return
        if self.vote.round and self.vote.is_over():
            self.is_ending, message = True, ("goodbye",)
        else:
            message = "ballot", *self.vote.report(self.activity)
        for peer in self.peers:
            self.post(peer, message)


class World:
    def __init__(self, seed, *, dynamic, cuts, make_roster=roster.Roster):
        self.random = random.Random(seed)
        self.has_cuts, self.is_dynamic = cuts, dynamic
        self.make_roster = make_roster
        self.network = Network(self.random, range(MOST_WORKERS), self.deliver)
        self.network.open_pairs = set()
        self.workers, self.alive = [], []
        self.timers = []
        self.unnoticed = []  # (who could notice, whom it has lost)
        self.serials = itertools.count()
        self.freed = set()
        self.events = collections.Counter()
        for _ in range(2 if dynamic else 5):
            self.start_worker()
        if not dynamic:
            for worker in self.workers:
                worker.roster.expect(other.member for other in self.workers)
        self.settle()

    def deliver(self, sender, to, message):
        self.workers[to].receive(sender, message)

    def start_worker(self):
        worker = Worker(self, len(self.workers), self.make_roster)
        worker.to_dial = list(range(worker.id))
        if not worker.to_dial:
            worker.roster.finish_dialling()
        self.workers.append(worker)
        self.alive.append(worker)

    def dial(self, joiner, other):
        if joiner.roster.is_lost(other.id):
            return
        is_blocked = self.has_cuts and self.is_dynamic and self.random.random() < 0.03
        if (
            other not in self.alive
            or is_blocked
            or not other.roster.connect(joiner.member, joiner.id)
        ):
            joiner.roster.lose(other.id, "it cannot be reached")
            return
        other.peers.add(joiner.id)
        if joiner.roster.connect(other.member, other.id):
            joiner.peers.add(other.id)
            self.network.open_pairs.add(frozenset((joiner.id, other.id)))
        else:
            self.unnoticed.append((other.id, joiner.id))

    # What programs and fate do.

    def create(self, me, other):
        if other in me.peers:
            value = me.id, next(self.serials)
            me.ledger.take(other, value, value)
            me.handles.append((other, value, value))
            me.activity += 1
            me.post(other, ("create", value), self.random.random() < 0.5)

    def share(self, me, other):
        if me.handles:
            owner, value, _ = self.random.choice(me.handles)
            large, hold = self.random.random() < 0.5, None
            if large or other != owner:
                hold = me.id, next(self.serials)
                me.ledger.grant(owner, value, hold, other)
            me.activity += 1
            me.post(other, ("copy", owner, value, hold), large)

    def drop(self, me, other=None):
        if me.handles:
            hold = me.handles.pop(self.random.randrange(len(me.handles)))[2]
            if hold is not None:
                me.ledger.release(hold)

    def kill(self, me, other):
        if len(self.alive) > 2:
            self.share(me, other)
            self.die(self.random.choice([me, *self.alive[-2:]]))

    def die(self, worker):
        self.alive.remove(worker)
        self.network.kill(worker.id)
        witnesses = [w.id for w in self.alive if worker.id in w.peers]
        self.random.shuffle(witnesses)
        noticing = witnesses[: self.random.choice([1, 2, MOST_WORKERS])]
        self.unnoticed += [(witness, worker.id) for witness in noticing]
        self.events["deaths"] += 1
        self.events["deaths that some did not notice"] += noticing != witnesses

    def cut(self, me, other):
        if self.has_cuts and other in me.peers:
            self.network.open_pairs.discard(frozenset((me.id, other)))
            self.unnoticed.append((me.id, other))
            self.events["cuts"] += 1

    def join(self, me, other):
        if self.is_dynamic and len(self.workers) < MOST_WORKERS:
            self.start_worker()
            self.events["joins"] += 1

    def act(self):
        started = [w for w in self.alive if w.held_back is None]
        me = self.random.choice(started or self.alive)
        others = [
            w.id for w in self.workers if w is not me and me.roster.is_known(w.id)
        ]
        if started and others:
            actions = [
                self.create,
                self.share,
                self.drop,
                self.kill,
                self.cut,
                self.join,
            ]
            (action,) = self.random.choices(actions, [3, 12, 9, 0.4, 0.3, 0.8])
            action(me, self.random.choice(others))

    def step(self):
        chance, worker = self.random.random(), self.random.choice(self.alive)
        if chance < 0.02 and self.unnoticed:
            me, lost = self.unnoticed.pop(self.random.randrange(len(self.unnoticed)))
            if me < len(self.workers) and lost in self.workers[me].peers:
                self.notice(self.workers[me], lost)
        elif chance < 0.08 and worker.to_forget:
            worker.forget_one()
        elif chance < 0.12 and worker.held_back is not None:
            worker.go_on_joining()
        elif chance > 0.9995 and self.timers and self.has_cuts:
            self.fire_timer()  # sooner than an answer could come
        else:
            self.network.step()

    def notice(self, worker, lost):
        if worker in self.alive:
            worker.roster.lose(lost, "its connection ended")

    def fire_timer(self):
        worker, callback = self.timers.pop(0)
        if worker in self.alive:
            callback()

    def is_quiet(self):
        busy = any(w.to_forget or w.to_dial for w in self.alive)
        return not (busy or self.unnoticed) and self.network.is_quiet()

    def settle(self):
        """Run until nothing more happens, not even at a timeout."""
        for _ in range(2000):
            for _ in range(100):
                self.step()
            self.check_nothing_held_is_freed()
            if not self.is_quiet():
                continue
            if self.timers:
                for _ in range(len(self.timers)):
                    self.fire_timer()
            elif not self.notice_one_more() and all(
                w.held_back is None for w in self.alive
            ):
                return
        raise AssertionError("the group never settled")

    def notice_one_more(self):
        """Those who noticed a death may have died before they could tell anyone."""
        for worker in self.alive:
            for peer in worker.peers:
                if self.workers[peer] not in self.alive:
                    knowing = [
                        w for w in self.alive if w.id in worker.peers and peer in w.lost
                    ]
                    assert not knowing, f"{worker.id} never heard that {peer} is lost"
                    self.notice(worker, peer)
                    return True
        return False

    # The promises.

    def holders(self, owner):
        return [
            w
            for w in self.alive
            if w is not owner
            and w.roster.is_known(owner.id)
            and owner.roster.is_known(w.id)
        ]

    def check_nothing_held_is_freed(self):
        for owner in self.alive:
            own = {value for by, value, _ in owner.handles if by == owner.id}
            self.freed |= owner.made - owner.needed - own
            for holder in self.holders(owner):
                held = {value for by, value, _ in holder.handles if by == owner.id}
                assert not held & self.freed, f"{held & self.freed} was freed too early"

    def check_one_view(self):
        for worker in self.alive:
            view = worker.peers | {worker.id}
            for peer in worker.peers:
                theirs = self.workers[peer].peers | {peer}
                assert theirs == view, f"{worker.id} sees {view}, and {peer} {theirs}"
        if not self.has_cuts:
            everyone = {worker.id for worker in self.alive}
            assert self.alive[0].peers | {self.alive[0].id} == everyone

    def check_nothing_leaks(self):
        for owner in self.alive:
            wanted = {
                v
                for w in self.holders(owner)
                for by, v, _ in w.handles
                if by == owner.id
            }
            assert owner.needed == wanted, f"{owner.id} keeps {owner.needed - wanted}"

    def vote(self):
        for _ in range(200_000):
            if not (voting := [w for w in self.alive if not w.is_ending]):
                return
            if self.random.random() < 0.1:
                self.random.choice(voting).go_on_voting()
            elif self.random.random() < 0.001:
                self.random.choice([self.kill, self.cut])(voting[0], self.alive[-1].id)
            elif self.random.random() < 0.002 and self.network.is_quiet():
                if self.timers:
                    self.fire_timer()
                elif self.is_quiet():
                    self.notice_one_more()
            else:
                self.step()
        raise AssertionError("the shutdown never ended")

    def run(self):
        for _ in range(120):
            self.act()
            for _ in range(self.random.randrange(30)):
                self.step()
            self.check_nothing_held_is_freed()
        self.settle()
        self.check_one_view()
        self.check_nothing_leaks()
        for worker in self.alive:
            while worker.handles:
                self.drop(worker)
        self.settle()
        for worker in self.alive:
            assert (worker.ledger.owned_count, worker.ledger.held_count) == (0, 0)
        if not self.is_dynamic:
            self.vote()
