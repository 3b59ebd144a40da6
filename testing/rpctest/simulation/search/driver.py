"""Presents all the seeds of a simulated test to pytest as one test."""

import contextlib
import functools
from collections.abc import Generator, Sequence

import pytest

from rpctest.cluster import UNSUPPORTED
from rpctest.driver import report
from rpctest.driver.own_tests import Driver
from rpctest.driver.plugin import WarmUp, need_torch
from rpctest.driver.torch_tests import TorchDriver
from rpctest.runtimes import SIMULATED
from rpctest.settings import selected_backends
from rpctest.simulation.conducting.run import SimulatedRun
from rpctest.simulation.options import Settings
from rpctest.simulation.search.attempts import SimulatedRankPool
from rpctest.simulation.search.crew import Crew, count_jobs
from rpctest.simulation.search.seeds import Means, Search, UncontrolledError
from rpctest.simulation.search.torch_tests import SimulatedTorchTestCall
from rpctest.spec import spec_of
from rpctest.torch_classes import why_stock

# Another plugin may set this on a test that is meant for every backend.
MAY_BE_UNSUPPORTED = pytest.StashKey[bool]()


def register_driver(
    config: pytest.Config,
    own: Sequence[pytest.Function],
    torchs: Sequence[pytest.Function],
) -> None:
    """Take on the simulated `dist_init` tests, and those for torch's harness."""
    items = [*own, *(item for item in torchs if not why_stock(item))]
    files = dict.fromkeys(item.path for item in items)
    new_pool = functools.partial(SimulatedRankPool, config, files, need_torch(own))
    # Before any server, whose channel a scout would inherit.
    crew = Crew(config, new_pool, min(count_jobs(config), _most_seeds(items) - 1))
    means = Means(new_pool(), functools.cache(new_pool), crew)
    if config.getoption("rpc_check_replay"):
        means.other_pool()  # it warms up meanwhile
    new_call = functools.partial(SimulatedTorchTestCall, means)
    config.pluginmanager.register(WarmUp(config, means.pool, items))
    config.pluginmanager.register(SimulatedDriver(config, means, own))
    config.pluginmanager.register(TorchDriver(means.pool, torchs, SIMULATED, new_call))


def _most_seeds(items: Sequence[pytest.Function]) -> int:
    most = 0
    for item in items:
        with contextlib.suppress(pytest.fail.Exception):  # its own run reports that
            most = max(most, len(Settings.of(item).seeds))
    return most


class SimulatedDriver(Driver):
    def __init__(
        self, config: pytest.Config, means: Means, items: Sequence[pytest.Function]
    ) -> None:
        self._means = means
        # A unittest class is one test for all backends, so another driver may have it.
        self._on_real_backends = {
            item: vars(item)["runtest"] for item in items if "runtest" in vars(item)
        }
        super().__init__(config, means.pool, items, selected_backends(config))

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
        timeout = self._timeout(item)
        search = Search(item, lambda: jobs, timeout, self._means, SimulatedRun)
        try:
            search.run()
        except UncontrolledError as error:
            if item.stash.get(MAY_BE_UNSUPPORTED, False):
                raise report.skip(f"{UNSUPPORTED}: {error}") from None
            raise error.failure from None
