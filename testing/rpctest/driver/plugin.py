"""Runs `dist_init` tests in ranks, and presents each to pytest as one test."""

import contextlib
import functools
import os
import pickle
import sys
import warnings
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pytest

from rpctest import coverage_relay, messages, sharing
from rpctest.class_style import pinned_backends
from rpctest.cluster import UNSUPPORTED, NotInRankError
from rpctest.driver import chaos, report
from rpctest.driver.launcher import Launcher, rank_environment
from rpctest.driver.ranks import Ranks
from rpctest.driver.run import Run
from rpctest.driver.terminal import converse
from rpctest.runtimes import TENSORPIPE, runtime_for, torch_has_tensorpipe
from rpctest.spec import DEFAULT_WORLD_SIZE, Spec, check_world_size, key_of, spec_of

# Another plugin may set this on a test, to override its timeout.
TIMEOUT = pytest.StashKey[float]()


class Driver:
    """The pytest plugin of a run that has `dist_init` tests."""

    def __init__(
        self,
        config: pytest.Config,
        items: Sequence[pytest.Function],
        backends: Sequence[str],
    ) -> None:
        self._config = config
        self._backends = backends
        self._chaos_seed = config.stash.get(chaos.SEED, None)
        files = dict.fromkeys(item.path for item in items)
        preloaded = backends if _need_torch(items) else []
        self._new_launcher = functools.partial(Launcher, config, files, preloaded)
        self._launcher = self._new_launcher()
        config.add_cleanup(lambda: self._launcher.close())
        for item in items:
            # Not the hook `pytest_pyfunc_call`, which unittest classes bypass.
            item.runtest = functools.partial(self._call, item)  # type: ignore[method-assign]

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> object:
        if sharing.is_for_ranks_only(fixturedef) and spec_of(request.node):
            return sharing.supply(fixturedef, request, None)
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        # With --pdb the rank opens the debugger; this process has nothing to show.
        plugins = self._config.pluginmanager
        post_mortem = plugins.unregister(name="pdbinvoke") if spec_of(item) else None
        try:
            return (yield)
        finally:
            if post_mortem:
                plugins.register(post_mortem, "pdbinvoke")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(
        self, item: pytest.Function
    ) -> Generator[None, None, None]:
        yield
        if spec_of(item) and not self._config.getoption("setuponly", False):
            self._run = self._set_up(item, self._backends_of(item)[0], "setup")

    def _call(self, item: pytest.Function) -> None:
        self._complete(item, self._run)
        for backend in self._backends_of(item)[1:]:
            self._complete(item, self._set_up(item, backend, "call"))

    def _backends_of(self, item: pytest.Function) -> Sequence[str]:
        if hasattr(item, "callspec"):
            return [str(item.callspec.params["rpc_backend"])]
        # pytest cannot parametrize a unittest class, so one test covers them all.
        return pinned_backends(item.cls) or self._backends

    def _set_up(self, item: pytest.Function, backend: str, when: str) -> Run:
        spec = spec_of(item)
        assert spec is not None
        self._check_support(spec, backend)
        job = self._job(item, spec, backend)
        if self._launcher.startup_error:  # trying again would only take as long
            pytest.fail(self._launcher.startup_error, pytrace=False)
        if not self._launcher.is_alive:
            self._launcher.close()
            self._launcher = self._new_launcher()
        timeout = spec.timeout or float(self._config.getini("rpctest_timeout"))
        run = Run(
            Ranks(self._launcher),
            item.stash.get(TIMEOUT, timeout),
            functools.partial(converse, self._config),
        )
        item.addfinalizer(run.ranks.close)
        with self._ending_if_interrupted(run):
            run.ranks.start(job, self._config.getoption("capture", "no") != "no")
            run.set_up()
        if run.is_troubled:
            self._conclude(item, run, when)
        return run

    def _complete(self, item: pytest.Function, run: Run) -> None:
        with self._ending_if_interrupted(run):
            run.complete()
        self._conclude(item, run, "call")

    @contextlib.contextmanager
    def _ending_if_interrupted(self, run: Run) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            try:
                if isinstance(error, KeyboardInterrupt) and self._launcher.is_alive:
                    run.wind_down(grace=0)
            finally:
                # A message may be half read, so this server cannot be used again.
                self._launcher.close()
            raise

    def _check_support(self, spec: Spec, backend: str) -> None:
        if backend == TENSORPIPE and not torch_has_tensorpipe():
            raise report.skip(f"{UNSUPPORTED}: this torch has no TensorPipe")
        if self._chaos_seed is not None and not runtime_for(backend).supports_faults:
            raise report.skip(f"{UNSUPPORTED}: the backend takes no injected faults")
        if spec.requires:
            features = runtime_for(backend).features()
            if missing := [f.name for f in spec.requires if f not in features]:
                raise report.skip(
                    f"{UNSUPPORTED}: the backend lacks {', '.join(missing)}"
                )

    def _job(self, item: pytest.Function, spec: Spec, backend: str) -> messages.Job:
        world_size = spec.world_size or _world_size_of_class(item)
        debug_rank = self._config.getoption("rpc_debug_rank")
        if debug_rank not in (None, *range(world_size)):
            message = f"cannot debug rank {debug_rank}: the test has {world_size} ranks"
            pytest.fail(message, pytrace=False)
        return messages.Job(
            key=key_of(item),
            backend=backend,
            world_size=world_size,
            environment=rank_environment(),
            working_directory=os.getcwd(),
            import_path=sys.path,
            shared_fixtures=sharing.pack_shared(item),
            chaos_seed=self._chaos_seed,
            coverage_config=coverage_relay.export_config(),
            debug_rank=debug_rank,
            debug_failures=self._config.getoption("usepdb", False),
        )

    def _conclude(self, item: pytest.Function, run: Run, when: str) -> None:
        for rank in run.ranks.all:
            for kind in ("stdout", "stderr", "log"):
                text = run.ranks.read(rank.number, kind)
                item.add_report_section(f"{when}, rank {rank.number}", kind, text)
        run.ranks.close()
        results = [run.finished[rank] for rank in sorted(run.finished)]
        _relay(item, results)
        note = ""
        if self._chaos_seed is not None:
            note = chaos.record(item, self._chaos_seed, (r.faults for r in results))
        if outcome := report.outcome(run.findings, run.hang, note):
            raise outcome


def _need_torch(items: Sequence[pytest.Item]) -> bool:
    specs = filter(None, map(spec_of, items))
    return "torch" in sys.modules or any(
        spec.setup_rpc or spec.setup_process_group for spec in specs
    )


def _world_size_of_class(item: pytest.Function) -> int:
    try:
        world_size = getattr(item.instance, "world_size", DEFAULT_WORLD_SIZE)
    except NotInRankError:  # the class leaves it to the cluster
        return DEFAULT_WORLD_SIZE
    check_world_size(world_size)
    return world_size


def _relay(item: pytest.Item, results: Sequence[messages.Finished]) -> None:
    """Pass on to pytest, once each, what the ranks recorded."""
    recorded = dict.fromkeys(found for result in results for found in result.warnings)
    for text, category, filename, line in recorded:
        # Not `warnings.warn`: the rank has applied the filters already.
        warnings.showwarning(text, pickle.loads(category), filename, line)
    for result in results:
        item.user_properties += [
            found for found in result.properties if found not in item.user_properties
        ]
        if result.coverage:
            coverage_relay.merge(result.coverage)
