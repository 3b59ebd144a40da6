"""What a worker keeps for peers that have stopped reading stays bounded."""

import threading

import pytest
import torch

from rpcbackends import autograd, rpc
from rpcbackends._group.peer import ALWAYS_ALLOWED_BYTES, TO_SEND
from rpcbackends.errors import RpcTimeoutError, SerializationError
from rpctest import current_cluster, dist_init

MIB = 1 << 20
WEIGHTS = torch.ones(2 * MIB)  # 8 MiB
go = torch.futures.Future()
asked = threading.Semaphore(0)


def backlogs():
    return {peer.peer: peer.bytes_unacknowledged for peer in rpc.metrics().peers}


def runtime_threads():
    return sum(t.name.startswith("rpcbackends") for t in threading.enumerate())


@rpc.functions.async_execution
def weights_later():
    asked.release()
    return go.then(lambda _: WEIGHTS)


def sums_of(futures):
    sums = []
    while futures:
        sums.append(futures.pop(0).wait().sum().item())
    return sums


def freeze_callers_then_answer(cluster, callers, calls):
    for _ in range(len(callers) * calls):
        asked.acquire()
    frozen = [cluster.freeze(caller) for caller in callers]
    go.set_result(None)
    return frozen


@dist_init(world_size=6, timeout=180)
def test_the_total_over_all_frozen_peers_is_bounded(cluster):
    callers, calls = [2, 3, 4, 5], 34
    if cluster.rank in callers:
        futures = [rpc.rpc_async(0, weights_later, timeout=0) for _ in range(calls)]
        assert sums_of(futures) == [2 * MIB] * calls
    elif cluster.rank == 1:
        cluster.wait("frozen")
        for _ in range(5):
            assert rpc.rpc_sync(0, torch.ones, (4 * MIB,)).sum() == 4 * MIB
        cluster.post("served")
    else:
        before = runtime_threads()
        freeze_callers_then_answer(cluster, callers, calls)
        cluster.post("frozen")
        cluster.wait("served")
        one_over = ALWAYS_ALLOWED_BYTES + WEIGHTS.nbytes
        assert max(backlogs().values()) <= TO_SEND.own + one_over
        assert sum(backlogs().values()) <= sum(TO_SEND) + len(callers) * one_over
        assert runtime_threads() <= before + 16
        for caller in callers:
            cluster.resume(caller)


@dist_init(world_size=2, timeout=180)
def test_a_result_that_changes_while_it_waits_is_refused(cluster):
    if cluster.rank == 0:
        freeze_callers_then_answer(cluster, [1], 40)
        WEIGHTS.zero_()
        cluster.resume(1)
        return
    futures = [rpc.rpc_async(0, weights_later, timeout=0) for _ in range(40)]
    refused = 0
    while futures:
        try:
            assert futures.pop().wait().eq(1).all()
        except SerializationError as error:
            refused += "changed in place" in str(error)
    assert 0 < refused < 10


def large_leaf():
    return torch.ones(8 * MIB, requires_grad=True)  # 32 MiB


@dist_init(world_size=2, timeout=180, rpc_options={"rpc_timeout": 0.05})
def test_gradients_for_a_frozen_peer_do_not_pile_up(cluster):
    if cluster.rank == 1:
        return
    with autograd.context() as context:
        loss = rpc.rpc_sync(1, large_leaf, timeout=0).square().sum()
        with current_cluster().freeze(1):
            for _ in range(14):
                with pytest.raises(RpcTimeoutError):
                    autograd.backward(context, [loss], retain_graph=True)
            assert backlogs()["worker1"] <= TO_SEND.own + 33 * MIB
