"""Generated programs under faults. `make simulate` runs many more seeds."""

import time

import pytest

from rpcbackends import rpc
from rpctest import dist_init
from tests.simulation.programs import PATIENCE, Program, join, run_in_a_fixed_group

pytestmark = pytest.mark.simulated(seeds=6, faults="all")
VISITOR = 2


@dist_init(world_size=3, rpc_options={"rpc_timeout": PATIENCE})
def test_a_fixed_group(cluster):
    run_in_a_fixed_group(cluster)


@dist_init(world_size=4, rpc_options={"rpc_timeout": PATIENCE, "silence_timeout": 4})
def test_a_group_that_drops_the_silent(cluster):
    run_in_a_fixed_group(cluster, tolerance=3)


@dist_init(world_size=3, setup_rpc=False)
def test_a_group_that_workers_join_and_leave(cluster, tmp_path):
    is_transient = cluster.rank == VISITOR or cluster.restarts
    transient = {VISITOR, cluster.rank} if is_transient else {VISITOR}
    program = Program(cluster, transient, tolerance=4)
    for _ in range(1 + (cluster.rank == VISITOR)):
        time.sleep(program.rng.choice((0, 0.001, 0.03)))
        if join(init_method=f"file://{tmp_path}/store"):
            program.work()
            if is_transient:
                program.shut_down()
    if not is_transient:
        cluster.barrier()
    if rpc.is_initialized():
        program.let_go()
    if not is_transient:
        cluster.barrier()  # an owner that leaves takes its values along
    if rpc.is_initialized():
        program.shut_down()
