"""Runs `dist_init` tests in ranks, and presents each to pytest as one test."""

import functools
import unittest
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import pytest

from rpctest import sharing
from rpctest.class_style import pinned_backends
from rpctest.cluster import UNSUPPORTED, NotInRankError
from rpctest.driver import report
from rpctest.driver.pool import RankPool
from rpctest.driver.run import TestRun
from rpctest.messages import Job
from rpctest.modes import ExecMode
from rpctest.runtimes import SIMULATED, Feature, runtime_for
from rpctest.spec import DEFAULT_WORLD_SIZE, Spec, check_world_size, spec_of

# Another plugin may set this on a test, to override its timeout.
TIMEOUT = pytest.StashKey[float]()
# A collective that would time out before its test may be meant to. torch's default
# timeouts, which are longer than this, are not.
_LONGEST_DELIBERATE_SECONDS = 300


class _RunPlan(NamedTuple):
    """One of the runs that make up a test."""

    backend: str
    world_size: int
    stage: int
    title: str


class Driver:
    """The pytest plugin of a run that has `dist_init` tests."""

    def __init__(
        self,
        config: pytest.Config,
        pool: RankPool,
        items: Sequence[pytest.Function],
        backends: Sequence[str],
    ) -> None:
        self._config = config
        self._pool = pool
        self._backends = backends
        self._items = set(items)
        for item in items:
            # Not the hook `pytest_pyfunc_call`, which unittest classes bypass.
            item.runtest = functools.partial(self._call, item)  # type: ignore[method-assign]

    @staticmethod
    def takes(backend: str) -> bool:
        return backend != SIMULATED

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> object:
        if sharing.is_for_ranks_only(fixturedef) and spec_of(request.node):
            return sharing.supply(fixturedef, request, None)
        return None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(
        self, item: pytest.Function
    ) -> Generator[None, None, None]:
        yield
        spec = spec_of(item) if item in self._items else None
        if spec and not self._config.getoption("setuponly", False):
            self._spec, self._plans = spec, self._plans_of(item, spec)
            self._run = self._set_up(item, self._plans[0], "setup")

    def _call(self, item: pytest.Function) -> None:
        first, *later = self._plans
        self._complete(item, first, self._run)
        for plan in later:
            self._complete(item, plan, self._set_up(item, plan, "call"))
        # unittest's own verdict is in the ranks, and each can speak only for itself.
        if any(
            getattr(holder, "__unittest_expecting_failure__", False)
            for holder in (item.cls, item.function)
        ) and isinstance(item.instance, unittest.TestCase):
            pytest.fail("Unexpected success", pytrace=False)

    def _plans_of(self, item: pytest.Function, spec: Spec) -> list[_RunPlan]:
        backends = backends_of(item, self._backends)
        sizes = _world_sizes(item, spec)
        plans = []
        for backend in filter(self.takes, backends):
            for number, size in enumerate(sizes):
                title = [f"stage {number}"] if spec.stages else []
                title += [f"world size {size}"] if len(sizes) > 1 else []
                title += [f"backend {backend}"] if len(backends) > 1 else []
                stage = number if spec.stages else 0
                plans.append(_RunPlan(backend, size, stage, ", ".join(title)))
        return plans

    def _job(self, item: pytest.Function, plan: _RunPlan) -> Job:
        return self._pool.job(
            item,
            plan.world_size,
            backend=plan.backend,
            stage=plan.stage,
            shared_fixtures=sharing.pack_shared(item),
        )

    def _timeout(self, item: pytest.Function) -> float:
        timeout = self._spec.timeout or float(self._config.getini("rpctest_timeout"))
        return item.stash.get(TIMEOUT, timeout)

    def _set_up(self, item: pytest.Function, plan: _RunPlan, when: str) -> TestRun:
        self._check_support(item, plan.backend)
        job, timeout = self._job(item, plan), self._timeout(item)
        patience = min(timeout, _LONGEST_DELIBERATE_SECONDS)
        run = self._pool.start(TestRun, item, job, timeout, patience)
        with self._pool.guarding(run):
            run.set_up()
        if run.is_over:
            self._conclude(item, plan, run, when)
        return run

    def _complete(self, item: pytest.Function, plan: _RunPlan, run: TestRun) -> None:
        with self._pool.guarding(run):
            run.complete()
        self._conclude(item, plan, run, "call")

    def _conclude(
        self, item: pytest.Item, plan: _RunPlan, run: TestRun, when: str
    ) -> None:
        if outcome := self._pool.conclude(item, run, when, plan.title):
            raise outcome

    def _check_support(self, item: pytest.Function, backend: str) -> None:
        runtime = runtime_for(backend)
        if reason := runtime.why_unavailable():
            raise report.skip(f"{UNSUPPORTED}: {reason}")
        if self._pool.chaos_seed is not None and Feature.FAULTS not in runtime.features:
            raise report.skip(f"{UNSUPPORTED}: the backend takes no injected faults")
        required = list(self._spec.requires)
        if _parameters(item).get("exec_mode") is ExecMode.REMOTE:
            required.append(Feature.RREFS)
        # By value, as a transport's `Feature` will do too.
        if missing := [f.name for f in required if f.value not in runtime.features]:
            raise report.skip(f"{UNSUPPORTED}: the backend lacks {', '.join(missing)}")


def backends_of(item: pytest.Function, selected: Sequence[str]) -> Sequence[str]:
    if parameters := _parameters(item):
        return [str(parameters["rpc_backend"])]
    # pytest cannot parametrize a unittest class, so one test covers them all.
    if item.get_closest_marker(SIMULATED):
        return [SIMULATED]
    return pinned_backends(item.cls) or selected


def _parameters(item: pytest.Function) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def _world_sizes(item: pytest.Function, spec: Spec) -> Sequence[int]:
    named = [spec.world_size] if isinstance(spec.world_size, int) else spec.world_size
    if "world_size" not in (parameters := _parameters(item)):
        return spec.stages or named or [_world_size_of_class(item)]
    size = parameters["world_size"]
    check_world_size(size)
    if spec.stages or (named and size not in named):
        option = (
            f"stages={spec.stages}" if spec.stages else f"world_size={spec.world_size}"
        )
        pytest.fail(
            f"the parameter world_size is {size}, but dist_init has {option}: "
            "give the size in one place",
            pytrace=False,
        )
    return [size]


def _world_size_of_class(item: pytest.Function) -> int:
    try:
        world_size = getattr(item.instance, "world_size", DEFAULT_WORLD_SIZE)
    except NotInRankError:  # the class leaves it to the cluster
        return DEFAULT_WORLD_SIZE
    check_world_size(world_size)
    return world_size
