"""`--rpc-torch-tests`: suites that were written for torch's harness, unedited."""

import pytest

from tests.kit.reports import run_module

SOURCE = """
import logging, random, unittest
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.common_distributed import (
    TEST_SKIPS, MultiProcContinuousTest, MultiProcessTestCase, skip_if_lt_x_gpu,
)
from torch.testing._internal.common_fsdp import FSDPTest, FSDPTestMixin
from torch.testing._internal.common_utils import SEED
from torch.testing._internal.distributed._tensor.common_dtensor import (
    DTensorTestBase, with_comms,
)

SEEN = []
LOG = logging.getLogger("trainer")
LOG.propagate = False

def assert_fresh_and_warm():
    assert not SEEN and "rpctest.server" in sys.modules
    SEEN.append(True)

class Pair(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        os.environ["SET_UP_IN"] = str(os.getpid())
        self._spawn_processes()

    def join_group(self):
        store = dist.FileStore(self.file_name, 2)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)

class Plain(Pair):
    def setUp(self):
        super().setUp()
        name = self._testMethodName
        test = getattr(self, name).__wrapped__
        codes = {"test_expected_abort": -signal.SIGABRT, "test_missing_exit": 3}
        if name in codes:
            self.special_return_code_checks = {test: codes[name]}
        if name == "test_any_exit":
            self.skip_return_code_checks = [test]

    def test_process(self):
        assert_fresh_and_warm()
        self.assertEqual(torch.initial_seed(), SEED)
        self.assertEqual(random.random(), random.Random(SEED).random())
        self.assertNotEqual(int(os.environ["SET_UP_IN"]), os.getpid())
        self.assertNotIn("RANK", os.environ)
        self.assertEqual(LOG.handlers, [])

    def test_fails(self):
        print("said by", self.rank)
        self.join_group()
        assert [self.rank] == [0]
        dist.barrier()

    def test_long_error(self):
        raise ValueError("long" * 200_000)

    def test_mismatch(self):
        self.join_group()
        dist.all_reduce(torch.ones(2, dtype=[torch.int32, torch.float32][self.rank]))

    def test_deadlock(self):
        self.join_group()
        dist.recv(torch.ones(1), 1 - self.rank)

    def test_skips(self):
        self.skipTest("the real reason")

    @skip_if_lt_x_gpu(8)
    def test_skips_by_exit_code(self):
        pass

    def test_skip_and_late_failure(self):
        if self.rank == 0:
            self.skipTest("not here")
        time.sleep(3)
        self.fail("too late?")

    def test_only_rank_zero_decides_a_skip(self):
        if self.rank == 1:
            self.skipTest("not here")

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.fail()

    def test_expected_abort(self):
        os.abort()

    def test_missing_exit(self):
        pass

    def test_any_exit(self):
        os._exit(7)

    def test_unexpected_exit(self):
        sys.exit(7)

    def test_peer_exits(self):
        sys.exit(self.rank)

    def test_peer_crashes(self):
        if self.rank == 1:
            os.abort()

class OwnRunTest(Pair):
    def run_test(self, name, pipe):
        self.given = 42
        super().run_test(name, pipe)

    def test_own_run_test(self):
        assert_fresh_and_warm()
        self.assertEqual(self.given, 42)

class SpawnsInItsBody(MultiProcessTestCase):
    world_size = 2

    def join_or_run(self, test):
        return test

    def test_spawns(self):
        if self.rank == self.MAIN_PROCESS_RANK:
            self._spawn_processes()
            self.assertEqual(len({process.pid for process in self.processes}), 2)
            self._join_processes(self.test_spawns)
        else:
            self.assertEqual(self.rank, 0)

class Forks(Pair):
    def _spawn_processes(self):
        self._start_processes(torch.multiprocessing.get_context("fork").Process)

    def test_forks(self):
        self.assertEqual(os.getppid(), int(os.environ["SET_UP_IN"]))

class OwnJoin(Forks):
    def _join_processes(self, test):
        super()._join_processes(test)

class Continuous(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return "gloo"

    def test_continuous_1_fails(self):
        assert_fresh_and_warm()
        self.assertEqual(self.rank, 0)

    def test_continuous_2_passes(self):
        assert_fresh_and_warm()
        total = torch.ones(1)
        dist.all_reduce(total, group=self.pg)
        self.assertEqual(total.item(), 2)

    def test_continuous_3_skips(self):
        if self.rank == 1:
            sys.exit(TEST_SKIPS["small_worldsize"].exit_code)

class Sharded(DTensorTestBase):
    world_size = 2

    @with_comms
    def test_dtensor(self):
        whole = torch.randn(4, 4)
        sharded = distribute_tensor(whole, self.build_device_mesh(), [Shard(0)])
        self.assertEqual((sharded @ sharded).full_tensor(), whole @ whole)

class OnGpus(FSDPTest):
    world_size = 8

    def test_fsdp_on_gpus(self):
        pass

class OnCpus(FSDPTest):
    world_size = 2
    _run = vars(FSDPTestMixin)["_run"]

    def test_fsdp(self):
        model = fully_shard(torch.nn.Linear(4, 4))
        model(torch.ones(4) * self.rank).sum().backward()
        self.assertEqual(model.weight.grad.full_tensor(), torch.full((4, 4), 0.5))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    return run_module(folder, SOURCE, "--rpc-torch-tests", "--show-capture=stdout")


@pytest.mark.parametrize(
    "test",
    [
        "process",
        "only_rank_zero_decides_a_skip",
        "expected_abort",
        "any_exit",
        "peer_exits",
        "own_run_test",
        "continuous_2_passes",
        "dtensor",
        "fsdp",
    ],
)
def test_what_passes_under_torch_passes(run, test):
    run.assert_passed(f"test_{test}")


@pytest.mark.parametrize(
    ("test", "headline"),
    [
        ("fails", "rank 1 failed: assert [1] == [0]"),
        ("long_error", "ranks 0, 1 failed: ValueError: longlong"),
        ("mismatch", "the ranks disagree on the dtype of collective 1"),
        ("deadlock", "the test deadlocked"),
        ("skip_and_late_failure", "rank 1 failed: AssertionError: too late?"),
        (
            "missing_exit",
            "rank 0 failed: exited with code 0; the test expects exit code 3",
        ),
        ("unexpected_exit", "rank 0 failed: exited with code 7"),
        ("peer_crashes", "rank 1 crashed: killed by SIGABRT"),
        ("spawns", "rank 1 failed: AssertionError"),
        ("continuous_1_fails", "rank 1 failed: AssertionError"),
    ],
)
def test_a_failure_gets_our_report(run, test, headline):
    assert run.failure(f"test_{test}").startswith(headline)


def test_output_is_kept_by_rank(run):
    assert "said by 1" in run.output.partition("Captured stdout call, rank 1")[2]


def test_skips_keep_their_meaning(run):
    assert run.skip_reason("test_skips") == "the real reason"
    assert "Need at least 8" in run.skip_reason("test_skips_by_exit_code")
    assert "Need at least 8" in run.skip_reason("test_fsdp_on_gpus")
    assert "small world size" in run.skip_reason("test_continuous_3_skips")
    assert run.cases["test_expected_failure"][0].attrib["type"] == "pytest.xfail"


def test_the_summary_names_the_classes_that_ran_the_stock_way(run):
    run.assert_passed("test_forks")
    for line in (
        "24 ran on rpctest's ranks",
        "1 of test_it.py::Forks ran the stock way: it does not spawn its processes",
        "1 of test_it.py::OwnJoin ran the stock way: OwnJoin overrides _join_processes",
    ):
        assert line in run.output.splitlines()
