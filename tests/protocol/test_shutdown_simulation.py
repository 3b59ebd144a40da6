"""Seeded histories of workers that shut down while calls beget further calls."""

import random

import pytest

from rpcbackends._protocol.vote import ShutdownVote
from tests.protocol.network import Network

WORKERS = [0, 1, 2, 3]


class Worker:
    def __init__(self, me, world, vote):
        self.me, self.world, self.vote = me, world, vote
        self.peers = set(WORKERS) - {me}
        self.jobs = 3  # the program's own, and then those that others send
        self.activity = 0
        self.is_voting = self.has_stopped = self.has_heard_goodbye = False

    def act(self):
        world = self.world
        if self.jobs:
            self.jobs -= 1
            # Nobody waits for an answer, as after a timeout: the hardest case.
            if self.peers and world.random.random() < 0.8:
                self.activity += 1
                to = world.random.choice(sorted(self.peers))
                world.unfinished.append((self.me, to))
                world.network.send(self.me, to, ("call",), world.random.random() < 0.5)
        elif not self.is_voting:
            links = [world.network.links[self.me, peer] for peer in self.peers]
            if all(link.is_bulk_drained() for link in links):
                self.is_voting = True
                self.tell_all("report", *self.vote.report(self.activity))
        if self.has_heard_goodbye or (
            self.is_voting and not self.vote.awaited(self.peers)
        ):
            self.is_voting = False
            if self.has_heard_goodbye or self.vote.is_over():
                self.has_stopped = True
                world.on_stop()
                self.tell_all("goodbye")

    def tell_all(self, *message):
        for peer in self.peers:
            self.world.network.send(self.me, peer, message)

    def receive(self, sender, message):
        match message:
            case ("call",):
                self.world.unfinished.remove((sender, self.me))
                self.activity += 1
                self.jobs += 1
            case "report", round, active:
                self.vote.receive(sender, round, active)
            case ("goodbye",):
                self.has_heard_goodbye = True


class World:
    def __init__(self, seed, vote=ShutdownVote):
        self.random = random.Random(seed)
        self.workers = [Worker(me, self, vote()) for me in WORKERS]
        self.network = Network(
            self.random,
            WORKERS,
            lambda by, to, what: self.workers[to].receive(by, what),
        )
        self.unfinished = []  # calls on their way
        self.victim = None

    def on_stop(self):
        if self.victim is None:
            assert not self.unfinished, "a worker stopped with a call on its way"
            assert not any(w.jobs for w in self.workers), "a worker stopped amid work"

    def run(self, victim=None):
        death, unaware = self.random.randrange(1200), []
        for step in range(100_000):
            running = [
                worker
                for worker in self.workers
                if worker.me in self.network.alive and not worker.has_stopped
            ]
            if not running:
                return
            if victim is not None and step == death:
                self.victim = victim
                self.network.kill(victim)
                unaware = [w for w in self.workers if w.me != victim]
            elif unaware and self.random.random() < 0.02:
                survivor = unaware.pop(self.random.randrange(len(unaware)))
                self.network.hang_up(survivor.me, victim)
                survivor.peers.remove(victim)
            elif self.random.random() < 0.15:
                self.random.choice(running).act()
            else:
                self.network.step()
        raise AssertionError("the shutdown never ended")


@pytest.mark.parametrize("batch", range(3))
def test_everyone_stops_and_only_when_no_work_is_left(batch):
    for seed in range(batch * 100, batch * 100 + 100):
        world = World(seed)
        world.run()
        assert all(worker.has_stopped for worker in world.workers), seed
        assert world.network.harm["dropped"] and world.network.harm["repeated"], seed


@pytest.mark.parametrize("victim", [0, 3])
def test_survivors_stop_whoever_dies_and_whenever(victim):
    deaths = 0
    for seed in range(100):
        world = World(seed)
        world.run(victim)
        deaths += world.victim is not None
        assert all(w.has_stopped for w in world.workers if w.me != victim), seed
    assert deaths > 50


class VoteOfOneRound(ShutdownVote):
    def is_over(self):
        return True


def test_the_simulation_catches_a_vote_that_is_only_a_barrier():
    with pytest.raises(AssertionError, match="a worker stopped"):
        for seed in range(100):
            World(seed, VoteOfOneRound).run()
