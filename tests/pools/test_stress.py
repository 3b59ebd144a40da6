from tests.group.network import need, network
from tests.launching import run_python


def test_on_this_host():
    assert "nothing is left" in run_python("-m", "tests.pools.stress", "--rounds=12")


def test_across_network_namespaces():
    need("prlimit", "setpriv")
    with network(1):  # which skips the test where there can be none
        pass
    arguments = "-m", "tests.pools.stress", "--hosts", "--rounds=3"
    assert "nothing is left" in run_python(*arguments)
