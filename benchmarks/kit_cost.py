"""What a trivial 4-rank test with RPC costs: rpctest against MultiProcessTestCase.

Each side runs as its own pytest session. A test's cost is its setup, call and
teardown as pytest times them. rpctest's one-off warm-up is shown apart.
"""

import argparse
import statistics
import sys
from xml.etree import ElementTree

from pytest_runs import run_pytest

from rpcbackends.transports import backend_names

RPCTEST = """
import pytest
from rpctest import dist_init

@pytest.mark.parametrize("repeat", range({count}))
@dist_init(world_size=4)
def test_trivial(cluster, repeat):
    assert cluster.rpc.get_worker_info().id == cluster.rank
"""

TORCH = """
from torch.distributed import rpc
from torch.testing._internal.common_distributed import MultiProcessTestCase

class TestTrivial(MultiProcessTestCase):
    world_size = 4

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def trivial(self):
        options = rpc.TensorPipeRpcBackendOptions()
        options.init_method = "file://" + self.file_name
        rpc.init_rpc(f"worker{{self.rank}}", None, self.rank, 4, options)
        assert rpc.get_worker_info().id == self.rank
        rpc.shutdown()

for repeat in range({count}):
    setattr(TestTrivial, f"test_{{repeat}}", lambda self: self.trivial())
"""


def seconds_per_test(source: str, count: int, *options: str) -> list[float]:
    with run_pytest(
        {"test_trivial.py": source.format(count=count)}, *options
    ) as folder:
        cases = list(ElementTree.parse(folder / "report.xml").iter("testcase"))
    if len(cases) != count or any(case.find("skipped") is not None for case in cases):
        sys.exit("some of the tests did not run")
    return [float(case.attrib["time"]) for case in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", action="append", help="default: all")
    parser.add_argument("--tests", type=int, default=30, help="under rpctest")
    parser.add_argument("--torch-tests", type=int, default=3, help="under torch")
    arguments = parser.parse_args()

    baseline = statistics.median(seconds_per_test(TORCH, arguments.torch_tests))
    print(f"MultiProcessTestCase, tensorpipe: {baseline:.2f} s a test (median)")
    for backend in arguments.backend or [*backend_names(), "tensorpipe"]:
        first, *rest = seconds_per_test(
            RPCTEST, 1 + arguments.tests, f"--rpc-backend={backend}"
        )
        cost = statistics.median(rest)
        print(
            f"rpctest, {backend}: {cost:.3f} s a test, 1/{baseline / cost:.0f} of that"
            f" (the first, with the warm-up: {first:.1f} s)"
        )


if __name__ == "__main__":
    main()
