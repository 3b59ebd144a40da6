"""Presents all the seeds of a simulated test to pytest as one test."""

import functools
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from rpctest.cluster import UNSUPPORTED
from rpctest.driver import report
from rpctest.driver.own_tests import Driver
from rpctest.driver.plugin import WarmUp, need_torch
from rpctest.runtimes import SIMULATED
from rpctest.settings import selected_backends
from rpctest.simulation.search.attempts import SimulatedRankPool
from rpctest.simulation.search.seeds import Search, UncontrolledError
from rpctest.spec import spec_of

# Another plugin may set this on a test that is meant for every backend.
MAY_BE_UNSUPPORTED = pytest.StashKey[bool]()


def register_driver(config: pytest.Config, items: Sequence[pytest.Function]) -> None:
    files = dict.fromkeys(item.path for item in items)
    new_pool = functools.partial(SimulatedRankPool, config, files, need_torch(items))
    driver = SimulatedDriver(config, new_pool, items)
    config.pluginmanager.register(WarmUp(config, driver.pool, items))
    config.pluginmanager.register(driver)


class SimulatedDriver(Driver):
    def __init__(
        self, config: pytest.Config, new_pool: Any, items: Sequence[pytest.Function]
    ) -> None:
        self.pool: SimulatedRankPool = new_pool()
        self._other_pool = functools.cache(new_pool)
        if config.getoption("rpc_check_replay"):
            self._other_pool()  # it warms up meanwhile
        # A unittest class is one test for all backends, so another driver may have it.
        self._on_real_backends = {
            item: vars(item)["runtest"] for item in items if "runtest" in vars(item)
        }
        super().__init__(config, self.pool, items, selected_backends(config))

    @staticmethod
    def takes(backend: str) -> bool:
        return backend == SIMULATED

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(
        self, item: pytest.Function
    ) -> Generator[None, None, None]:
        yield  # each seed sets its ranks up anew, so all of that is in the call

    def _call(self, item: pytest.Function) -> None:
        if item in self._on_real_backends:
            self._on_real_backends[item]()
        spec = spec_of(item)
        assert spec is not None
        self._spec = spec
        self._check_support(item, SIMULATED)
        jobs = [(p.title, self._job(item, p)) for p in self._plans_of(item, spec)]
        search = Search(item, jobs, self._timeout(item), self.pool, self._other_pool)
        try:
            search.run()
        except UncontrolledError as error:
            if item.stash.get(MAY_BE_UNSUPPORTED, False):
                raise report.skip(f"{UNSUPPORTED}: {error}") from None
            raise error.failure from None
