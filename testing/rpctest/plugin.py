"""The pytest entry point: options and fixtures, idle until a test uses `dist_init`."""

from __future__ import annotations

import sys
from typing import Any

import pytest

from rpctest.class_style import pinned_backends
from rpctest.cluster import Cluster
from rpctest.modes import ExecMode
from rpctest.runtimes import TENSORPIPE
from rpctest.settings import RANK_PLUGIN, STARTUP_PATH, selected_backends
from rpctest.spec import MARK, spec_of


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rpctest", "tests on many ranks")
    group.addoption(
        "--rpc-backend",
        action="append",
        default=[],
        metavar="NAME",
        help="run dist_init tests on this backend; repeatable; "
        f"'{TENSORPIPE}' is torch's own runtime",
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
        "--rpc-debug-rank",
        type=int,
        metavar="RANK",
        help="open pdb in this rank at the start of each dist_init test",
    )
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
    if config.getoption("rpc_backend"):
        selected_backends(config)
    if config.getoption("rpc_chaos") is not None:
        from rpctest.driver.chaos import ChaosReporter

        config.pluginmanager.register(ChaosReporter(config))
    if config.getoption("rpc_debug_rank") is not None and config.getoption(
        "numprocesses", None
    ):
        raise pytest.UsageError("--rpc-debug-rank needs the terminal: leave out -n")


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker(MARK) is None:
        return
    if _is_open(metafunc, "rpc_backend"):
        pinned = metafunc.cls and pinned_backends(metafunc.cls)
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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if config.option.collectonly or config.pluginmanager.has_plugin(RANK_PLUGIN):
        return
    functions = [item for item in session.items if isinstance(item, pytest.Function)]
    if items := list(filter(spec_of, functions)):
        from rpctest.driver.plugin import Driver

        config.pluginmanager.register(Driver(config, items, selected_backends(config)))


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
