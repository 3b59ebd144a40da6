import pytest

from rpcbackends import rpc


@pytest.fixture(scope="module")
def shared_pool():
    # With the same variables for every test, one import of torch serves them all.
    with rpc.spawn(2, restarts=10_000, env={"PYTEST_CURRENT_TEST": ""}) as pool:
        yield pool


@pytest.fixture
def pool(shared_pool):
    shared_pool.wait()
    return shared_pool
