"""Links that are cut, reset, slow or lossy, and peers that are frozen or busy."""

import re
import time

import pytest
import torch

from rpcbackends import rpc
from rpcbackends.errors import WorkerLostError
from tests.group import support
from tests.group.support import (
    BACKENDS,
    Log,
    count_run,
    get_runs,
    hold_the_gil,
    join,
    join_from,
    leave,
    peer_metrics,
    starts_itself,
    watch,
    worker_names,
)

PORTS, PORT_RANGE = range(7000, 7010), "7000-7009"
resumable = pytest.mark.parametrize("backend", ["tcp", "grpc"])


def start_calls(peer, keys):
    """Mostly small calls, among some that take several chunks."""
    values = {k: torch.full((3 if k % 25 else 400_000,), float(k)) for k in keys}
    return [(rpc.rpc_async(peer, count_run, item), item[1]) for item in values.items()]


def check_ran_once(peer, calls):
    for future, value in calls:
        assert torch.equal(future.wait(), value)
    assert rpc.rpc_sync(peer, get_runs) == dict.fromkeys(range(len(calls)), 1)


@pytest.mark.parametrize("cut", ["silence", "reset"])
@resumable
@starts_itself()
def test_a_cut_link_loses_no_call_and_repeats_none(cluster, backend, hosts, cut):
    log, peer = Log(), cluster.name(1 - cluster.rank)
    options = {"silence_timeout": 1.5, "reconnect_grace": 90, "ports": PORTS}
    join_from(hosts[cluster.rank], hosts[0], backend, **options)
    calls = start_calls(peer, range(100))
    if cluster.rank == 0:
        host = hosts[1]
        with host.unplugged() if cut == "silence" else host.resetting(PORT_RANGE):
            cluster.post("cut")
            calls += start_calls(peer, range(100, 200))
            log.wait_for("reconnecting to worker1")
            cluster.wait("noticed")
            assert not calls[-1][0].done()
    else:
        cluster.wait("cut")
        calls += start_calls(peer, range(100, 200))
        log.wait_for("reconnecting to worker0")
        cluster.post("noticed")
    check_ran_once(peer, calls)
    assert peer_metrics(peer).reconnections >= 1
    leave()


@pytest.mark.parametrize("backend", ["tcp", "grpc", "process_group"])
@pytest.mark.parametrize("fault", ["loss", "delay"])
@starts_itself()
def test_a_poor_link(cluster, hosts, backend, fault, tmp_path):
    join_from(hosts[cluster.rank], hosts[0], backend)
    if cluster.rank == 0 and fault == "loss":
        with hosts[1].losing(10) as rules:
            calls = start_calls("worker1", range(30))
            for key in range(30, 130):
                calls += start_calls("worker1", [key])
                if int(re.search(r"packets (\d+)", rules())[1]) >= 5:
                    break
                calls[-1][0].wait()
            else:
                pytest.fail("no packets were lost")
            check_ran_once("worker1", calls)
    elif cluster.rank == 0:
        with hosts[1].delayed(10, tmp_path):
            check_ran_once("worker1", start_calls("worker1", range(30)))
            before = time.monotonic()
            rpc.rpc_sync("worker1", abs, (1,))
            assert time.monotonic() - before > 0.017
    leave()


@resumable
@starts_itself()
def test_a_cut_that_outlasts_the_grace_loses_the_peer(cluster, backend, hosts):
    options = {"silence_timeout": 2, "reconnect_grace": 1}
    join_from(hosts[cluster.rank], hosts[0], backend, **options)
    events = watch()
    cluster.barrier()
    if cluster.rank == 0:
        with hosts[1].unplugged():
            with pytest.raises(WorkerLostError, match="not restored in 1 s"):
                rpc.rpc_sync("worker1", abs, (1,), timeout=15)
            cluster.barrier()
    assert events.get(timeout=15).kind == "lost"
    if cluster.rank == 1:
        cluster.barrier()
    leave()


@resumable
@starts_itself(world_size=3)
def test_a_new_incarnation_ends_the_grace_at_once(cluster, backend, hosts):
    """A host falls silent, and its worker starts again on another."""
    options = {"dynamic": True, "silence_timeout": 2, "reconnect_grace": 1000}
    log = Log()
    if cluster.rank < 2:
        join_from(hosts[cluster.rank], hosts[0], backend, **options)
    cluster.barrier()
    if cluster.rank == 0:
        events, old = watch(), rpc.remote("worker1", torch.ones, (1,))
        old.to_here()
        with hosts[1].unplugged():
            late = rpc.rpc_async("worker1", count_run, ("late",))
            log.wait_for("reconnecting to worker1")
            cluster.kill(1)
            cluster.post("restart")
            assert [events.get(timeout=90).kind for _ in "ab"] == ["lost", "joined"]
        for stale in late.wait, old.to_here:
            with pytest.raises(WorkerLostError, match="a new worker has taken its"):
                stale()
        assert rpc.rpc_sync("worker1", get_runs) == {}
    elif cluster.rank == 1:
        cluster.wait("never")
    else:
        cluster.wait("restart")
        join_from(hosts[2], hosts[0], backend, rank=1, **options)
    leave()


@pytest.mark.parametrize("victim", [0, 1])
@resumable
@starts_itself()
def test_a_refused_reconnection_ends_the_grace_at_once(cluster, backend, victim):
    join(backend, reconnect_grace=1000)
    cluster.barrier()
    if cluster.rank != victim:
        future = rpc.rpc_async(victim, support.block, timeout=20)
        cluster.kill(victim)
        with pytest.raises(WorkerLostError):
            future.wait()
    leave()


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_a_frozen_peer_is_lost_in_the_configured_time(cluster, backend):
    join(backend, silence_timeout=2, reconnect_grace=1)
    cluster.barrier()
    if cluster.rank == 0:
        with cluster.freeze(1), pytest.raises(WorkerLostError):
            rpc.rpc_sync("worker1", abs, (1,), timeout=15)  # under the defaults
    cluster.wait_until(lambda: len(worker_names()) == 1, "both to give the other up")
    leave()


@resumable
@starts_itself()
def test_a_peer_that_holds_the_gil_is_not_lost(cluster, backend):
    join(backend, silence_timeout=2, reconnect_grace=0)
    if cluster.rank == 0:
        rpc.rpc_sync("worker1", hold_the_gil, (4,))
        assert peer_metrics("worker1").reconnections == 0
    leave()


@starts_itself()
def test_a_busy_peer_is_not_lost_and_nor_is_that_of_a_stalled_worker(cluster):
    """On a link whose heartbeats need the GIL, which only rank 0 opts in to."""
    timeout = 2 if cluster.rank == 0 else None
    join("process_group", silence_timeout=timeout, num_worker_threads=1)
    if cluster.rank == 0:
        busy = rpc.rpc_async("worker1", time.sleep, (5,))
        hold_the_gil(2.5)
        busy.wait()
    leave()
