"""Registers the drivers, and keeps other plugins' clocks fair to their tests."""

import sys
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from rpctest import torch_classes
from rpctest.driver.own_tests import Driver
from rpctest.driver.pool import RankPool
from rpctest.driver.torch_tests import TorchDriver, TorchTestCall
from rpctest.runtimes import default_backend
from rpctest.settings import selected_backends
from rpctest.spec import spec_of


def register_drivers(
    config: pytest.Config,
    own: Sequence[pytest.Function],
    torchs: Sequence[pytest.Function],
) -> None:
    """Take on the `dist_init` tests, and those written for torch's harness."""
    backends = list(filter(Driver.takes, selected_backends(config)))
    items = [*own, *(item for item in torchs if not torch_classes.why_stock(item))]
    files = dict.fromkeys(item.path for item in items)
    pool = (
        RankPool(config, files, backends if need_torch(own) else []) if items else None
    )
    plugins = config.pluginmanager
    if pool:
        plugins.register(WarmUp(config, pool, items))
        plugins.register(Driver(config, pool, own, backends))
    backend = [*backends, default_backend()][0]
    plugins.register(TorchDriver(pool, torchs, backend, TorchTestCall))


def need_torch(items: Sequence[pytest.Item]) -> bool:
    specs = filter(None, map(spec_of, items))
    return "torch" in sys.modules or any(
        spec.setup_rpc or spec.setup_process_group for spec in specs
    )


class WarmUp:
    def __init__(
        self, config: pytest.Config, pool: RankPool, items: Sequence[pytest.Item]
    ) -> None:
        self._plugins = config.pluginmanager
        self._pool = pool
        self._items = set(items)

    # The outermost wrapper, so that no timeout has begun to count.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if item not in self._items:
            return (yield)
        self._pool.warm_up()
        # With --pdb the rank opens the debugger; this process has nothing to show.
        post_mortem = self._plugins.unregister(name="pdbinvoke")
        try:
            return (yield)
        finally:
            if post_mortem:
                self._plugins.register(post_mortem, "pdbinvoke")
