"""A large group's protocols: what they promise, and how many messages they take."""

import collections
import functools
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rpcbackends._group.joining.relayed import RelayedRendezvous
from rpcbackends._group.joining.rendezvous import WorkerRecord
from rpcbackends._protocol.ring import RingRoster
from rpcbackends._protocol.roster import Roster
from tests.protocol.ring_world import World

SEEDS = int(os.environ.get("TESTS_SEEDS", 40))


def members_of(world):
    return [w for w in world.alive if w.roster.why_expelled is None]


def held(world, owner):
    return {
        value
        for holder in world.alive
        if holder.id in owner.live and holder.roster.is_known(owner.id)
        if owner.roster.is_known(holder.id)
        for by, value, _ in holder.handles
        if by == owner.id
    }


def history(seed, make_roster=RingRoster):
    world = World(seed, 24, make_roster)
    chance, killed, cuts = world.random, 0, 0
    world.start()
    for _ in range(300):
        one, other = chance.sample(members_of(world), 2)
        # Among a few, so that copies pass through those who die.
        holders = [worker for worker in members_of(world) if worker.handles]
        fate = chance.random()
        if fate < 0.015:
            victim = chance.choice(holders or [one])
            world.share(victim, other if victim is not other else one)
            world.kill(victim)
            killed += 1
        elif fate < 0.02 and one.roster.is_known(other.id):
            world.cut(one, other)
            cuts += 1
        elif fate < 0.1 and one.roster.is_known(other.id):
            world.create(one, other)
        elif holders and (one := chance.choice(holders)).roster.is_known(other.id):
            chance.choice([world.share, world.drop])(one, other)
        for _ in range(chance.randrange(40)):
            if world.events:
                world.step()
    world.settle()
    return world, killed, cuts


def check(world, killed, cuts):
    staying = [worker for worker in members_of(world) if len(worker.live) > 1]
    assert len(staying) >= 24 - killed - cuts, "a fault cost more than one worker"
    for worker in staying:
        assert set(worker.live) == {other.id for other in staying}
        assert worker.needed == held(world, worker)


def test_views_agree_and_values_last_exactly_while_held():
    faults = collections.Counter()
    for seed in range(SEEDS):
        world, killed, cuts = history(seed)
        faults.update(killed=killed, cuts=cuts)
        try:
            check(world, killed, cuts)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(faults.values()) > SEEDS / 2


def cut_one_link(seeds, make_roster):
    for seed in range(seeds):
        world = World(seed, 24, make_roster)
        world.start()
        world.cut(*world.random.sample(world.workers, 2))
        world.settle()
        check(world, killed=0, cuts=1)


def test_a_cut_link_costs_one_worker():
    cut_one_link(10 * SEEDS, RingRoster)


def test_the_simulation_catches_a_worker_that_forgets_a_verdict():
    class Forgetful(RingRoster):
        receive = Roster.receive

    with pytest.raises(AssertionError, match="more than one worker"):
        cut_one_link(3000, Forgetful)  # about one seed in 200 shows it


def test_a_worker_whose_neighbours_all_die_finds_new_ones():
    world = World(0, 40)
    world.start()
    for rank in world.workers[0].roster.neighbours:
        world.kill(world.workers[rank])
    world.settle()
    world.kill(world.workers[20])
    world.settle()
    for worker in world.alive:
        assert set(worker.live) == {other.id for other in world.alive}


@pytest.mark.parametrize("deaths", [0, 2])
def test_the_vote_outlasts_all_work(deaths):
    for seed in range(SEEDS):
        world = World(seed, 21)
        world.start()
        world.vote()
        world.workers[3].work(hops=30)
        for _ in range(deaths):
            for _ in range(world.random.randrange(400)):
                world.step()
            world.kill(world.random.choice(world.alive))
        world.settle()
        assert all(worker.is_ending for worker in world.alive), f"seed {seed}"
        assert deaths or sum(worker.activity for worker in world.workers) == 31


class CountingStore:
    """Counts each key that an operation names."""

    def __init__(self):
        self.values, self.operations = {}, 0

    def set(self, key, value):
        self.operations += 1
        self.values[key] = value.encode()

    def multi_get(self, keys):
        self.operations += len(keys)
        return [self.values[key] for key in keys]

    def get(self, key):
        return self.multi_get([key])[0]

    def check(self, keys):
        self.operations += len(keys)
        return all(key in self.values for key in keys)


class Turns:
    """Stands for the deadline: the ranks poll in turn, and all equally often."""

    def __init__(self, size):
        self.gates = [threading.Semaphore(0) for _ in range(size)]
        self.order = collections.deque(range(size))

    def pass_on(self, rank=None):
        if rank is not None:
            self.order.append(rank)
        if self.order:
            self.gates[self.order.popleft()].release()

    def attempts(self, rank, awaited):
        for _ in range(20):
            yield
            self.pass_on(rank)
            self.gates[rank].acquire()
        raise AssertionError(f"rank {rank} still waits for {awaited()}")


def meet(size, store):
    turns = Turns(size)

    def join(rank):
        point = SimpleNamespace(world_size=size, rank=rank, open=lambda: (store, ""))
        deadline = SimpleNamespace(attempts=functools.partial(turns.attempts, rank))
        mine = WorkerRecord(f"w{rank}", rank, id(turns) + rank, size, "tcp", "", "")
        rendezvous = RelayedRendezvous(point, deadline)
        turns.gates[rank].acquire()
        try:
            last = rendezvous.gather(mine)[-1]
            return (
                last.id - id(turns),
                rendezvous.exchange(mine, lambda: f"@{rank}")[-1],
            )
        finally:
            turns.pass_on()

    with ThreadPoolExecutor(size) as pool:
        results = pool.map(join, range(size))
        turns.pass_on()
        assert set(results) == {(size - 1, f"@{size - 1}")}
    return turns  # kept by the caller, so that the next group has other ids


def test_a_store_that_an_earlier_group_used_misleads_nobody():
    store = CountingStore()
    groups = [meet(20, store) for _ in range(3)]
    assert len({key.partition("/")[0] for key in store.values if "/all" in key}) == len(
        groups
    )


def costs(size):
    meet(size, store := CountingStore())
    world, found = World(0, size), {"store": store.operations}
    holder, owner = world.workers[5], world.workers[size // 2]

    def lose_a_holder():
        world.create(owner, holder)
        world.settle()
        world.kill(holder)

    for phase, begin in {
        "start": world.start,
        "loss": lose_a_holder,
        "shutdown": world.vote,
    }.items():
        before = world.messages
        begin()
        world.settle()
        found[phase] = world.messages - before
    assert not owner.needed
    assert all(w.roster.is_ready and w.is_ending for w in world.alive)
    assert all(len(worker.live) == size - 1 for worker in world.alive)
    return {phase: count / (size * math.log2(size)) for phase, count in found.items()}


def test_costs_grow_as_n_log_n(record_property):
    small, large = costs(64), costs(1024)
    record_property("per n log n", large)
    for phase, cost in large.items():
        assert cost <= min(1.2 * small[phase], 8), (phase, small, large)
