"""A green run means that the test passed, on the ranks that it asked for."""

import re

import pytest

from tests.kit.reports import run_module

SOURCE = """
import random, unittest

@plain
def test_late_failure(cluster):
    if cluster.rank == 1:
        pytest.skip("only rank 0 checks")
    if cluster.rank == 2:
        pytest.xfail("nor this")
    time.sleep(3)
    cluster.barrier()
    assert False, "late"

@pytest.fixture
def fails_afterwards(cluster):
    yield
    assert cluster.rank != 0, "in a fixture"

@plain
def test_failure_in_teardown(cluster, fails_afterwards):
    if cluster.rank == 1:
        pytest.skip()

@dist_init(world_size=2, setup_rpc=False, timeout=2)
def test_hang(cluster):
    if cluster.rank == 1:
        pytest.skip("gone")
    time.sleep(600)

@dist_init(world_size=2, setup_rpc=False, timeout=999)
def test_waits_for_the_skipper(cluster):
    if cluster.rank == 1:
        pytest.skip("gone")
    cluster.wait("never")

@dist_init(world_size=2, setup_rpc=False, timeout=999)
def test_waits_for_each_other(cluster):
    cluster.wait("never") if cluster.rank else cluster.barrier()

@plain
def test_subtests(cluster, subtests):
    for number in range(2):
        with subtests.test(number=number):
            assert (number, cluster.rank) != (1, 2)

class Unit(unittest.TestCase):
    def tearDown(self):
        self.assertNotEqual(self._testMethodName, "test_skip_then_tear_down")

    @plain
    def test_skip_then_tear_down(self):
        self.skipTest("skipped")

    @dist_init(world_size=[1, 2], setup_rpc=False)
    def test_sizes_in_one(self):
        self.assertEqual(current_cluster().world_size, 1)

@plain
def test_exit_zero(cluster):
    if cluster.rank == 0:
        sys.exit(0)
    cluster.wait_until_node_failure(0)

@plain
def test_exit_three(cluster):
    sys.exit(3 * (cluster.rank == 1))

@dist_init(world_size=2, setup_rpc=False)
class TestPair:
    @dist_init(timeout=30)
    def test_keeps(self, cluster):
        assert cluster.world_size == 2 and "rpcbackends.rpc" not in sys.modules

@dist_init(world_size=1)
class TestHeir(TestPair):
    test_keeps = None

    def test_inherits(self, cluster):
        assert cluster.world_size == 1 and "rpcbackends.rpc" not in sys.modules

@dist_init(world_size=[1, 3], setup_rpc=False)
def test_list(cluster, request):
    assert f"[{cluster.world_size}-" in request.node.name

@pytest.mark.parametrize("world_size", [1, 2])
@dist_init(setup_rpc=False)
def test_parameter(cluster, world_size):
    assert cluster.world_size == world_size

@pytest.mark.parametrize("world_size", [2])
@plain
def test_two_sizes(world_size):
    pass

class TestFixture:
    @pytest.fixture(name="world_size")
    def size(self):
        return 2

    @dist_init(setup_rpc=False)
    def test_fixture(self, world_size):
        pass

@dist_init(stages=[3, 2], setup_rpc=False)
def test_stages(cluster, tmp_path):
    if cluster.stage == 0:
        (tmp_path / str(cluster.rank)).touch()
    else:
        assert (cluster.world_size, len(os.listdir(tmp_path))) == (2, 0)

@plain
def test_seed(cluster):
    if cluster.rank == 0:
        import numpy.random
        pytest.fail(f"drew {random.random()} {numpy.random.rand()}")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_module(tmp_path_factory.mktemp("verdicts"), SOURCE)


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("late_failure", "rank 0 failed: AssertionError: late"),
        ("failure_in_teardown", "rank 0 failed in teardown: AssertionError: in a fixt"),
        ("hang", "rank 1 has skipped: gone"),
        ("skip_then_tear_down", "AssertionError: 'test_skip_then_tear_down' =="),
    ],
)
def test_a_skip_hides_no_failure(run, test, expected):
    assert expected in run.failure(f"test_{test}")


def test_ranks_that_can_never_go_on_do_not_wait_for_the_timeout(run):
    assert run.skip_reason("test_waits_for_the_skipper") == "gone"
    report = run.failure("test_waits_for_each_other")
    assert report.startswith("the test deadlocked")
    assert "rank 1 waits for the flag 'never'" in report


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came in pytest 9")
def test_a_failed_subtest_fails_the_test(run):
    assert "rank 2 failed: the subtest" in run.failure("test_subtests")


def test_only_exit_code_zero_is_a_success(run):
    run.assert_passed("test_exit_zero")
    assert run.failure("test_exit_three").startswith("rank 1 failed: SystemExit: 3")


@pytest.mark.parametrize(
    "test", ["keeps", "inherits", "list[1]", "list[3]", "parameter[1]", "parameter[2]"]
)
def test_the_world_size_is_the_one_that_was_asked_for(run, test):
    run.assert_passed(f"test_{test}")


def test_a_world_size_that_would_be_ignored_is_refused(run):
    assert "but dist_init has world_size=3" in run.failure("test_two_sizes[2]")
    assert "pass world_size=2 to dist_init" in run.failure("test_fixture")


def test_a_failure_names_its_stage_or_size(run):
    assert "This was world size 2." in run.failure("test_sizes_in_one")
    report = run.failure("test_stages")
    assert "assert (2, 3) == (2, 0)" in report
    assert "This was stage 1, world size 2." in report


def test_the_seed_in_a_report_repeats_the_random_numbers(run):
    report = run.failure("test_seed")
    seed = int(re.search(r"--rpc-seed (\d+)", report)[1])
    same, other = (
        run.again("-k", "test_seed", f"--rpc-seed={n}").failure("test_seed")
        for n in (seed, seed + 1)
    )
    assert report.splitlines()[0] == same.splitlines()[0] != other.splitlines()[0]
