"""Joins and losses reach everyone, and values are freed whatever their order."""

import errno
import itertools
import logging
import os
import select
import signal
import threading

import pytest

from rpcbackends import rpc
from rpcbackends._group.joining import startup
from rpcbackends._group.remote_peer import RemotePeer
from rpcbackends._protocol import handshake, roster
from rpcbackends.errors import AuthenticationError, RpcError, WorkerLostError
from rpcbackends.transports import Kind
from tests.group.support import (
    BACKENDS,
    SECRET,
    Log,
    hold_the_gil,
    join,
    leave,
    starts_itself,
    watch,
    worker_names,
)

kept = []


def keep(rref):
    kept.append(rref)


def fetch(rref):
    return rref.to_here()


def owned():
    return rpc.debug_counters()["owned_rrefs"]


def join_keeping_connections(backend, **options):
    connections = {}

    def remember(connection, peer):
        connections[peer] = connection
        return connection

    join(backend, wrap_connection=remember, reconnect_grace=0, **options)
    return connections


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cutter", [1, 2])
@starts_itself(world_size=4)
def test_of_two_that_cannot_reach_each_other_the_junior_is_out(
    cluster, backend, cutter
):
    connections = join_keeping_connections(backend)
    if cluster.rank == 2:
        kept.append(rpc.remote(0, bytes, (10,)))
        kept[0].to_here()
    cluster.barrier()
    if cluster.rank == cutter:
        connections[cluster.name(3 - cutter)].close()
    expected = ["worker2"] if cluster.rank == 2 else ["worker0", "worker1", "worker3"]
    cluster.wait_until(lambda: worker_names() == expected, "one view of the group")
    cluster.wait_until(lambda: not owned(), "the value that it held to be freed")
    if cluster.rank in (0, 3):
        with pytest.raises(WorkerLostError, match="worker1 and worker2 cannot reach"):
            rpc.rpc_sync(2, abs, (1,))
        assert rpc.rpc_sync(1, abs, (-1,)) == 1
    leave()


@starts_itself(world_size=3)
def test_a_judge_that_is_slow_to_act_still_names_its_verdict(cluster, monkeypatch):
    connections = join_keeping_connections("tcp")
    events = watch()
    if cluster.rank == 0:
        # As if its thread were held, so that the expelled worker hangs up first.
        monkeypatch.setattr(RemotePeer, "end_after_flush", lambda peer, why: None)
    cluster.barrier()
    if cluster.rank == 1:
        connections["worker2"].close()
    if cluster.rank == 0:
        events.get()
        monkeypatch.undo()
        with pytest.raises(WorkerLostError, match="worker1 and worker2 cannot reach"):
            rpc.rpc_sync(2, abs, (1,))
    leave()


@pytest.mark.simulated(seeds=3)
@starts_itself(world_size=4)
def test_a_verdict_arrives_before_the_hang_up_that_follows_it(cluster):
    connections = {}

    def remember(connection, peer):
        connections[peer] = cluster.faults.wrap(connection, peer)
        return connections[peer]

    join("simulated", wrap_connection=remember, reconnect_grace=0)
    # Only worker0 can judge, and worker3 can hear of that only from worker2, slowly.
    if cluster.rank in (0, 1):
        cluster.faults.hold(Kind.MEMBERSHIP, to="worker3", optional=True)
    elif cluster.rank == 2:
        cluster.faults.delay(Kind.MEMBERSHIP, seconds=0.5)
    else:
        cluster.faults.hold(Kind.MEMBERSHIP, optional=True)
    events = watch()
    cluster.barrier()
    if cluster.rank == 1:
        connections["worker2"].close()
    if cluster.rank == 3:
        assert events.get().reason == "worker1 and worker2 cannot reach each other"
    cluster.barrier()
    cluster.faults.heal()
    leave()


@starts_itself(world_size=3)
def test_a_loss_that_one_worker_notices_reaches_the_rest(cluster):
    join("hybrid", silence_timeout=2 if cluster.rank == 2 else None)
    events = watch()
    cluster.barrier()
    if cluster.rank == 1:
        lost = pytest.raises(WorkerLostError, match="worker2 lost it: it was silent")
        with cluster.freeze(0), lost:
            rpc.rpc_sync(0, abs, (1,), timeout=0)
        assert events.get(timeout=60).worker.name == "worker0"
        assert rpc.rpc_sync(2, abs, (-1,)) == 1
    leave()


def join_in_turn(cluster, **options):
    if cluster.rank:
        cluster.wait(f"joined {cluster.rank - 1}")
    join("hybrid", dynamic=True, **options)
    cluster.post(f"joined {cluster.rank}")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("spared", [0, 1], ids=["check", "join"])
@starts_itself()
def test_a_worker_that_leaves_in_a_handshake_does_not_fail_the_joiner(
    cluster, backend, spared, monkeypatch
):
    handshakes, interview = itertools.count(), handshake.interview

    def stall(conversation, *rest):
        if next(handshakes) < spared:
            return interview(conversation, *rest)
        conversation.hear()
        cluster.post("in a handshake")
        conversation.hear()  # until the shutdown closes it

    leave_as_another_joins(cluster, backend, stall, monkeypatch)


@starts_itself()
def test_nor_does_a_hybrid_worker_that_leaves_before_its_greeting(cluster, monkeypatch):
    def stall(conversation, *rest):
        poller = select.poll()
        poller.register(conversation.connection.descriptor(), select.POLLIN)
        poller.poll()
        cluster.post("in a handshake")
        poller.modify(conversation.connection.descriptor(), select.POLLHUP)
        poller.poll()
        raise ConnectionError("closed by the shutdown")

    leave_as_another_joins(cluster, "hybrid", stall, monkeypatch)


@starts_itself()
def test_nor_does_a_reset_that_shows_as_an_unconnected_socket(cluster, monkeypatch):
    def stall(conversation, *rest):
        cluster.post("in a handshake")
        conversation.hear()

    def be_reset_once(conversation, *rest):
        monkeypatch.undo()
        with pytest.raises(ConnectionError):
            conversation.hear()
        raise OSError(errno.ENOTCONN, "as from getpeername")

    monkeypatch.setattr(handshake, "introduce", be_reset_once)
    leave_as_another_joins(cluster, "tcp", stall, monkeypatch)


def leave_as_another_joins(cluster, backend, stall, monkeypatch):
    if cluster.rank == 0:
        monkeypatch.setattr(handshake, "interview", stall)
        join(backend, dynamic=True)
        cluster.post("joined")
        cluster.wait("in a handshake")
    else:
        cluster.wait("joined")
        join(backend, dynamic=True)
        assert worker_names() == ["worker1"]
    rpc.shutdown()


def stall_after_the_first(cluster):
    def wrap(connection, peer):
        cluster.post("dialling")
        cluster.wait("go on")
        return connection

    return wrap


@starts_itself(world_size=3)
def test_a_worker_that_is_still_dialling_can_be_reached_by_all(cluster):
    if cluster.rank == 2:
        join_in_turn(cluster, wrap_connection=stall_after_the_first(cluster))
    else:
        join_in_turn(cluster)
    if cluster.rank == 0:
        cluster.wait("dialling")
        rref = rpc.remote("worker2", abs, (-7,))
        fetched = rpc.rpc_async(1, fetch, (rref,))
        cluster.wait_until(
            lambda: any(
                c.peer == "worker2" for c in rpc.rpc_sync(1, rpc.calls_in_flight)
            ),
            "the fetch to wait for the joiner",
        )
        cluster.post("go on")
        assert fetched.wait() == 7
        del rref
    leave()


@starts_itself(world_size=3)
def test_a_holder_that_never_reached_the_owner_keeps_nothing(cluster):
    if cluster.rank == 2:
        join_in_turn(cluster, wrap_connection=stall_after_the_first(cluster))
    join_in_turn(cluster)
    if cluster.rank == 0:
        cluster.wait("dialling")
        rref = rpc.remote(1, bytes, (10,))
        rref.to_here()
        sent = rpc.rpc_async("worker2", keep, (rref,))
        del rref
        cluster.kill(2)
        with pytest.raises(WorkerLostError):
            sent.wait()
        cluster.wait_until(lambda: not rpc.rpc_sync(1, owned), "the value to be freed")
    leave()


@pytest.mark.parametrize(
    "mistake, error",
    [
        ({"backend": "process_group"}, RpcError),
        ({"secret": SECRET[::-1]}, AuthenticationError),
        ({"name": "worker0"}, RpcError),
    ],
    ids=["backend", "secret", "name"],
)
@starts_itself()
def test_a_refused_joiner_leaves_no_trace(cluster, mistake, error):
    right = {"backend": "hybrid", "dynamic": True, "secret": SECRET}
    if cluster.rank == 0:
        join(**right)
        events = watch()
        cluster.post("founded")
        assert events.get(timeout=60)[:2] == ("joined", rpc.WorkerInfo("worker1", 1))
    else:
        cluster.wait("founded")
        with pytest.raises(error):
            join(**{**right, **mistake})
        log = Log()
        join(**right)
        assert worker_names() == ["worker0", "worker1"]
        assert not log.lines("does not answer") + log.lines(level=logging.WARNING)
    leave()


@starts_itself()
def test_a_graceful_shutdown_in_a_membership_callback_raises(cluster):
    join("hybrid")
    raised = threading.Event()

    def on_change(event):
        with pytest.raises(RpcError, match="cannot run inside one"):
            rpc.shutdown()
        raised.set()

    rpc.watch_membership(on_change)
    cluster.barrier()
    if cluster.rank == 0:
        cluster.kill(1)
        assert raised.wait(60)
    leave()


def wait_with_the_gil(pid_of_caller):
    os.kill(pid_of_caller, signal.SIGUSR1)
    hold_the_gil(3)


@starts_itself(world_size=3)
def test_a_joiner_has_no_busy_worker_expelled(cluster, monkeypatch):
    monkeypatch.setattr(roster, "ANSWER_SECONDS", 0.5)
    pid = cluster.post("pid", os.getpid()) if cluster.rank == 2 else cluster.wait("pid")
    is_busy = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: is_busy.set())
    if cluster.rank < 2:
        join("hybrid", dynamic=True)
    cluster.barrier()
    if cluster.rank == 0:
        rpc.rpc_sync(1, wait_with_the_gil, (pid,))
    elif cluster.rank == 2:
        monkeypatch.setattr(startup, "HANDSHAKE_SECONDS", 0.5)
        cluster.wait_until(is_busy.is_set, "worker1 to be busy")
        with pytest.raises(WorkerLostError, match="worker1 and worker2 cannot reach"):
            join("hybrid", dynamic=True)
    cluster.barrier()
    if cluster.rank < 2:
        assert rpc.rpc_sync(1 - cluster.rank, abs, (-1,)) == 1
    cluster.barrier()
    if cluster.rank < 2:
        rpc.shutdown()


@starts_itself(world_size=5)
def test_workers_that_watch_each_other_and_freeze_together_are_lost(cluster):
    if cluster.rank < 4:  # the last to join is the only one to stay awake
        cluster.post(f"pid{cluster.rank}", os.getpid())
    if cluster.rank:
        cluster.wait(f"joined{cluster.rank - 1}")
    join("tcp", dynamic=True, silence_timeout=2, reconnect_grace=0.2)
    cluster.post(f"joined{cluster.rank}", True)
    if cluster.rank == 4:
        pids = [cluster.wait(f"pid{rank}") for rank in range(4)]
        try:
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            cluster.wait_until(lambda: worker_names() == ["worker4"], "the losses", 30)
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
    leave()
