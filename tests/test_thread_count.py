"""`torch.set_num_threads` holds wherever the package runs a program's function."""

import ctypes
import threading

import pytest
import torch

from rpcbackends import rpc
from rpcbackends.service import TensorClient, TensorServer
from rpctest import dist_init
from tests.group.support import join
from tests.training.support import runner_for, steps

pytestmark = pytest.mark.skipif(
    not torch.backends.openmp.is_available(), reason="this torch has no OpenMP"
)


def count():
    # Not `torch.get_num_threads`, which first gives its thread the number.
    return ctypes.CDLL(torch._C.__file__).omp_get_max_threads()


async def count_on_a_loop():
    return count()


def count_in_a_stream():
    yield count()


class Counter:
    def __init__(self):
        self.first = count()

    def counts(self):
        return self.first, count()


@dist_init(world_size=2, setup_rpc=False)
def test_calls_and_actors_follow_a_number_that_was_set_before_joining(cluster):
    torch.set_num_threads(3)
    join("tcp")
    if cluster.rank == 0:
        assert rpc.rpc_sync(1, count) == 3
        assert rpc.rpc_sync(1, count_on_a_loop) == 3
        assert list(rpc.stream(1, count_in_a_stream)) == [3]
        assert rpc.rpc_async(1, int).then(lambda _: count()).wait() == 3
        assert rpc.actor(1, Counter).counts().wait() == (3, 3)
    rpc.shutdown()


together = threading.Barrier(4)


def count_on_each_thread():
    together.wait(30)
    return count()


@dist_init(world_size=2)
def test_every_serving_thread_follows_a_later_number(cluster):
    for number in (3, 5) if cluster.rank == 0 else ():
        rpc.rpc_sync(1, torch.set_num_threads, (number,))
        futures = [rpc.rpc_async(1, count_on_each_thread) for _ in range(4)]
        assert [future.wait() for future in futures] == [number] * 4
        assert rpc.rpc_sync(1, count_on_a_loop) == number


@dist_init(world_size=1)
def test_a_trial_follows_it(cluster):
    counts = []
    torch.set_num_threads(3)
    runner = runner_for(validate=lambda _: counts.append(count()) or {"loss": 0})
    runner.run(steps(1))
    assert counts == [3]


@dist_init(world_size=1, setup_rpc=False)
def test_a_handler_of_the_service_follows_it(cluster):
    torch.set_num_threads(3)
    with (
        TensorServer({"f": lambda x: x * count()}) as server,
        TensorClient(server.endpoint) as client,
    ):
        assert client.module("f")(torch.ones(())) == 3
