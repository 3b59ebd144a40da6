"""Starting, joining, leaving, and `rpc.session`."""

import logging
import operator
import sys

import pytest
import torch

from rpcbackends import rpc
from rpcbackends.errors import RpcTimeoutError, WorkerLostError
from tests.group import support
from tests.group.support import BACKENDS, Log, join, starts_itself, watch


@starts_itself()
def test_the_start_up_timeout_names_who_did_not_come(cluster):
    options = rpc.RpcBackendOptions(init_method=cluster.init_method, init_timeout=3)
    cluster.barrier()
    with pytest.raises(RpcTimeoutError, match=r"waiting for ranks 1, 3, 4 to join"):
        rpc.init_rpc(cluster.name(cluster.rank), None, 2 * cluster.rank, 5, options)


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself(world_size=3)
def test_a_restarted_worker_is_a_new_incarnation(cluster, backend):
    if cluster.rank == 0:
        join(backend, dynamic=True)
        events = watch()
        rpc.watch_membership(lambda event: 1 / 0)
        ended = []
        rpc.watch_membership(ended.append)()
        cluster.post("watching")
        worker = rpc.WorkerInfo("worker1", 1)
        assert events.get(timeout=60) == ("joined", worker, None)
        old = rpc.remote(worker, torch.ones, (1,))
        old.to_here()
        cluster.kill(1)
        cluster.post("killed")
        assert events.get(timeout=60)[:2] == ("lost", worker)
        assert events.get(timeout=60) == ("joined", worker, None)
        assert rpc.remote(worker, torch.zeros, (1,)).to_here() == 0
        for use in old.to_here, old.rpc_sync().sum:
            with pytest.raises(WorkerLostError):
                use()
        with pytest.raises(WorkerLostError):
            rpc.rpc_sync(worker, operator.methodcaller("to_here"), (old,))
        cluster.post("checked")
        assert events.get(timeout=60) == ("lost", worker, "it shut down")
        assert not ended
    else:
        cluster.wait("watching" if cluster.rank == 1 else "killed")
        join(backend, rank=1, dynamic=True)
        cluster.wait("checked")
    rpc.shutdown()


def session(cluster, **keywords):
    name, options = cluster.name(cluster.rank), cluster.rpc_backend_options()
    return rpc.session(name, cluster.backend, cluster.rank, 2, options, **keywords)


def fail_remotely():
    raise KeyError("the cause")


@starts_itself()
def test_a_session_that_fails(cluster):
    if cluster.rank == 1:
        with session(cluster):
            with pytest.raises(WorkerLostError, match="it failed with KeyError: 'the"):
                waiting = rpc.rpc_async(0, support.block)
                cluster.post("calling")
                waiting.wait()
            cluster.wait("left")  # so it cannot have waited for us
        return

    def reporter(error):
        reported.append(error)
        raise ConnectionError("the reporter is down")

    def inner():
        with session(cluster, reporter=reporter):
            cluster.wait("calling")
            rpc.rpc_sync(1, fail_remotely)

    log, reported = Log(), []
    with pytest.raises(KeyError) as raised:
        inner()
    cluster.post("left")
    support.release()
    assert reported == [raised.value] and not rpc.is_initialized()
    (text,) = log.lines("worker worker0 failed", logging.ERROR)
    frames = "in test_a_session_that_fails", "in inner", "in fail_remotely"
    assert [text.count(frame) for frame in frames] == [1, 1, 1], text
    assert sorted(frames, key=text.index) == list(frames)


@starts_itself()
def test_a_session_that_ends_well_waits_for_its_peers(cluster):
    log = Log()
    with pytest.raises(SystemExit), session(cluster, reporter=pytest.fail):
        if cluster.rank == 0:
            cluster.wait("leaving")
            assert rpc.rpc_sync(1, abs, (-1,)) == 1
        else:
            cluster.post("leaving")
        sys.exit(0)
    assert not rpc.is_initialized()
    assert not log.lines(level=logging.WARNING)
