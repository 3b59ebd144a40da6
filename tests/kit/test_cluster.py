"""The cluster, used directly."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rpcbackends.errors import RpcTimeoutError
from rpcbackends.rpc import BackendType, RpcBackendOptions
from rpctest import ExecMode, RpcAgentTestFixture, current_cluster, dist_init


def gather(cluster, flag, value):
    cluster.post(f"{flag} {cluster.rank}", value)
    return [cluster.wait(f"{flag} {rank}") for rank in range(cluster.world_size)]


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def wait_for_release():
    current_cluster().wait("release")


def whose_rank(*, offset):
    return current_cluster().rank + offset


@dist_init(world_size=2)
def test_a_mode_runs_the_function_where_it_says(cluster, exec_mode):
    peer = 1 - cluster.rank
    expected = cluster.rank if exec_mode is ExecMode.LOCAL else peer
    assert exec_mode.call(cluster.name(peer), whose_rank, offset=10) == expected + 10


@dist_init(world_size=2, setup_rpc=False, setup_process_group=True)
def test_ddp_works_on_a_plain_process_group(cluster):
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([1.0 + cluster.rank])).backward()
    assert model.module.weight.grad.item() == 1.5
    assert dist.get_backend() == "gloo"


@dist_init(setup_rpc=False)
def test_ranks_draw_different_random_numbers(cluster):
    assert len(set(gather(cluster, "drawn", tuple(torch.rand(4).tolist())))) == 4


@dist_init(world_size=3, setup_rpc=False)
def test_freeze_resume_and_kill(cluster):
    pids = gather(cluster, "pid", os.getpid())
    if cluster.rank == 0:
        with cluster.freeze(2):
            assert state_of(pids[2]) == "T"
        assert state_of(pids[2]) != "T"
        cluster.kill(2)
    if cluster.rank != 2:
        cluster.wait_until_node_failure(2)
        assert not os.path.exists(f"/proc/{pids[2]}")
    cluster.barrier()


@dist_init(world_size=1, setup_rpc=False)
def test_mistakes_are_named(cluster):
    with pytest.raises(ValueError, match="no rank 1: ranks are 0 to 0"):
        cluster.kill(1)
    with pytest.raises(pytest.fail.Exception, match="in vain for: pigs to fly"):
        cluster.wait_until(lambda: False, "pigs to fly", timeout=0.01)


def test_bad_arguments_are_refused_when_decorating():
    with pytest.raises(TypeError, match="as in world_size=2"):
        dist_init(2)
    with pytest.raises(ValueError, match="world_size"):
        dist_init(world_size=0)
    with pytest.raises(ValueError, match="timeout"):
        dist_init(timeout=0)
    with pytest.raises(RuntimeError, match="there is no cluster here"):
        current_cluster()


class TestOverrides(RpcAgentTestFixture):
    world_size = 1
    rpc_backend = BackendType.PROCESS_GROUP

    @property
    def rpc_backend_options(self):
        return RpcBackendOptions(init_method=self.init_method, rpc_timeout=0.01)

    @dist_init
    def test_backend_and_options_are_those_of_the_class(self, cluster):
        assert cluster.backend == "process_group"
        with pytest.raises(RpcTimeoutError):
            cluster.rpc.rpc_sync("worker0", wait_for_release)
        cluster.post("release")


class TestClassStyle(RpcAgentTestFixture):
    world_size = 2

    @dist_init(setup_rpc=False)
    def test_starting_rpc_by_hand(self):
        rpc = self.cluster.rpc
        assert self.rpc_backend_options.init_method == self.init_method
        rpc.init_rpc(
            f"node{self.rank}",
            backend=self.rpc_backend,
            rank=self.rank,
            world_size=self.world_size,
            rpc_backend_options=self.rpc_backend_options,
        )
        assert rpc.rpc_sync("node1", whose_rank, kwargs={"offset": 0}) == 1
        rpc.shutdown()

    @dist_init
    def test_an_rref_on_self_is_no_leak(self):
        self.rref = self.cluster.rpc.remote("worker0", int, args=("7",))
        assert self.rref.to_here() == 7


def test_ranks_start_where_multiprocessing_acknowledges_descriptors(run_tests):
    result = run_tests("""
        import multiprocessing.reduction
        multiprocessing.reduction.ACKNOWLEDGE = True  # as on macOS, and from 3.14 on

        @plain
        def test_nothing():
            pass
        """)
    result.assert_outcomes(passed=1)


@dist_init(world_size=2, setup_rpc=False)
def test_a_rank_looks_as_it_does_under_torchrun(cluster):
    from torch.distributed.device_mesh import init_device_mesh

    assert os.environ["RANK"] == os.environ["LOCAL_RANK"] == str(cluster.rank)
    assert os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"] == "2"
    mesh = init_device_mesh("cpu", (2,))
    assert mesh.get_local_rank() == cluster.rank
    dist.barrier()
    dist.destroy_process_group()


@dist_init(stages=[4, 2], setup_rpc=False, setup_process_group=True)
def test_a_checkpoint_saved_on_four_ranks_loads_on_two(cluster, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.tensor import Shard, distribute_tensor

    whole = torch.arange(8.0)
    start = whole if cluster.stage == 0 else torch.zeros(8)
    state = {"weight": distribute_tensor(start, mesh_of(cluster), [Shard(0)])}
    if cluster.stage == 0:
        checkpoint.save(state, checkpoint_id=tmp_path)
    else:
        checkpoint.load(state, checkpoint_id=tmp_path)
        assert torch.equal(state["weight"].to_local(), whole.chunk(2)[cluster.rank])


def mesh_of(cluster):
    return dist.init_device_mesh("cpu", (cluster.world_size,))


@dist_init(world_size=2, setup_rpc=False)
def test_a_restarted_rank_rejoins_a_dynamic_group(cluster):
    cluster.init_rpc(world_size=None)
    cluster.post(f"rank {cluster.rank} is up, {cluster.restarts}", os.getpid())
    if cluster.rank == 0:
        with pytest.raises(ValueError, match="rank 1 is alive"):
            cluster.restart(1)
        for restarts in range(3):
            pid = cluster.wait(f"rank 1 is up, {restarts}")
            assert cluster.rpc.rpc_sync("worker1", os.getpid) == pid
            if restarts < 2:
                cluster.kill(1)
                cluster.wait_until_node_failure(1)
                cluster.restart(1)
