"""The pytest entry point: options and fixtures, idle until a test uses `dist_init`."""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import Any

import pytest

from rpctest import class_style, torch_classes
from rpctest.checks import PURPOSES
from rpctest.cluster import Cluster
from rpctest.modes import ExecMode
from rpctest.runtimes import SIMULATED, TENSORPIPE
from rpctest.settings import (
    NO_CHECK_MARK,
    RANK_PLUGIN,
    SESSION_ATTRIBUTES,
    STARTUP_PATH,
    in_rank_process,
    selected_backends,
)
from rpctest.simulation import options as simulation
from rpctest.simulation import tally
from rpctest.spec import MARK, spec_of

_OWN_FIXTURES = {"cluster", "exec_mode", "rpc_backend"}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rpctest", "tests on many ranks")
    group.addoption(
        "--rpc-backend",
        action="append",
        default=[],
        metavar="NAME",
        help="run dist_init tests on this backend; repeatable; "
        f"'{TENSORPIPE}' is torch's own runtime, and '{SIMULATED}' the simulator",
    )
    group.addoption(
        "--rpc-start-method",
        choices=("fork", "spawn"),
        help="fork ranks from a warm server (the default on Linux), or start each "
        "as a new interpreter",
    )
    group.addoption(
        "--rpc-chaos",
        metavar="SEED",
        help="drop, delay, duplicate and reorder messages by this seed, or 'random'",
    )
    group.addoption(
        "--rpc-seed",
        type=int,
        metavar="SEED",
        help="seed the ranks' random numbers and Hypothesis examples as a failure "
        "said to; by default at random. In the simulator, run this seed alone",
    )
    group.addoption(
        "--rpc-torch-tests",
        action="store_true",
        help="run the tests of torch's multi-process TestCase classes on warm ranks",
    )
    group.addoption(
        "--rpc-check-children",
        action="store_true",
        help="run the checks in the ranks that ordinary tests start themselves",
    )
    for check, purpose in PURPOSES.items():
        group.addoption(
            f"--rpc-no-check-{check}",
            action="store_false",
            dest=f"rpc_check_{check}",
            help=f"do not {purpose}",
        )
    group.addoption(
        "--rpc-debug-rank",
        type=int,
        metavar="RANK",
        help="open pdb in this rank at the start of each dist_init test",
    )
    simulation.add_options(parser)
    parser.addini(
        "rpctest_timeout", "seconds for the body of a dist_init test", default="60"
    )
    parser.addini(
        "rpctest_leak_timeout",
        "seconds that RRefs, contexts, threads and processes get to end after a test",
        default="5",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    early_config.stash[STARTUP_PATH] = list(sys.path)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARK}: set by rpctest.dist_init")
    config.addinivalue_line("markers", simulation.MARK_HELP)
    config.addinivalue_line("markers", f"{NO_CHECK_MARK}(*checks): turn these off")
    config.pluginmanager.register(tally.Summary())
    if config.getoption("rpc_check_children") and not in_rank_process(config):
        from rpctest.children.plugin import ChildrenChecker

        config.pluginmanager.register(ChildrenChecker(config))
    if config.getoption("rpc_backend"):
        selected_backends(config)
    if config.getoption("rpc_chaos") is not None:
        from rpctest.driver.chaos import ChaosReporter

        config.pluginmanager.register(ChaosReporter(config))
    if config.getoption("rpc_torch_tests"):
        config.pluginmanager.register(torch_classes.Summary())
    if config.getoption("rpc_debug_rank") is not None and config.getoption(
        "numprocesses", None
    ):
        raise pytest.UsageError("--rpc-debug-rank needs the terminal: leave out -n")


@pytest.hookimpl(wrapper=True)
def pytest_sessionstart(session: pytest.Session) -> Generator[None, None, None]:
    holders = {"session": vars(session), "config": vars(session.config)}
    before = {(kind, name) for kind, names in holders.items() for name in names}
    yield
    session.config.stash[SESSION_ATTRIBUTES] = {
        (kind, name): value
        for kind, attributes in holders.items()
        for name, value in attributes.items()
        if (kind, name) not in before
        and not type(value).__module__.startswith("_pytest.")
    }


def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> pytest.Class | None:
    if class_style.is_named_as_in_torch(collector, name, obj):
        return pytest.Class.from_parent(collector, name=name)
    return None


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    spec = spec_of(metafunc.definition)
    if spec is None:
        return
    if isinstance(spec.world_size, tuple):
        if "world_size" not in metafunc.fixturenames:
            metafunc.fixturenames.append("world_size")
        if _is_open(metafunc, "world_size"):
            metafunc.parametrize("world_size", spec.world_size)
    if _is_open(metafunc, "rpc_backend"):
        pinned = metafunc.cls and class_style.pinned_backends(metafunc.cls)
        if metafunc.definition.get_closest_marker(SIMULATED):
            pinned = [SIMULATED]
        metafunc.parametrize(
            "rpc_backend", pinned or selected_backends(metafunc.config)
        )
    if _is_open(metafunc, "exec_mode"):
        metafunc.parametrize("exec_mode", list(ExecMode))


def _is_open(metafunc: pytest.Metafunc, fixture: str) -> bool:
    """Whether the test uses `fixture`, and has not chosen its values itself."""
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if isinstance(names, str):
            names = names.replace(",", " ").split()
        if fixture in names:
            return False
    return fixture in metafunc.fixturenames


def pytest_make_parametrize_id(val: object) -> str | None:
    return val.value if isinstance(val, ExecMode) else None


def pytest_itemcollected(item: pytest.Item) -> None:
    if isinstance(item, pytest.Function) and spec_of(item):
        _allow_own_fixtures_under_hypothesis(item)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if simulation.asks_for_a_search(item) and not spec_of(item):
        message = f"the mark {simulation.MARK} works only on a test with dist_init"
        pytest.fail(message, pytrace=False)


def _allow_own_fixtures_under_hypothesis(item: pytest.Function) -> None:
    """Hypothesis objects to fixtures that span examples, as ours are meant to."""
    settings = getattr(item.function, "_hypothesis_internal_use_settings", None)
    if settings is None:
        return
    from hypothesis import HealthCheck

    info = item._fixtureinfo
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if not any(
        info.name2fixturedefs[name][-1].scope == "function"
        for name in set(info.argnames) & info.name2fixturedefs.keys()
        if name not in _OWN_FIXTURES and name not in parameters
    ):
        allowed = {*settings.suppress_health_check, HealthCheck.function_scoped_fixture}
        item.function._hypothesis_internal_use_settings = type(settings)(
            settings, suppress_health_check=allowed
        )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if config.option.collectonly or in_rank_process(config):
        return
    functions = [item for item in session.items if isinstance(item, pytest.Function)]
    own = list(filter(spec_of, functions))
    torchs = []
    if config.getoption("rpc_torch_tests"):
        torchs = [f for f in functions if torch_classes.kind_of(f) and not spec_of(f)]
    if own or torchs:
        _register_drivers(config, own, torchs)


def _register_drivers(
    config: pytest.Config, own: list[pytest.Function], torchs: list[pytest.Function]
) -> None:
    from rpctest.driver.own_tests import backends_of
    from rpctest.driver.plugin import register_drivers
    from rpctest.fixture_effects import FixtureEffects

    selected = selected_backends(config)
    real = [item for item in own if set(backends_of(item, selected)) != {SIMULATED}]
    simulated = [item for item in own if SIMULATED in backends_of(item, selected)]
    simulation.check_options(config, bool(simulated) or SIMULATED in selected)
    if own:
        config.pluginmanager.register(FixtureEffects())
    searched = torchs if SIMULATED in selected else []
    register_drivers(config, real, [] if searched else torchs)
    if simulated or searched:
        from rpctest.simulation.search.driver import register_driver

        register_driver(config, simulated, searched)


def _rank_plugin(request: pytest.FixtureRequest) -> Any:
    plugin = request.config.pluginmanager.get_plugin(RANK_PLUGIN)
    if plugin is None:
        pytest.fail(
            f"the {request.fixturename} fixture works only in a test that is "
            "decorated with rpctest.dist_init",
            pytrace=False,
        )
    return plugin


@pytest.fixture
def rpc_backend(request: pytest.FixtureRequest) -> str:
    """The name of the backend under test."""
    return _rank_plugin(request).cluster.backend


@pytest.fixture
def cluster(request: pytest.FixtureRequest, rpc_backend: str) -> Cluster:
    """This rank's view of a dist_init test, with RPC started."""
    return _rank_plugin(request).start_cluster()


@pytest.fixture
def exec_mode(request: pytest.FixtureRequest) -> ExecMode:
    """Each ExecMode in turn."""
    _rank_plugin(request)
    pytest.fail(
        "exec_mode must be an argument of the test or of a fixture, "
        "and pytest cannot parametrize a unittest.TestCase: loop over ExecMode there",
        pytrace=False,
    )
