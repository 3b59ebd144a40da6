import pytest

from rpctest.simulation.search.seeds import COMMAND


def pytest_itemcollected(item: pytest.Function) -> None:
    item.stash[COMMAND] = item.module.replay_command
