"""What one seed costs, beside one run of the same test on a real backend.

rpc:    three ranks each make a nested call, an RRef and a backward pass, wait out an
        hour's timeout if they are simulated, and shut down gracefully.
ddp:    four ranks take three small steps of DDP. Also how much all cores gain.
floors: empty tests, with and without RPC.
ranks:  one seed of three small steps of FSDP2 on many ranks, and the most memory that
        all its processes use (their proportional set sizes; Linux only).

Warm-up is left out. Except where it says so, a search runs one seed at a time.
"""

import argparse
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
from pytest_runs import run_pytest

from rpcbackends._environment import usable_cores

TESTS = """
import time, pytest, torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from rpcbackends import autograd, errors, rpc
from rpctest import dist_init

seeds = pytest.mark.simulated(seeds={count})
repeats = pytest.mark.parametrize("repeat", range({count}))

def ranks(count):
    options = dict(setup_rpc=False, setup_process_group=True, timeout=600)
    return dist_init(world_size=count, **options)

def relay(to, x):
    return rpc.rpc_sync(to, torch.sin, args=(x,))

def work(cluster):
    right, left = (cluster.rank + 1) % 3, (cluster.rank + 2) % 3
    x = torch.ones(3, requires_grad=True)
    with autograd.context() as context:
        y = rpc.remote(right, relay, args=(left, x)).to_here()
        autograd.backward(context, [y.sum()])
        assert torch.allclose(autograd.get_gradients(context)[x], x.cos())
    if cluster.backend == "simulated":
        with pytest.raises(errors.RpcTimeoutError):
            rpc.rpc_sync(right, time.sleep, args=(3601,), timeout=3600)

def train(cluster, wrap):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        inputs = torch.full((8, 64), cluster.rank / cluster.world_size)
        model(inputs).square().mean().backward()
        optimizer.step()

@seeds
@dist_init(world_size=3)
def test_rpc_simulated(cluster):
    work(cluster)

@repeats
@dist_init(world_size=3)
def test_rpc_real(cluster, repeat):
    work(cluster)

@seeds
@ranks(4)
def test_ddp_simulated(cluster):
    train(cluster, nn.parallel.DistributedDataParallel)

@repeats
@ranks(4)
def test_ddp_real(cluster, repeat):
    train(cluster, nn.parallel.DistributedDataParallel)

@seeds
@dist_init(world_size=3, setup_rpc=False)
def test_empty(cluster):
    pass

@seeds
@dist_init(world_size=3)
def test_idle_group(cluster):
    pass

@seeds
@ranks({ranks})
def test_fsdp(cluster):
    train(cluster, fully_shard)
"""

FLOORS = {
    "test_empty": "an empty test without RPC",
    "test_idle_group": "an empty test that starts RPC and shuts it down",
}

CONFTEST = """
import json, time, psutil, pytest

def clocks():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return time.monotonic(), sum(sum(p.cpu_times()[:4]) for p in family)

start = []

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logstart():
    start[:] = start or clocks()

def pytest_terminal_summary():
    with open("cost.json", "w") as file:
        json.dump([after - before for before, after in zip(start, clocks())], file)
"""
ONE_AT_A_TIME = "--rpc-jobs=1"
PARTS = "rpc", "ddp", "floors", "ranks"


def cost(test: str, count: int, *options: str, ranks: int = 1) -> list[float]:
    """Return the seconds of one run, on the wall clock and of CPU in all processes."""
    tests = TESTS.format(count=count, ranks=ranks)
    files = {"test_cost.py": tests, "conftest.py": CONFTEST}
    with run_pytest(files, f"test_cost.py::{test}", *options) as folder:
        totals = json.loads((folder / "cost.json").read_text())
        return [total / count for total in totals]


def compare(kind: str, count: int) -> tuple[float, float]:
    """Return the wall-clock seconds of a seed, and of a real run."""
    wall, cpu = cost(f"test_{kind}_simulated", count, ONE_AT_A_TIME)
    print(f"{kind}, simulated: {wall:.3f} s a seed, {cpu:.3f} s of CPU", flush=True)
    real_wall, real_cpu = cost(f"test_{kind}_real", count)
    print(f"{kind}, real:      {real_wall:.3f} s a run,  {real_cpu:.3f} s of CPU")
    ratios = f"{wall / real_wall:.2f}, and {cpu / real_cpu:.2f} in CPU"
    print(f"{kind}, ratio:     {ratios}", flush=True)
    return wall, real_wall


def memory_of_children() -> int:
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            total += child.memory_full_info().pss
    return total


def many_ranks(ranks: int) -> None:
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(cost, "test_fsdp", 1, ranks=ranks)
        while wait([run], timeout=0.2).not_done:
            peak = max(peak, memory_of_children())
    seconds = run.result()[0]
    print(f"FSDP2 on {ranks} ranks: {seconds:.1f} s a seed, {peak / 2**30:.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--seeds", type=int, default=120)
    parser.add_argument("--ranks", type=int, default=64)
    arguments = parser.parse_args()
    count, parts = arguments.seeds, arguments.only
    if "rpc" in parts:
        compare("rpc", count)
    if "ddp" in parts:
        alone, real = compare("ddp", count)
        wall = cost("test_ddp_simulated", count)[0]
        print(
            f"ddp, on {usable_cores()} cores: {wall:.3f} s a seed, with the warm-up "
            f"of all but one; {alone / wall:.2f} times as fast, and {wall / real:.2f} "
            "of a real run",
            flush=True,
        )
    for test, floor in FLOORS.items() if "floors" in parts else ():
        print(
            f"{floor}: {cost(test, count, ONE_AT_A_TIME)[0]:.3f} s a seed", flush=True
        )
    if "ranks" in parts:
        many_ranks(arguments.ranks)


if __name__ == "__main__":
    main()
