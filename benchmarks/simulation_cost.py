"""What one seed of a three-rank test costs, beside one run of it on a real backend.

The test makes a nested call, an RRef and a backward pass on each rank, waits out an
hour's timeout if it is simulated, and shuts down gracefully. Warm-up is left out.
"""

import argparse
import json

from pytest_runs import run_pytest

TESTS = """
import time, pytest, torch
from rpcbackends import autograd, errors, rpc
from rpctest import dist_init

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

@pytest.mark.simulated(seeds={count})
@dist_init(world_size=3)
def test_simulated(cluster):
    work(cluster)

@pytest.mark.simulated(seeds={count})
@dist_init(world_size=3, setup_rpc=False)
def test_empty(cluster):
    pass

@pytest.mark.simulated(seeds={count})
@dist_init(world_size=3)
def test_idle_group(cluster):
    pass

@pytest.mark.parametrize("repeat", range({count}))
@dist_init(world_size=3)
def test_real(cluster, repeat):
    work(cluster)
"""

FLOORS = {
    "test_empty": "an empty test without RPC",
    "test_idle_group": "an empty test that starts RPC and shuts it down",
}

CONFTEST = """
import json, time, psutil, pytest

def clocks():
    family = [psutil.Process(), *psutil.Process().children()]
    return time.monotonic(), sum(sum(p.cpu_times()[:4]) for p in family)

start = []

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logstart():
    start[:] = start or clocks()

def pytest_terminal_summary():
    with open("cost.json", "w") as file:
        json.dump([after - before for before, after in zip(start, clocks())], file)
"""


def cost(test: str, count: int) -> list[float]:
    """Return the seconds of one run, on the wall clock and of CPU in all processes."""
    files = {"test_cost.py": TESTS.format(count=count), "conftest.py": CONFTEST}
    with run_pytest(files, f"test_cost.py::{test}") as folder:
        totals = json.loads((folder / "cost.json").read_text())
        return [total / count for total in totals]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=120)
    count = parser.parse_args().seeds
    wall, cpu = cost("test_simulated", count)
    print(f"simulated: {wall:.3f} s a seed, {cpu:.3f} s of CPU", flush=True)
    real_wall, real_cpu = cost("test_real", count)
    print(f"real:      {real_wall:.3f} s a run,  {real_cpu:.3f} s of CPU")
    print(
        f"ratio:     {wall / real_wall:.2f}, and {cpu / real_cpu:.2f} in CPU",
        flush=True,
    )
    for test, floor in FLOORS.items():
        print(f"{floor}: {cost(test, count)[0]:.3f} s a seed", flush=True)


if __name__ == "__main__":
    main()
