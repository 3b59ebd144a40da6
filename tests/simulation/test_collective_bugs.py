"""The search finds what a backend's freedoms and a kill can break, and tells how."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.kit.reports import run_module
from tests.simulation.test_collectives import pytestmark  # noqa: F401

SOURCE = """
import io
import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase

def ranks(count, backend="gloo"):
    return dist_init(world_size=count, setup_rpc=False, process_group_backend=backend)

@ranks(2, "nccl")
def test_both_send_first(cluster):
    dist.send(torch.ones(1), 1 - cluster.rank)
    dist.recv(torch.ones(1), 1 - cluster.rank)

@ranks(2, "nccl")
def test_groups_in_two_orders(cluster):
    groups = [dist.new_group(), dist.new_group()][:: 1 - 2 * cluster.rank]
    works = [dist.all_reduce(torch.ones(1), group=g, async_op=True) for g in groups]
    for work in works:
        work.wait()

@ranks(2)
def test_broadcast_as_a_barrier(cluster):
    store = dist.distributed_c10d._get_default_store()
    if cluster.rank == 1:
        time.sleep(1)
        store.set("ready", "")
    dist.broadcast(torch.ones(1), 0)
    assert store.check(["ready"])

@ranks(3)
def test_bits_of_a_sum(cluster):
    total = torch.tensor([1e8, -1e8, 1.0][cluster.rank])
    dist.all_reduce(total)
    assert total == 1

@ranks(3)
def test_survivors_agree(cluster):
    work = dist.all_reduce(torch.ones(1), async_op=True)
    if cluster.rank == 2:
        time.sleep(0.02)
        cluster.kill(2)
    try:
        cluster.post(f"ended {cluster.rank}", work.wait())
    except RuntimeError:
        cluster.post(f"ended {cluster.rank}", False)
    assert cluster.wait("ended 0") == cluster.wait("ended 1")

@pytest.mark.parametrize("name", ["last.pt", "draft.pt"])
@pytest.mark.simulated(faults=["kill"])
@dist_init(stages=[1, 1], setup_rpc=False)
def test_checkpoint(cluster, tmp_path, name):
    last = tmp_path / "last.pt"
    if cluster.stage == 0:
        for step in range(3):
            torch.save(torch.tensor(step), tmp_path / name)
            (tmp_path / name).replace(last)
    elif last.exists():
        assert torch.load(last) in range(3)

@pytest.mark.simulated(faults=["kill"])
@dist_init(world_size=2, setup_rpc=False)
def test_nothing_to_strike():
    pass

@dist_init(world_size=1, setup_rpc=False)
def test_one_line():
    box = {"total": 0}

    def add():
        box["total"] = box["total"] + 1

    (thread := threading.Thread(target=add)).start()
    add()
    thread.join()
    assert box["total"] == 2

@dist_init(world_size=1, setup_rpc=False)
def test_library_thread():
    weights, saved = torch.zeros(1), io.BytesIO()
    (thread := threading.Thread(target=torch.save, args=(weights, saved))).start()
    weights += 1
    thread.join()
    assert torch.load(io.BytesIO(saved.getvalue())) == 0

class TestInTorchsStyle(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_key_without_waiting(self):
        store = dist.FileStore(self.file_name, 2)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)
        if self.rank == 0:
            store.set("address", "")
        else:
            time.sleep(0.001)
            self.assertTrue(store.check(["address"]))
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    options = "--rpc-backend=simulated", "--rpc-seeds=40", "--rpc-torch-tests"
    return run_module(tmp_path_factory.mktemp("search"), SOURCE, *options)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("both_send_first", "waits in each send for its receive"),
        ("groups_in_two_orders", "runs the collectives of all its groups in one queue"),
        (
            "broadcast_as_a_barrier",
            "lets broadcast #1 of the default group end without",
        ),
        ("bits_of_a_sum", "sums each all_reduce of 4 bytes .* in another order"),
        ("survivors_agree", "awaits all_reduce #1 of the default group, delayed"),
        ("one_line", "between the read and the write of"),
        ("library_thread", "(is held|gives way) .*Thread"),
    ],
)
def test_the_story_marks_the_cause(session, name, cause):
    report = session.failure(f"test_{name}[simulated]")
    assert re.search(rf"^\* .* {cause}", report, re.M)


def test_nccl_ends_a_rank_that_times_out(session):
    report = session.failure("test_groups_in_two_orders[simulated]")
    assert re.search("Watchdog caught .* it is queued behind all_reduce", report)


def test_a_kill_breaks_a_checkpoint_that_is_saved_in_place(session):
    report = session.failure("test_checkpoint[last.pt-simulated]")
    assert re.search(r"has written a part of last.pt.*\n\* .* is killed", report)
    session.assert_passed("test_checkpoint[draft.pt-simulated]")


def test_a_search_in_which_no_fault_struck_fails(session):
    assert "no fault struck" in session.failure("test_nothing_to_strike[simulated]")


def test_a_test_for_torchs_harness_is_searched(session):
    report = session.failure("test_key_without_waiting")
    assert "asks a store to check 'address'" in report
    assert re.search("Replay it with: .* --rpc-torch-tests", report)


SCRIPT = """
import os, sys, torch
import torch.distributed as dist
import torch.multiprocessing as mp

def main(rank, shares):
    dist.init_process_group("gloo", rank=rank, world_size=3)
    dist.all_reduce(total := torch.tensor(shares[rank]))
    assert total == 1

if __name__ == "__main__":
    shares = list(map(float, sys.argv[1:]))
"""
LAUNCHES = {
    "torchrun": "    main(int(os.environ['RANK']), shares)",
    "spawn": "    mp.spawn(main, (shares,), nprocs=3)",
}


def simulate(folder, *arguments):
    command = [sys.executable, "-m", "rpcbackends", "simulate", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done


def test_a_script_for_torchrun_is_searched_and_replayed(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT + LAUNCHES["torchrun"])
    found = simulate(tmp_path, "--nproc", "3", "job.py", "1e8", "-1e8", "1")
    assert found.returncode == 1 and "in another order" in found.stdout
    replay = re.search("Replay it with: rpcbackends simulate (.*)", found.stdout)[1]
    again = simulate(tmp_path, *shlex.split(replay))
    assert again.returncode == 1 and "seeds simulated: 1;" in again.stdout


def test_a_right_script_that_spawns_passes(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT + LAUNCHES["spawn"])
    done = simulate(tmp_path, "--nproc", "3", "--seeds", "4", "job.py", "2", "-2", "1")
    assert done.returncode == 0 and "seeds simulated: 4;" in done.stdout
