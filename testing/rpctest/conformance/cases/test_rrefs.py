"""References to remote values: using them, passing them on, and freeing them."""

import gc
import pickle

import pytest
import torch

from rpctest import current_cluster, dist_init
from rpctest.conformance.cases.support import (
    KEPT,
    Tracked,
    call,
    echo,
    fail,
    fetch,
    hold,
    is_alive,
    keep,
    make_lock,
    on_rank_zero,
    own_name,
    wait_for_counter,
    wait_until_freed,
)


class Account:
    def __init__(self, balance):
        self.balance = balance

    def deposit(self, amount, *, fee=0):
        self.balance += amount - fee
        return self.balance

    def close(self):
        fail("still in credit")


def create(worker, func, *args):
    return current_cluster().rpc.remote(worker, func, args=args)


def wrap(func, *args):
    return current_cluster().rpc.RRef(func(*args))


def label_of(rref):
    return rref.to_here().label


def labels_kept():
    return sorted(label_of(rref) for rref in KEPT)


def drop_kept():
    KEPT.clear()


def create_tracked(worker, label):
    rref = create(worker, Tracked, label)
    assert label_of(rref) == label
    return rref


def let_releases_arrive(owner):
    """Wait out a whole life of another value, as earlier releases travel too."""
    create_tracked(owner, "marker")
    wait_until_freed(owner, "marker")


@dist_init(world_size=2)
@on_rank_zero
def test_remote_returns_before_the_value_exists(cluster):
    rref = create("worker1", hold, "value")
    cluster.wait("started")
    cluster.post("release")
    assert rref.to_here() == "value"


@dist_init(world_size=2)
@on_rank_zero
def test_rref_knows_its_owner(cluster):
    rref = create("worker1", own_name)
    assert rref.owner() == cluster.rpc.get_worker_info("worker1")
    assert rref.owner_name() == "worker1"
    assert not rref.is_owner()


@dist_init(world_size=2)
@on_rank_zero
def test_owner_confirms_an_rref(cluster):
    rref = create("worker1", own_name)
    cluster.wait_until(rref.confirmed_by_owner, "the owner's confirmation")


@dist_init(world_size=2)
@on_rank_zero
def test_to_here_gives_a_copy(cluster):
    rref = create("worker1", torch.zeros, (2,))
    rref.to_here().add_(1)
    assert rref.to_here().tolist() == [0, 0]


def append_at_owner(rref, item):
    rref.local_value().append(item)
    return rref.is_owner()


@dist_init(world_size=2)
@on_rank_zero
def test_owner_changes_the_value_in_place(cluster):
    rref = create("worker1", list)
    assert rref.to_here() == []
    assert call("worker1", append_at_owner, rref, "item")
    assert rref.to_here() == ["item"]


@dist_init(world_size=2)
@on_rank_zero
def test_local_value_is_for_the_owner_alone(cluster):
    with pytest.raises(RuntimeError, match="(?i)owner"):
        create("worker1", list).local_value()


@dist_init(world_size=1)
def test_local_rref_wraps_the_object_itself(cluster):
    value = Account(1)
    rref = cluster.rpc.RRef(value)
    assert (rref.is_owner(), rref.owner_name()) == (True, "worker0")
    assert rref.local_value() is value
    assert rref.to_here().balance == 1


@dist_init(world_size=1)
def test_remote_to_self(cluster):
    rref = create("worker0", hold, [1])
    assert rref.is_owner()
    cluster.post("release")
    assert rref.local_value() == rref.to_here() == [1]


def try_lock(rref):
    return rref.local_value().acquire(blocking=False)


@dist_init(world_size=2)
@on_rank_zero
def test_value_that_stays_with_its_owner_need_not_pickle(cluster):
    rref = create("worker1", make_lock)
    assert [call("worker1", try_lock, rref) for _ in range(2)] == [True, False]


@dist_init(world_size=2)
@on_rank_zero
def test_failed_creation_raises_at_every_fetch(cluster):
    rref = create("worker1", fail, "no value")
    for _ in range(2):
        with pytest.raises(ValueError, match="no value"):
            rref.to_here()


@dist_init(world_size=3)
@on_rank_zero
def test_failed_creation_raises_for_every_holder(cluster):
    rref = create("worker1", fail, "no value")
    for holder in ("worker1", "worker2"):
        with pytest.raises(ValueError, match="no value"):
            call(holder, fetch, rref)


@dist_init(world_size=2)
@on_rank_zero
def test_proxies_call_methods_at_the_owner(cluster):
    account = create("worker1", Account, 100)
    assert account.rpc_sync().deposit(10) == 110
    assert account.rpc_async().deposit(10, fee=1).wait() == 119
    balance = account.remote().deposit(amount=1)
    assert (balance.owner_name(), balance.to_here()) == ("worker1", 120)
    assert account.to_here().balance == 120


@dist_init(world_size=2)
@on_rank_zero
def test_proxy_raises_the_method_error(cluster):
    account = create("worker1", Account, 100)
    with pytest.raises(ValueError, match="still in credit"):
        account.rpc_sync().close()
    with pytest.raises(AttributeError, match="withdraw"):
        account.rpc_sync().withdraw()


@dist_init(world_size=2)
@on_rank_zero
def test_async_proxy_does_not_wait_for_the_value(cluster):
    future = create("worker1", hold, "text").rpc_async().upper()
    assert not future.done()
    cluster.post("release")
    assert future.wait() == "TEXT"


@dist_init(world_size=2)
@on_rank_zero
def test_owner_passes_an_rref_to_a_user(cluster):
    assert call("worker1", fetch, cluster.rpc.RRef("value")) == "value"


@dist_init(world_size=3)
@on_rank_zero
def test_user_passes_an_rref_to_another_user(cluster):
    assert call("worker2", fetch, create("worker1", own_name)) == "worker1"


@dist_init(world_size=3)
@on_rank_zero
def test_rref_is_passed_on_before_its_value_exists(cluster):
    rref = create("worker1", hold, "value")
    future = cluster.rpc.rpc_async("worker2", fetch, args=(rref,))
    cluster.wait("started")
    assert not future.done()
    cluster.post("release")
    assert future.wait() == "value"


@dist_init(world_size=3)
@on_rank_zero
def test_rref_as_a_result(cluster):
    own = call("worker1", wrap, own_name)
    foreign = call("worker1", create, "worker2", own_name)
    assert (own.owner_name(), own.to_here()) == ("worker1", "worker1")
    assert (foreign.owner_name(), foreign.to_here()) == ("worker2", "worker2")


@dist_init(world_size=2)
@on_rank_zero
def test_rref_that_comes_home_gives_the_original(cluster):
    value = Account(1)
    back = call("worker1", echo, {"inside": [cluster.rpc.RRef(value)]})["inside"][0]
    assert back.is_owner()
    assert back.local_value() is value


@dist_init(world_size=3)
@on_rank_zero
def test_rref_to_an_rref(cluster):
    inner = create("worker1", create, "worker2", own_name).to_here()
    assert (inner.owner_name(), inner.to_here()) == ("worker2", "worker2")


def increment(rref):
    return rref.to_here() + 1


@dist_init(world_size=3)
@on_rank_zero
def test_chain_of_remote_calls(cluster):
    rref = cluster.rpc.RRef(0)
    for step in range(12):
        rref = create(1 + step % 2, increment, rref)
    assert rref.to_here() == 12


@dist_init(world_size=1)
def test_rref_cannot_be_pickled_outside_a_call(cluster):
    with pytest.raises(RuntimeError, match="(?i)rref"):
        pickle.dumps(cluster.rpc.RRef(1))


@dist_init(world_size=2)
@on_rank_zero
def test_value_lives_exactly_as_long_as_its_rref(cluster):
    rref = create_tracked("worker1", "value")
    let_releases_arrive("worker1")
    assert call("worker1", is_alive, "value")
    del rref
    wait_until_freed("worker1", "value")


@dist_init(world_size=1)
def test_local_value_is_freed_with_its_rref(cluster):
    rref = wrap(Tracked, "value")
    assert is_alive("value")
    del rref
    wait_until_freed("worker0", "value")


@dist_init(world_size=3)
@on_rank_zero
def test_value_outlives_its_creator_rref_while_another_user_holds_it(cluster):
    call("worker2", keep, create_tracked("worker1", "value"))
    let_releases_arrive("worker1")
    assert call("worker2", labels_kept) == ["value"]
    call("worker2", drop_kept)
    wait_until_freed("worker1", "value")


@dist_init(world_size=3)
@on_rank_zero
def test_value_outlives_a_borrower(cluster):
    rref = create_tracked("worker1", "value")
    assert call("worker2", label_of, rref) == "value"
    let_releases_arrive("worker1")
    assert label_of(rref) == "value"


@dist_init(world_size=2)
@on_rank_zero
def test_value_outlives_its_owner_rref_while_a_user_holds_it(cluster):
    rref = call("worker1", wrap, Tracked, "value")
    let_releases_arrive("worker1")
    assert label_of(rref) == "value"
    del rref
    wait_until_freed("worker1", "value")


@dist_init(world_size=2)
@on_rank_zero
def test_value_outlives_its_users_while_the_owner_holds_it(cluster):
    call("worker1", keep, create_tracked("worker1", "value"))
    let_releases_arrive("worker1")
    assert call("worker1", labels_kept) == ["value"]
    call("worker1", drop_kept)
    wait_until_freed("worker1", "value")


@dist_init(world_size=2)
@on_rank_zero
def test_each_copy_on_one_worker_holds_the_value(cluster):
    original = create_tracked("worker1", "value")
    copy = call("worker1", echo, original)
    del original
    let_releases_arrive("worker1")
    assert label_of(copy) == "value"
    del copy
    wait_until_freed("worker1", "value")


def pass_along(rref, route):
    if not route:
        return keep(rref)
    current_cluster().rpc.rpc_async(route[0], pass_along, args=(rref, route[1:]))


@dist_init(world_size=4)
@on_rank_zero
def test_rrefs_in_transit_keep_their_values(cluster):
    # No worker waits or keeps a copy, so each release races the next hand-over.
    for label in range(10):
        pass_along(create("worker1", Tracked, label), [2, 3, 2, 0])
    cluster.wait_until(lambda: len(KEPT) == 10, "every RRef to come back")
    assert labels_kept() == list(range(10))
    drop_kept()
    wait_for_counter("worker1", "owned_rrefs", 0)


def track_and_hold(label):
    return hold(Tracked(label))


@dist_init(world_size=2)
@on_rank_zero
def test_rref_dropped_before_its_value_exists(cluster):
    create("worker1", track_and_hold, "value")
    cluster.wait("started")
    cluster.post("release")
    wait_until_freed("worker1", "value")


@dist_init(world_size=3)
@on_rank_zero
def test_freeing_a_value_releases_the_rrefs_inside_it(cluster):
    outer = create("worker2", echo, [create_tracked("worker1", "inner")])
    let_releases_arrive("worker1")
    assert label_of(outer.to_here()[0]) == "inner"
    del outer
    wait_until_freed("worker1", "inner")


def fail_holding(rref):
    fail(label_of(rref))


@dist_init(world_size=3)
@on_rank_zero
def test_failed_call_releases_its_rref_arguments(cluster):
    with pytest.raises(ValueError, match="value"):
        call("worker2", fail_holding, create_tracked("worker1", "value"))
    wait_until_freed("worker1", "value")


@dist_init(world_size=2)
@on_rank_zero
def test_call_that_cannot_be_sent_releases_its_rrefs(cluster):
    with pytest.raises((TypeError, RuntimeError), match="lock"):
        call("worker1", echo, [create_tracked("worker1", "value"), make_lock()])
    gc.collect()  # the error's traceback holds the arguments
    wait_until_freed("worker1", "value")


@dist_init(world_size=2)
@on_rank_zero
def test_unread_result_releases_its_rrefs(cluster):
    cluster.rpc.rpc_async("worker1", wrap, args=(track_and_hold, "value"))
    cluster.wait("started")
    cluster.post("release")
    wait_until_freed("worker1", "value")


@dist_init(world_size=2)
@on_rank_zero
def test_owner_counts_the_values_it_keeps(cluster):
    rrefs = [create("worker1", echo, number) for number in range(20)]
    assert [rref.to_here() for rref in rrefs] == list(range(20))
    wait_for_counter("worker1", "owned_rrefs", 20)
    del rrefs[5:]
    wait_for_counter("worker1", "owned_rrefs", 5)
    assert [rref.to_here() for rref in rrefs] == list(range(5))
