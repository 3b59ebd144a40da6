"""A pytest plugin that runs one test on many ranks, and checks what they do.

Decorate a test with `dist_init`, and it runs in several fresh processes, its ranks. The
plugin does nothing in a run that does not use it. It provides three fixtures:

- `cluster` is the rank's `Cluster`.
- `exec_mode` repeats the test with each `ExecMode`.
- `rpc_backend` is the name of the backend under test.

**Your own fixtures.** A fixture of function scope is set up in each rank. That happens
after RPC has started, unless the fixture is autouse and does not use `cluster`.
`tmp_path` is one folder for all ranks. `setup_class`, `setup_module` and `setUpClass`
run in the pytest process and again in each rank, as do the wider fixtures of
pytest-asyncio and pytest-mock.

Any other fixture of wider scope is set up once, in the pytest process. Each rank gets a
pickled copy of its value, and a value that cannot be pickled is an error. The ranks see
the fixture's effects on files, environment variables, `sys.path`, the working directory
and torch's settings, such as the default dtype. A wider fixture is set up again in each
rank, so that its patches hold there too, in two cases: if it gives no value and does
nothing outside the process (no writing, socket, thread or child process), or if it is
asked for only through `request.getfixturevalue`.

**What ranks inherit.** Ranks are forked from helper pytest processes that have imported
torch and the test modules. Test ids must therefore not vary between processes, as under
pytest-xdist. A module should start no thread, and create no gRPC object or CUDA
context, when it is imported. If it must, pass `--rpc-start-method spawn`. Calling
`torch.cuda.is_available()` is safe. Unless you have set them, `OMP_NUM_THREADS` is 1 in
a rank, and `GLOO_SOCKET_IFNAME` and `TP_SOCKET_IFNAME` name the loopback interface.

Odd and even ranks come from two different helpers. So they differ, as fresh processes
would, in the order of a set of strings (unless you set `PYTHONHASHSEED`) and in what a
module drew at random on import.

Each rank imports the tests itself if one of your modules reads, on import, a variable
that is different in a rank, or if a library reads `RANK`, `LOCAL_RANK` or a world size.
That slows every test of the run by the time of those imports. The simulator uses
neither two helpers nor these separate imports.

**Hooks.** A rank runs pytest's setup, call, teardown and `makereport` hooks. Only the
pytest process reports, so `pytest_runtest_logreport` runs once for each phase of a
test. A conftest's `pytest_sessionstart` runs once too, and ranks get a pickled copy of
the attributes that it gives `session` or `config`. `pytest_configure` and the
collection hooks run again in the helpers, where `in_rank_process` is true.

**Other plugins.**

- pytest-cov, pytest-reportlog and pytest-xdist give one report, which covers the ranks.
- pytest-asyncio and pytest-mock work in each rank.
- pytest-rerunfailures gets new ranks for each attempt.
- pytest-randomly's seed becomes the run's seed, and is the same in every process.
- pytest-timeout does not count the start of the helpers. Its timeout shows the ranks'
  stacks, on standard error if it kills pytest.
- Hypothesis gives all ranks the same examples, and they shrink a failure together. Its
  example database and default deadline are off, so repeat a failure with `--rpc-seed`.
  An example is not shrunk if the ranks drew different values, or if its failure left
  the other ranks waiting in a collective.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rpctest.class_style import (
        RpcAgentTestFixture,
        get_shutdown_error_regex,
        initialize_pg,
        requires_process_group_agent,
        wait_until_node_failure,
        worker_name,
    )
    from rpctest.cluster import Cluster, current_cluster
    from rpctest.gradients import assert_gradients_match
    from rpctest.modes import ExecMode
    from rpctest.parity import assert_matches_one_process
    from rpctest.runtimes import Errors, Feature, Runtime, runtime_for
    from rpctest.settings import in_rank_process
    from rpctest.spec import dist_init
    from rpctest.watching.watcher import declare_replicas

__all__ = [
    "Cluster",
    "Errors",
    "ExecMode",
    "Feature",
    "RpcAgentTestFixture",
    "Runtime",
    "assert_gradients_match",
    "assert_matches_one_process",
    "current_cluster",
    "declare_replicas",
    "dist_init",
    "get_shutdown_error_regex",
    "in_rank_process",
    "initialize_pg",
    "requires_process_group_agent",
    "runtime_for",
    "wait_until_node_failure",
    "worker_name",
]
# Searched in turn, so that a checked script loads no pytest, and pytest no torch.
_HOMES = (
    *("watching.watcher", "runtimes", "cluster", "settings", "spec", "modes"),
    *("class_style", "gradients", "parity"),
)


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"{__name__}.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
