"""Lost, late, repeated and reordered messages change no result.

A function runs at most once, no RRef or context leaks, and every future completes.
"""

import gc
from collections import Counter

import pytest
import torch

from rpctest import ExecMode, Feature, current_cluster, dist_init, runtime_for
from rpctest.conformance.cases.support import (
    NO_TIMEOUT,
    SHORT_TIMEOUT,
    Tracked,
    assert_close,
    call,
    echo,
    fail,
    is_alive,
    leaf,
    on_rank_zero,
    wait_for_counter,
    wait_until_freed,
)

REMOTE_MODES = [ExecMode.SYNC, ExecMode.ASYNC, ExecMode.REMOTE]
RUNS = []

each_fault = pytest.mark.parametrize("fault", ["drop", "delay", "duplicate", "reorder"])


def kind(name):
    return runtime_for(current_cluster().backend).message_kind(name)


def inject(fault, *kinds, **selection):
    """Start a fault on this rank. It ends with the test, if not before."""
    if fault == "delay":
        selection["seconds"] = 0.05
    return getattr(current_cluster().faults, fault)(*map(kind, kinds), **selection)


def inject_everywhere(fault, *kinds, **selection):
    injected = inject(fault, *kinds, **selection)
    current_cluster().barrier()
    return injected


def run(label):
    RUNS.append(label)
    return label


def runs():
    return Counter(RUNS)


def label_of(rref):
    return rref.to_here().label


def double_on(worker, tensor):
    return call(worker, torch.mul, tensor, 2)


@dist_init(world_size=2)
@each_fault
def test_functions_run_once_when_requests_and_answers_suffer(cluster, fault):
    requests = inject_everywhere(fault, "CALL", "REMOTE", "FETCH", count=3)
    answers = inject_everywhere(fault, "RESULT", count=3)
    peer = cluster.name(1 - cluster.rank)
    labels = [(mode.name, repeat) for repeat in range(2) for mode in REMOTE_MODES]
    for label in labels:
        assert ExecMode[label[0]].call(peer, run, label) == label
    cluster.barrier()
    assert requests.hits == answers.hits == 3
    assert call(peer, runs) == Counter(labels)


@dist_init(world_size=2)
@on_rank_zero
def test_function_runs_once_when_its_request_is_sent_again_and_again(cluster):
    call("worker1", echo, "the link is up")
    with cluster.faults.hold(kind("CALL")) as held:
        future = cluster.rpc.rpc_async("worker1", run, ("once",))
        held.wait(hits=3)
    assert future.wait() == "once"
    assert call("worker1", runs) == {"once": 1}


@dist_init(world_size=2)
@each_fault
def test_errors_arrive(cluster, fault):
    injected = inject_everywhere(fault, "ERROR", count=1)
    with pytest.raises(ValueError, match="as planned"):
        call(cluster.name(1 - cluster.rank), fail, "as planned")
    injected.wait()


@dist_init(world_size=2)
@each_fault
@on_rank_zero
def test_large_tensor_arrives_intact(cluster, fault):
    tensor = torch.arange(6_000_000, dtype=torch.int32)
    # Through shared memory it is one frame, and has no chunks.
    with inject(fault, "CALL", "CHUNK", count=3) as injected:
        assert torch.equal(call("worker1", echo, tensor), tensor)
    assert injected.hits


@dist_init(world_size=3)
def test_every_future_completes_and_runs_once_under_heavy_chaos(cluster):
    cluster.faults.chaos(seed=cluster.rank, rate=0.3)
    futures = {
        (cluster.rank, number): cluster.rpc.rpc_async(
            number % 3, run, ((cluster.rank, number),), timeout=NO_TIMEOUT
        )
        for number in range(90)
    }
    assert [future.wait() for future in futures.values()] == list(futures)
    cluster.barrier()
    assert runs() == Counter(
        (caller, number) for caller in range(3) for number in range(cluster.rank, 90, 3)
    )


@dist_init(world_size=3)
@each_fault
def test_forwarded_rref_is_freed_after_its_last_holder(cluster, fault):
    counting = inject_everywhere(fault, "RREF", count=3)
    if cluster.rank == 0:
        rref = cluster.rpc.remote("worker1", Tracked, ("value",))
        future = cluster.rpc.rpc_async("worker2", label_of, (rref,))
        del rref
        assert future.wait() == "value"
        gc.collect()
        wait_until_freed("worker1", "value")
        counting.wait()


@dist_init(world_size=3)
@on_rank_zero
def test_rref_reaches_a_third_worker_before_its_owner_hears_of_it(cluster):
    with cluster.faults.hold(kind("REMOTE"), to="worker1") as held:
        rref = cluster.rpc.remote("worker1", Tracked, ("late",))
        future = cluster.rpc.rpc_async("worker2", label_of, (rref,))
        del rref
        held.wait()
        wait_for_counter("worker2", "held_rrefs", 1)
        assert not future.done()
    assert future.wait() == "late"
    wait_until_freed("worker1", "late")


@dist_init(world_size=3)
def test_rref_outlives_its_creator_while_the_new_holder_is_cut_off(cluster):
    faults = cluster.faults
    if cluster.rank == 2:
        with faults.partition("worker1"):
            cluster.post("cut off")
            cluster.wait("let go")
    if cluster.rank == 0:
        rref = cluster.rpc.remote("worker1", Tracked, ("kept",))
        assert label_of(rref) == "kept"
        gc.collect()
        cluster.wait("cut off")
        future = cluster.rpc.rpc_async("worker2", label_of, (rref,))
        wait_for_counter("worker2", "held_rrefs", 1)
        del rref
        gc.collect()
        # Time for a release, if one was wrongly sent, to arrive.
        assert all(call("worker1", is_alive, "kept") for _ in range(20))
        cluster.post("let go")
        assert future.wait() == "kept"
        wait_until_freed("worker1", "kept")


@dist_init(world_size=3)
@each_fault
def test_gradients_count_once_and_contexts_are_released(cluster, fault):
    gradients = inject_everywhere(fault, "GRADIENT", count=2)
    inject_everywhere(fault, "BACKWARD", count=2)
    inject_everywhere(fault, "CONTEXT", count=2)
    if cluster.rank == 0:
        x = leaf(3)
        with cluster.autograd.context() as context_id:
            # worker2 has no gradient for rank 0, so its report needs a message.
            y = call("worker1", double_on, "worker2", x) + double_on("worker1", x)
            cluster.autograd.backward(context_id, [y.sum()])
            gradient = cluster.autograd.get_gradients(context_id)[x]
        assert_close(gradient, torch.full_like(x, 4))
        assert gradients.hits
        for worker in ("worker1", "worker2"):
            wait_for_counter(worker, "autograd_contexts", 0)


@dist_init(world_size=3)
@on_rank_zero
def test_partition_fails_only_its_own_calls_and_heals(cluster):
    with cluster.faults.partition("worker1"):
        with pytest.raises(cluster.errors.timeout):
            cluster.rpc.rpc_sync("worker1", run, ("early",), timeout=SHORT_TIMEOUT)
        waiting = cluster.rpc.rpc_async("worker1", run, ("patient",))
        assert call("worker2", echo, "unaffected") == "unaffected"
        assert not waiting.done()
    assert waiting.wait() == "patient"
    counted = call("worker1", runs)
    assert counted["patient"] == 1 and counted["early"] <= 1


@dist_init(world_size=2)
@on_rank_zero
def test_frozen_worker_answers_once_it_is_resumed(cluster):
    with cluster.faults.duplicate(kind("CALL")), cluster.freeze(1):
        waiting = cluster.rpc.rpc_async("worker1", run, ("patient",))
        with pytest.raises(cluster.errors.timeout):
            cluster.rpc.rpc_sync("worker1", echo, (1,), timeout=SHORT_TIMEOUT)
    assert waiting.wait() == "patient"
    assert call("worker1", runs) == {"patient": 1}


@dist_init(world_size=2, requires=[Feature.FAILURE_DETECTION])
@on_rank_zero
def test_undelivered_call_fails_when_its_callee_dies(cluster):
    with cluster.faults.drop(kind("CALL")) as dropped:
        future = cluster.rpc.rpc_async("worker1", echo, (1,), timeout=NO_TIMEOUT)
        dropped.wait()
        cluster.kill(1)
        with pytest.raises(cluster.errors.worker_lost):
            future.wait()


@dist_init(world_size=3, setup_rpc=False)
@each_fault
def test_start_up_and_graceful_shutdown_finish(cluster, fault):
    injected = inject(fault, "MEMBERSHIP", "SHUTDOWN", count=4)
    cluster.init_rpc()
    future = cluster.rpc.rpc_async((cluster.rank + 1) % 3, run, ("last",))
    cluster.rpc.shutdown()
    assert future.wait() == "last"
    assert RUNS == ["last"] and injected.hits
