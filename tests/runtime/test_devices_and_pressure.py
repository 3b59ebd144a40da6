import threading

import pytest
import torch

from rpcbackends import rpc
from rpcbackends._group.credits import WINDOW_BYTES
from rpcbackends.errors import RpcTimeoutError, SerializationError
from rpctest import current_cluster, dist_init

released = threading.Event()


def device_and_shape(tensor):
    return tensor.device.type, list(tensor.shape)


@dist_init(world_size=3, rpc_options={"device_maps": {"worker1": {"cpu": "meta"}}})
def test_a_device_map_applies_to_one_worker(cluster):
    if cluster.rank == 0:
        found = [rpc.rpc_sync(to, device_and_shape, (torch.ones(3),)) for to in (1, 2)]
        assert found == [("meta", [3]), ("cpu", [3])]


@dist_init(world_size=2, rpc_options={"device_maps": {"worker1": {"meta": "cpu"}}})
def test_results_take_the_reverse_map(cluster):
    if cluster.rank == 0:
        assert rpc.rpc_sync(1, torch.ones, (3,)).is_meta
        assert rpc.remote(1, torch.ones, (3,)).to_here().is_meta


@dist_init(world_size=2, rpc_options={"device_maps": {"worker1": {"cpu": "cuda:99"}}})
def test_a_map_to_a_missing_device_fails_only_the_call(cluster):
    if cluster.rank == 0:
        with pytest.raises(SerializationError, match="CUDA|NVIDIA"):
            rpc.rpc_sync(1, torch.neg, (torch.ones(1),))
        assert rpc.rpc_sync(1, max, (1, 2)) == 2


@dist_init(world_size=1, setup_rpc=False)
def test_a_map_that_cannot_be_reversed_is_refused(cluster):
    with pytest.raises(ValueError, match="one-to-one"):
        cluster.init_rpc(device_maps={"worker0": {0: 1, "cuda:1": 1}})


def occupy_the_only_thread():
    current_cluster().post("occupied")
    released.wait()


@dist_init(world_size=2, rpc_options={"num_worker_threads": 1, "max_worker_threads": 1})
def test_a_fast_sender_is_held_back_until_the_callee_catches_up(cluster):
    if cluster.rank == 1:
        cluster.wait("held back")
        assert rpc.metrics().gauges["queued_calls"] <= 8
        released.set()
        return
    tensor = torch.zeros(WINDOW_BYTES // 8, dtype=torch.uint8)
    occupied = rpc.rpc_async(1, occupy_the_only_thread)
    cluster.wait("occupied")
    accepted = [rpc.rpc_async(1, len, (tensor,)) for _ in range(8)]
    sent = rpc.metrics().peers[0].bytes_sent
    with pytest.raises(RpcTimeoutError):
        rpc.rpc_async(1, len, (tensor,), timeout=0.1).wait()
    assert rpc.metrics().peers[0].bytes_sent == sent
    cluster.post("held back")
    accepted += [rpc.rpc_async(1, len, (tensor,)) for _ in range(12)]
    assert [future.wait() for future in accepted] == [len(tensor)] * 20
    occupied.wait()
