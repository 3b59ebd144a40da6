"""Generated crowds under faults. `make simulate` runs many more seeds."""

import pytest

from rpctest import dist_init
from tests.simulation.crowds import Crowd
from tests.simulation.programs import PATIENCE, run_in_a_fixed_group


@pytest.mark.simulated(seeds=6, faults="all")
@dist_init(world_size=3, rpc_options={"rpc_timeout": PATIENCE})
def test_a_crowd(cluster):
    run_in_a_fixed_group(cluster, Crowd)
