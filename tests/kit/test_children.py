"""The checks in ranks that another harness starts."""

import os
import signal
import subprocess
import sys

import pytest

from rpcbackends.cli.commands import check as command
from rpctest.checks import Check
from tests.kit.reports import run_module

TRAINER = """
import os, sys
from datetime import timedelta
import torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

def drift(rank, wrong=True):
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    (model.module if wrong else model)(torch.full((2,), rank + 1.0)).backward()
    for parameter in model.parameters():
        parameter.data -= parameter.grad
    return model

def right(rank):
    drift(rank, wrong=False)

def deadlock(rank):
    dist.recv(torch.ones(1), 1 - rank)

def time_out(rank):
    hasty = dist.new_group()
    hasty._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=1))
    dist.barrier()
    dist.all_reduce(torch.ones(1), group=hasty if rank == 0 else None)

def desert(rank):
    if rank == 0:
        dist.barrier()

def join(rank, folder):
    store = f"file://{os.path.abspath(folder)}/store"
    dist.init_process_group("gloo", store, rank=rank, world_size=2)

def run(rank, folder, body, *args):
    join(rank, folder)
    global kept
    kept = body(rank, *args)

if __name__ == "__main__":
    assert "pytest" not in sys.modules
    dist.init_process_group("gloo")
    assert "pytest" not in sys.modules
    kept = globals()[sys.argv[1]](dist.get_rank())
"""

TESTS = """
import multiprocessing
import torch._dynamo  # once, and not in each forked child
import torch, torch.distributed as dist, torch.multiprocessing as mp
import trainer

def start(folder, body, *args, method="fork"):
    mp.start_processes(trainer.run, (folder, body, *args), 2, start_method=method)

def hand_over(rank, path, event):
    if rank == 0:
        path.write_text("weights")
    if event:
        event.wait() if rank else event.set()
    while not os.path.lexists(path):
        time.sleep(0.01)
    path.read_text()

def fail(rank):
    dist.barrier(async_op=True).get_future().wait()
    dist.all_reduce(torch.ones(1), async_op=True)
    raise ValueError("on purpose")

def test_right(tmp_path):
    start(tmp_path, trainer.right)

def test_drift(tmp_path):
    start(tmp_path, trainer.drift, method="spawn")

@pytest.mark.rpc_no_check("replicas")
def test_opted_out(tmp_path):
    start(tmp_path, trainer.drift)

def test_deadlock(tmp_path):
    start(tmp_path, trainer.deadlock)

def test_timed_out(tmp_path):
    start(tmp_path, trainer.time_out)

def test_deserted(tmp_path):
    start(tmp_path, trainer.desert)

def test_race(tmp_path):
    start(tmp_path, hand_over, tmp_path / "f", None)

def test_event(tmp_path):
    start(tmp_path, hand_over, tmp_path / "f", multiprocessing.Event())

def test_expected_error(tmp_path):
    with pytest.raises(mp.ProcessRaisedException):
        start(tmp_path, fail)

@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(trainer.join, [(0, folder), (1, folder)], chunksize=1)
        yield pool

def with_own_rank(body):
    dist.barrier()
    body(dist.get_rank())
    import gc; gc.collect()

def test_pool_drift(pool):
    pool.map(with_own_rank, [trainer.drift] * 2, chunksize=1)

def test_pool_right(pool):
    pool.map(with_own_rank, [trainer.right] * 2, chunksize=1)

def test_pool_deadlock(pool):
    pool.map(with_own_rank, [trainer.deadlock] * 2, chunksize=1)

@dist_init(world_size=2, setup_rpc=False, setup_process_group=True)
def test_own_ranks(cluster):
    trainer.drift(cluster.rank)
"""
CHECK = [sys.executable, "-m", "rpcbackends", "check"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("children")
    (folder / "trainer.py").write_text(TRAINER)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK.items():
            patch.setenv(name, value)
        return run_module(folder, TESTS, "--rpc-check-children")


def check(folder, *arguments):
    return subprocess.run(
        [*CHECK, *arguments],
        cwd=folder,
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=200,
    )


def torchrun(*script):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return [*launcher, *address, "--local-addr=127.0.0.1", *script]


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("drift", "the replicas of weight differ"),
        ("deadlock", "the run deadlocked: every rank waits for another"),
        ("deserted", "rank 0's barrier at trainer.py:"),
        ("timed_out", "rank 0's all_reduce at trainer.py:"),
        ("race", "ranks 0 and 1 race for the file"),
        ("pool_drift", "the replicas of weight differ"),
        ("pool_deadlock", "the run deadlocked: every rank waits for another"),
        ("own_ranks", "the replicas of weight differ"),
    ],
)
def test_a_finding_fails_the_test_that_started_the_ranks(run, test, expected):
    assert run.failure(f"test_{test}").startswith(expected)


@pytest.mark.parametrize(
    "test", ["right", "opted_out", "event", "expected_error", "pool_right"]
)
def test_right_children_pass(run, test):
    run.assert_passed(f"test_{test}")


def test_the_summary_counts_the_ranks(run):
    assert "rpctest checked 20 ranks that tests started" in run.output


def test_a_deadlock_under_torchrun_ends_it(folder):
    done = check(folder, "--", *torchrun("trainer.py", "deadlock"))
    assert done.returncode == 1
    assert "rank 1  recv(float32, [1], src=0)  trainer.py:" in done.stderr
    assert "in deadlock\n" in done.stderr


def test_a_check_can_be_left_out(folder):
    script = (
        "import torch.multiprocessing as mp, trainer\n"
        "mp.start_processes(trainer.run, ('.', trainer.drift), 2, start_method='fork')"
    )
    done = check(folder, "--no-check-replicas", "--", sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr
    assert done.stderr.endswith("rpcbackends check: no findings in 2 ranks\n")
    assert list(command._CHECKS) == list(Check)


def test_the_status_is_otherwise_the_commands(folder):
    done = check(folder, "--", "sh", "-c", "echo $0; exit 3", "--")
    assert (done.returncode, done.stdout) == (3, "--\n")
    assert "nothing was checked" in done.stderr
    assert check(folder, "--", "sh", "-c", "kill $$").returncode == 128 + signal.SIGTERM
    done = check(folder, "--", "no-such-program")
    assert done.returncode == 127 and "cannot run no-such-program" in done.stderr
    assert check(folder).returncode == 2
