"""A dead worker fails what involves it, and only that.

The calls here have no timeout, so nothing but the death can end them. Cases with
`clean_shutdown=False` leave the survivors' graceful shutdown to cases of its own.
"""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rpctest import Feature, current_cluster, dist_init
from rpctest.conformance.cases.support import (
    NO_TIMEOUT,
    Tracked,
    call,
    hold,
    hold_in_backward,
    keep,
    leaf,
    on_rank_zero,
    own_name,
    wait_for_counter,
    wait_until_freed,
)

failure_case = functools.partial(dist_init, requires=[Feature.FAILURE_DETECTION])


def kill(rank):
    cluster = current_cluster()
    cluster.kill(rank)
    cluster.wait_until_node_failure(rank)


def start(worker, func, *args):
    return current_cluster().rpc.rpc_async(worker, func, args, timeout=NO_TIMEOUT)


def start_held(worker):
    future = start(worker, hold, "answer")
    current_cluster().wait("started")
    return future


def assert_lost(worker, wait):
    with pytest.raises(current_cluster().errors.worker_lost, match=worker) as caught:
        wait()
    assert caught.value.worker == worker


@failure_case(world_size=2, clean_shutdown=False)
@on_rank_zero
def test_pending_calls_fail(cluster):
    futures = [start_held("worker1") for _ in range(20)]
    kill(1)
    for future in futures:
        with pytest.raises(RuntimeError):
            future.wait()


@failure_case(world_size=2, clean_shutdown=False)
@on_rank_zero
def test_later_calls_fail(cluster):
    assert call("worker1", own_name) == "worker1"
    kill(1)
    for _ in range(3):
        with pytest.raises(RuntimeError):
            start("worker1", own_name).wait()


@failure_case(world_size=2, clean_shutdown=False)
@on_rank_zero
def test_pending_callback_runs(cluster):
    ran = threading.Event()
    start_held("worker1").add_done_callback(lambda _: ran.set())
    kill(1)
    cluster.wait_until(ran.is_set, "the callback")


@failure_case(world_size=2, clean_shutdown=False)
@on_rank_zero
def test_calls_raise_worker_lost_error(cluster):
    pending = start_held("worker1")
    kill(1)
    assert_lost("worker1", pending.wait)
    assert_lost("worker1", lambda: call("worker1", own_name))
    assert_lost("worker1", lambda: cluster.rpc.remote("worker1", own_name).to_here())


@failure_case(world_size=2, clean_shutdown=False)
@on_rank_zero
def test_fetch_from_a_dead_owner_fails(cluster):
    rref = cluster.rpc.remote("worker1", own_name)
    assert rref.to_here() == "worker1"
    kill(1)
    with pytest.raises(RuntimeError):
        rref.to_here(timeout=NO_TIMEOUT)


@failure_case(world_size=2, clean_shutdown=False)
@on_rank_zero
def test_pending_fetch_raises_worker_lost_error(cluster):
    rref = cluster.rpc.remote("worker1", hold, timeout=NO_TIMEOUT)
    with ThreadPoolExecutor(1) as thread:
        fetch = thread.submit(rref.to_here, timeout=NO_TIMEOUT)
        cluster.wait("started")
        kill(1)
        assert_lost("worker1", fetch.result)


@failure_case(world_size=3, clean_shutdown=False)
@on_rank_zero
def test_death_behind_a_nested_call_names_the_dead_worker(cluster):
    future = start("worker1", call, "worker2", hold)
    cluster.wait("started")
    kill(2)
    assert_lost("worker2", future.wait)


@failure_case(world_size=2, clean_shutdown=False)
@on_rank_zero
def test_death_during_a_large_transfer(cluster):
    futures = [start("worker1", hold, torch.ones(2**21)) for _ in range(4)]
    kill(1)
    for future in futures:
        with pytest.raises(RuntimeError):
            future.wait()


@failure_case(world_size=3, clean_shutdown=False)
@on_rank_zero
def test_calls_between_survivors_are_unaffected(cluster):
    pending = start_held("worker1")
    rref = cluster.rpc.remote("worker1", own_name)
    kill(2)
    with pytest.raises(RuntimeError):
        start("worker2", own_name).wait()
    cluster.post("release")
    assert (pending.wait(), rref.to_here()) == ("answer", "worker1")
    assert call("worker1", call, "worker0", own_name) == "worker0"


def ask_and_forget(worker):
    start(worker, hold)


@failure_case(world_size=3, clean_shutdown=False)
@on_rank_zero
def test_callee_outlives_its_caller(cluster):
    call("worker2", ask_and_forget, "worker1")
    cluster.wait("started")
    kill(2)
    cluster.post("release")
    assert call("worker1", own_name) == "worker1"


@failure_case(world_size=3)
@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_talk_and_shut_down_gracefully(cluster, victim):
    cluster.barrier()
    if cluster.rank == victim:
        cluster.kill(victim)
    cluster.wait_until_node_failure(victim)
    (other,) = {0, 1, 2} - {victim, cluster.rank}
    assert_lost(cluster.name(victim), lambda: call(victim, own_name))
    assert call(other, own_name) == cluster.name(other)


@failure_case(world_size=2, setup_rpc=False)
def test_death_releases_a_worker_parked_in_shutdown(cluster):
    cluster.init_rpc()
    if cluster.rank == 0:
        cluster.post("parking")
        cluster.rpc.shutdown()
        assert not cluster.rpc.is_initialized()
    else:
        cluster.wait("parking")
        assert call("worker0", own_name) == "worker0"
        cluster.kill(1)


@failure_case(world_size=3, clean_shutdown=False)
@on_rank_zero
def test_dead_holder_releases_its_rrefs_and_no_others(cluster):
    lent, shared = (cluster.rpc.remote(1, Tracked, (n,)) for n in ("lent", "shared"))
    assert lent.to_here().label == "lent"
    call("worker2", keep, [lent, shared])
    del lent
    kill(2)
    wait_until_freed("worker1", "lent")
    assert shared.to_here().label == "shared"


def use_a_context_for_ever(worker):
    with current_cluster().autograd.context():
        call(worker, torch.sin, leaf(2))
        hold()


@failure_case(world_size=2, clean_shutdown=False)
@on_rank_zero
def test_contexts_of_a_dead_worker_are_released(cluster):
    start("worker1", use_a_context_for_ever, "worker0")
    cluster.wait("started")
    assert cluster.counters()["autograd_contexts"] == 1
    kill(1)
    wait_for_counter("worker0", "autograd_contexts", 0)


def backward_after_a_death():
    autograd = current_cluster().autograd
    with autograd.context() as context_id:
        loss = call("worker1", torch.sin, leaf(2)).sum()
        kill(1)
        autograd.backward(context_id, [loss])


def backward_during_a_death():
    """Worker 2 dies inside its part of the pass, behind worker 1."""
    cluster = current_cluster()
    with ThreadPoolExecutor(1) as thread, cluster.autograd.context() as context_id:
        loss = call("worker1", call, "worker2", hold_in_backward, leaf(2)).sum()
        backward = thread.submit(cluster.autograd.backward, context_id, [loss])
        cluster.wait("started")
        kill(2)
        backward.result()


@failure_case(world_size=2, clean_shutdown=False)
@on_rank_zero
def test_worker_killed_before_the_backward_pass(cluster):
    with pytest.raises(RuntimeError):
        backward_after_a_death()


@failure_case(world_size=3, clean_shutdown=False)
@on_rank_zero
def test_worker_killed_during_the_backward_pass(cluster):
    with pytest.raises(RuntimeError):
        backward_during_a_death()


@failure_case(world_size=3, clean_shutdown=False)
@on_rank_zero
def test_backward_raises_worker_lost_error(cluster):
    assert_lost("worker2", backward_during_a_death)
    wait_for_counter("worker1", "autograd_contexts", 0)
    assert_lost("worker1", backward_after_a_death)


@failure_case(world_size=3, clean_shutdown=False)
@on_rank_zero
def test_backward_among_survivors_is_unaffected(cluster):
    x = leaf(2)
    with cluster.autograd.context() as context_id:
        call("worker2", own_name)
        loss = call("worker1", torch.mul, x, 3).sum()
        kill(2)
        cluster.autograd.backward(context_id, [loss])
        assert cluster.autograd.get_gradients(context_id)[x].tolist() == [3, 3]


@failure_case(world_size=2, clean_shutdown=False)
@on_rank_zero
def test_optimizer_step_on_a_dead_owner_fails(cluster):
    weight = cluster.rpc.remote("worker1", leaf, args=(2,))
    optimizer = cluster.optim.DistributedOptimizer(torch.optim.SGD, [weight], lr=1)
    with cluster.autograd.context() as context_id:
        cluster.autograd.backward(context_id, [weight.to_here().sum()])
        kill(1)
        with pytest.raises(RuntimeError):
            optimizer.step(context_id)
