"""What a user sees of the faults of a search."""

import re

import pytest

from tests.kit.reports import run_module

SOURCE = """
from rpcbackends import errors

APPLIED = []

def apply(step):
    APPLIED.append(step)

def retry(rpc, step):
    while True:
        try:
            return rpc.rpc_sync(0, apply, (step,), timeout=1)
        except errors.RpcTimeoutError:
            pass

@dist_init(world_size=2)
def test_retry(cluster):
    for step in range(40 * cluster.rank):
        retry(cluster.rpc, step)
    cluster.barrier()
    assert len(APPLIED) == len(set(APPLIED))
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    options = "--rpc-backend=simulated", "--rpc-seeds=40", "--rpc-faults=partition"
    return run_module(tmp_path_factory.mktemp("faults"), SOURCE, *options)


def test_the_story_tells_of_an_error_that_the_test_caught(session):
    report = session.failure("test_retry[simulated]")
    assert re.search(r"is cut off .*\n.* rank 1  gets RpcTimeoutError in retry", report)


def test_a_search_that_passes_counts_its_seeds_and_faults(session):
    options = "--rpc-backend=simulated", "--rpc-seeds=4", "--rpc-faults=cut", "-n1"
    passing = session.again(*options)
    passing.assert_passed("test_retry[simulated]")
    assert re.search(
        r"seeds simulated: 4; faults injected by the search: \d+ cut\n", passing.output
    )
