"""Tests in torch's old class style port by their imports."""

import pytest
import torch

from rpctest import (
    RpcAgentTestFixture,
    assert_gradients_match,
    current_cluster,
    dist_init,
    initialize_pg,
    requires_process_group_agent,
    wait_until_node_failure,
    worker_name,
)
from rpctest.assertions import Assertions
from tests.compat.torch_suite.verdicts import load_expected
from tests.kit.reports import FEW_PLUGINS, run_module

TORCHS_SUITES = """
import rpcbackends.compat, rpctest
rpcbackends.compat.install()

from torch.testing._internal import dist_utils
from torch.testing._internal.distributed.rpc import rpc_agent_test_fixture
dist_utils.dist_init = dist_init
rpc_agent_test_fixture.RpcAgentTestFixture = RpcAgentTestFixture

from torch.testing._internal.distributed.rpc import dist_autograd_test as autograd
from torch.testing._internal.distributed.rpc import dist_optimizer_test as optimizer
DistAutogradTest = autograd.DistAutogradTest
DistOptimizerTest = optimizer.DistOptimizerTest
"""


def test_torchs_suites_pass_as_under_their_own_fixture(tmp_path):
    listed = [name.partition(".") for name in load_expected(cuda=False)]
    expected = {test for suite, _, test in listed if suite == "DistAutogradTest"}
    # Some call into a rank's process group as soon as their own is up.
    environment = FEW_PLUGINS | {"TORCH_DIST_INIT_BARRIER": "1"}
    run = run_module(tmp_path, TORCHS_SUITES, environment=environment)
    assert len(run.cases) >= 64
    for name in run.cases:
        run.failure(name) if name in expected else run.assert_passed(name)


class PortedTest(RpcAgentTestFixture):
    world_size = 2

    @dist_init
    def test_helpers(self):
        assert self.worker_id == self.rank
        for _ in range(2):
            initialize_pg(self.file_init_method, self.rank, self.world_size)
        names = [None, None]
        torch.distributed.all_gather_object(names, self.file_name)
        self.assertEqual(names, (self.file_name,) * 2)
        with self.assertRaisesRegex(RuntimeError, self.get_timeout_error_regex()):
            self.cluster.rpc.rpc_sync(self.rank, wait_for, (self.rank,), timeout=0.01)
        self.cluster.post(f"release {self.rank}")
        with self.assertRaisesRegex(AttributeError, "no_such_name"):
            _ = self.no_such_name

    @dist_init(clean_shutdown=False)
    def test_a_rank_goes_by_returning(self):
        if self.rank == 0:
            text = wait_until_node_failure(1, self.get_shutdown_error_regex())
            self.assertIn(worker_name(1), text)

    @pytest.mark.parametrize("rpc_backend", ["hybrid", "process_group"])
    @dist_init(setup_rpc=False)
    def test_requires_process_group_agent(self):
        only_there = requires_process_group_agent("only there")(lambda: "ran")
        if self.cluster.backend == "process_group":
            assert only_there() == "ran"
        else:
            pytest.raises(pytest.skip.Exception, only_there).match("only there")


def wait_for(rank):
    current_cluster().wait(f"release {rank}")


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        (torch.ones(2), torch.ones(2) + 1e-7, True),
        ({"a": [torch.ones(2), 1]}, {"a": (torch.ones(2), 1.0)}, True),
        (torch.tensor([1, 2]), [1, 2], True),
        (torch.tensor(1), 1.5, False),
        (torch.ones(2), torch.ones(2).double(), False),
        (torch.ones(2), torch.ones(1), False),
        (torch.ones(1), None, False),
        ([torch.ones(1)], [torch.ones(1)] * 2, False),
        ({"a": 1}, {"b": 1}, False),
        (10**9, 10**9 + 1, False),
        (2**70, 2**70, True),
        (True, 1, True),
        ("a", "b", False),
    ],
)
def test_assert_equal_understands_tensors(first, second, is_equal):
    holds, fails = Assertions().assertEqual, Assertions().assertNotEqual
    if not is_equal:
        holds, fails = fails, holds
    holds(first, second)
    pytest.raises(AssertionError, fails, first, second)


def detach_elsewhere(tensor):
    return tensor if current_cluster().rank == 0 else tensor.detach()


@dist_init(world_size=2)
def test_gradients_are_compared_with_local_ones(cluster, exec_mode):
    if cluster.rank == 1:
        return
    x, unused = (torch.ones(2, requires_grad=True) for _ in range(2))

    def loss_through(func):
        return lambda mode: (mode.call("worker1", func, x) * x).sum()

    assert_gradients_match(loss_through(torch.sin), x, unused, mode=exec_mode)
    assert x.grad is None
    with pytest.raises(AssertionError, match="gradient of leaf 0 in the mode sync"):
        assert_gradients_match(loss_through(detach_elsewhere), x)
    with pytest.raises(ValueError, match="none of the leaves"):
        assert_gradients_match(loss_through(torch.sin), unused)
