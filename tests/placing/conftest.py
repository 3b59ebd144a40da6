import pytest
import torch

from rpcbackends import rpc


@pytest.fixture(scope="module")
def workers():
    """Two workers, for which this process is the driver."""
    with torch.random.fork_rng(), rpc.spawn(2) as pool:
        yield pool.workers
