"""Times the test kit: a test, the checks, and a seed of the simulator.

Each side of a comparison is a pytest session or a job of its own. A session's first
test pays for the warm-up, and does not count.
"""

import contextlib
import functools
import json
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import psutil

from rpcbackends._bench import workers
from rpcbackends._bench.comparing import Row, compare, row_of, timer
from rpcbackends._bench.pytest_runs import ENVIRONMENT, run_pytest
from rpcbackends._bench.tables import Rows, Tables

# The last takes 40 minutes, so it runs only when it is asked for.
PARTS = "test", "checks", "simulator", "many-ranks", "torch-suite"
_TESTS, _SEEDS, _MANY_RANKS = 10, 80, 64
_WITH_THE_KIT = "-prpctest.plugin"
# glibc moves these limits by what a process has freed, which shifts a step by a tenth.
_STEADY_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": "1000000000",
    "MALLOC_TRIM_THRESHOLD_": "1000000000",
}

_TRIVIAL = """
import pytest
from rpctest import dist_init

@pytest.mark.parametrize("repeat", range({count}))
@dist_init(world_size=4)
def test_trivial(cluster, repeat):
    assert cluster.rpc.get_worker_info().id == cluster.rank
"""

_TRIVIAL_FOR_TORCH = """
from torch.distributed import rpc
from torch.testing._internal.common_distributed import MultiProcessTestCase

class TestTrivial(MultiProcessTestCase):
    world_size = 4

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_trivial(self):
        options = rpc.TensorPipeRpcBackendOptions()
        options.init_method = "file://" + self.file_name
        rpc.init_rpc(f"worker{self.rank}", None, self.rank, 4, options)
        assert rpc.get_worker_info().id == self.rank
        rpc.shutdown()
"""

_SEARCHED = """
import time, pytest, torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from rpcbackends import autograd, errors, rpc
from rpctest import dist_init

@pytest.mark.simulated(seeds=1)
@dist_init(world_size=1)
def test_simulated_warm_up(cluster):
    pass

@dist_init(world_size=1)
def test_real_warm_up(cluster):
    pass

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
@ranks({many})
def test_fsdp_simulated(cluster):
    train(cluster, fully_shard)
"""

_TORCH_SUITE = """
from torch.testing._internal.distributed import distributed_test as suite

class TestGloo(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
"""


def run(only: Sequence[str] = PARTS[:-1], rounds: int = 3) -> Tables:
    workers.require_known(only, PARTS)
    rows = []
    if "test" in only:
        name, peer = "A test on four ranks", "torch's harness"
        rows.append(compare(name, _time_test, peer, _time_torch_test, rounds, False))
    if "checks" in only:
        rows += _compare_checks(rounds)
    if "simulator" in only:
        rows.append(_compare_seed("A seed of three RPC workers", "rpc", rounds))
        rows.append(_compare_seed("A seed of DDP on four ranks", "ddp", rounds))
    if "torch-suite" in only:
        rows.append(_compare_torch_suite())
    if rows:
        yield "results", rows
    if "many-ranks" in only:
        yield "a seed of FSDP2", [_measure_many_ranks()]


def _time_test() -> float:
    _, *cases = run_pytest(_TRIVIAL.format(count=1 + _TESTS), _WITH_THE_KIT).values()
    return sum(case.seconds for case in cases) / _TESTS


def _time_torch_test() -> float:
    (case,) = run_pytest(_TRIVIAL_FOR_TORCH).values()
    return case.seconds


def _compare_checks(rounds: int) -> Rows:
    plain = [sys.executable, "-m", "rpcbackends._bench.checked_job"]
    checked = [sys.executable, "-m", "rpcbackends", "check", "--", *plain]

    def run_job(command: list[str]) -> dict[str, float]:
        output = subprocess.check_output(command, env=ENVIRONMENT | _STEADY_MALLOC)
        return json.loads(output)

    runs = [(run_job(checked), run_job(plain)) for _ in range(rounds)]
    return [
        row_of(f"{step}, checked", "unchecked", [(a[step], b[step]) for a, b in runs])
        for step in runs[0][0]
    ]


def _compare_seed(name: str, test: str, rounds: int) -> Row:
    """The search uses every core, as it does by default."""
    simulated = functools.partial(_time_each, "simulated", test, _SEEDS)
    real = functools.partial(_time_each, "real", test, _TESTS)
    return compare(name, simulated, "a real run", real, rounds, warm=False)


def _time_each(kind: str, test: str, count: int) -> float:
    source = _SEARCHED.format(count=count, many=_MANY_RANKS)
    chosen = f"-k{kind}_warm_up or {test}_{kind}"
    _, *cases = run_pytest(source, _WITH_THE_KIT, chosen).values()
    return sum(case.seconds for case in cases) / count


def _measure_many_ranks() -> Row:
    """Memory is the sum of the proportional set sizes of all the processes."""
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        seed = pool.submit(_time_each, "simulated", "fsdp", 1)
        while wait([seed], timeout=0.2).not_done:
            peak = max(peak, _memory_of_children())
    return {"ranks": _MANY_RANKS, "seed_s": seed.result(), "peak_gib": peak / 2**30}


def _memory_of_children() -> int:
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            total += child.memory_full_info().pss
    return total


def _compare_torch_suite() -> Row:
    """The verdict of each case must be the same."""
    variables = {"BACKEND": "gloo", "WORLD_SIZE": "3"}
    verdicts = []

    def run_suite(*options: str) -> None:
        cases = run_pytest(_TORCH_SUITE, *options, variables=variables, may_fail=True)
        verdicts.append({(name, case.verdict) for name, case in cases.items()})

    ours = timer(lambda: run_suite(_WITH_THE_KIT, "--rpc-torch-tests"))
    name, peer = "torch's distributed_test", "torch's harness"
    row = compare(name, ours, peer, timer(run_suite), rounds=1, warm=False)
    if differing := sorted(verdicts[0] ^ verdicts[1]):
        raise workers.MeasurementError(f"the harnesses disagree: {differing}")
    return row
