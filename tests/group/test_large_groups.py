"""Groups whose peers share threads, and rings, whose peers connect on first use."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rpcbackends import rpc
from rpcbackends._protocol.ring import LARGEST_MESH, neighbours
from rpcbackends.errors import RpcError, WorkerLostError
from tests.group.support import (
    count_run,
    get_runs,
    join,
    leave,
    peer_metrics,
    starts_itself,
    watch,
    worker_names,
)

RING = LARGEST_MESH + 2
kept = []


def connected():
    return {int(peer.peer.removeprefix("worker")) for peer in rpc.metrics().peers}


def runtime_threads(*roles):
    names = tuple(f"rpcbackends-{role}" for role in roles)
    return [t for t in threading.enumerate() if t.name.startswith(names)]


def keep(rref):
    kept.append(rref)


def relay(hops):
    """Work that goes on in the middle of a shutdown, between strangers."""
    count_run("relay")
    if hops:
        rpc.rpc_async((rpc.get_worker_info().id + 7) % RING, relay, (hops - 1,))


@pytest.mark.parametrize("backend", ["hybrid", "tcp", "process_group"])
@starts_itself(world_size=RING)
def test_a_ring_connects_on_first_use_even_from_both_ends(cluster, backend):
    join(backend)
    assert len(worker_names()) == RING
    assert connected() == neighbours(cluster.rank, RING, lambda rank: True)
    cluster.barrier()
    strangers = [(cluster.rank + distance) % RING for distance in (3, 9, -3)]
    value = torch.full((50_000,), float(cluster.rank))
    calls = [rpc.rpc_async(to, count_run, (cluster.rank, value)) for to in strangers]
    assert all(torch.equal(call.wait(), value) for call in calls)
    cluster.barrier()
    assert get_runs() == dict.fromkeys(strangers, 1)
    if backend != "process_group":
        assert not runtime_threads("read", "write")
    cluster.barrier()
    if cluster.rank == 0:
        relay(2 * RING)
    rpc.shutdown()
    assert get_runs()["relay"] == 2 + (cluster.rank == 0)
    assert not runtime_threads("")


@pytest.mark.parametrize("backend", ["hybrid", "tcp"])
@starts_itself(world_size=RING)
def test_a_loss_reaches_a_whole_ring_and_frees_only_what_it_held(cluster, backend):
    join(backend)
    events = watch()
    if cluster.rank == 5:
        rpc.remote(11, torch.zeros, (1,)).to_here()
        kept.append(rpc.remote(11, torch.ones, (1,)))
        kept[0].to_here()
        rpc.rpc_sync(2, keep, (rpc.remote(11, torch.arange, (3,)),))
    cluster.barrier()
    if cluster.rank == 0:
        cluster.kill(5)
    event = events.get(timeout=90)
    assert (event.kind, event.worker.name) == ("lost", "worker5")
    with pytest.raises(WorkerLostError):
        rpc.rpc_sync(5, abs, (1,))
    if cluster.rank == 11:
        cluster.wait_until(
            lambda: rpc.debug_counters()["owned_rrefs"] == 1, "the audit", 90
        )
    cluster.barrier()
    if cluster.rank == 2:
        assert kept.pop().to_here().tolist() == [0, 1, 2]
    assert len(worker_names()) == RING - 1
    leave()


@starts_itself(world_size=RING)
def test_a_ring_that_cannot_start_says_why_on_every_rank(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = [taken.getsockname()[1]] if cluster.rank == 7 else None
        with pytest.raises((RpcError, OSError), match="ports .* are taken"):
            join("tcp", init_timeout=90, ports=ports)


@starts_itself(world_size=RING)
def test_a_ring_does_not_start_if_nobody_can_dial_its_last_rank(cluster, certificates):
    tls = certificates["misnamed" if cluster.rank == RING - 1 else "member"]
    with pytest.raises(RpcError) as raised:
        join("tcp", tls=tls)
    assert str(raised.value).count("could not start") <= 2
    if cluster.rank == 0:
        raised.match(f"worker{RING - 1}.*certificate")


def stop_before_connecting(cluster):
    def stop(connection, peer):
        cluster.wait("go on")
        return connection

    return stop


@starts_itself(world_size=RING)
def test_rank_zero_names_the_rank_that_a_ring_awaits(cluster, caplog):
    if cluster.rank == RING - 1:
        join("hybrid", wrap_connection=stop_before_connecting(cluster))
    elif cluster.rank:
        join("hybrid")
    else:
        with ThreadPoolExecutor() as pool:
            joining = pool.submit(join, "hybrid")
            awaited = f"waiting for rank {RING - 1} to connect"
            cluster.wait_until(lambda: awaited in caplog.text, "the warning", 90)
            cluster.post("go on")
            joining.result()
    leave()


@pytest.mark.parametrize("backend", ["hybrid", "tcp"])
@starts_itself(world_size=6)
def test_frozen_peers_do_not_hold_the_shared_threads(cluster, backend):
    join(backend, silence_timeout=600)
    cluster.barrier()
    if cluster.rank == 0:
        text = "x" * 16_000  # inside each message, so it fills the socket
        with cluster.freeze(1), cluster.freeze(2), cluster.freeze(3):
            stuck = [rpc.rpc_async(to, len, (text,)) for to in [1, 2, 3] * 700]
            cluster.wait_until(
                lambda: len(runtime_threads("io")) > 3, "spare threads", 60
            )
            assert [rpc.rpc_sync(to, abs, (-to,)) for to in (4, 5)] == [4, 5]
        assert {call.wait() for call in stuck} == {len(text)}
        cluster.wait_until(
            lambda: rpc.rpc_sync(1, bool, (1,)) and len(runtime_threads("io")) == 2,
            "the spare threads to end",
            60,
        )
    leave()


@starts_itself(world_size=5)
def test_shared_threads_restore_a_broken_connection(cluster):
    connections = []

    def note(connection, peer):
        connections.append(connection)
        return connection

    join("tcp", wrap_connection=note)
    if cluster.rank == 2:
        calls = [rpc.rpc_async(to, count_run, (n,)) for n in range(50) for to in (0, 4)]
        for connection in list(connections):
            connection.close()
        torch.futures.wait_all(calls)
        for to in 0, 4:
            assert rpc.rpc_sync(to, get_runs) == dict.fromkeys(range(50), 1)
            assert peer_metrics(f"worker{to}").reconnections == 1
    leave()
