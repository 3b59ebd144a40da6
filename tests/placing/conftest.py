import pytest
import torch

from rpcbackends import rpc


@pytest.fixture(scope="module")
def workers():
    """Two workers, for which this process is the driver.

    Each has one thread, since the order of a sum depends on how many there are, and
    Adam magnifies the rounding of a gradient that should be zero.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng(), rpc.spawn(2, env={"OMP_NUM_THREADS": "1"}) as pool:
        yield pool.workers
    torch.set_num_threads(threads)
