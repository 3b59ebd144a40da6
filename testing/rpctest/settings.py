"""What the plugin, the driver and the ranks all read from pytest's configuration."""

from typing import Any

import pytest

from rpctest import runtimes
from rpctest.checks import Check

# The name under which a rank, or the server that forks ranks, registers itself.
RANK_PLUGIN = "rpctest-rank"

NO_CHECK_MARK = "rpc_no_check"

# `sys.path` before test folders join it, whose modules may shadow standard ones.
STARTUP_PATH = pytest.StashKey[list[str]]()
# The attributes that `pytest_sessionstart` hooks gave the session and the config.
SESSION_ATTRIBUTES = pytest.StashKey[dict[tuple[str, str], Any]]()
_BACKENDS = pytest.StashKey[list[str]]()


def in_rank_process(config: pytest.Config) -> bool:
    """Say whether this pytest process is a rank, or a helper that forks the ranks.

    Use it in a conftest's hook that must act only in the main pytest process.
    """
    return config.pluginmanager.has_plugin(RANK_PLUGIN)


def checks_of_run(config: pytest.Config) -> frozenset[Check]:
    return frozenset(c for c in Check if config.getoption(f"rpc_check_{c}"))


def checks_of(item: pytest.Item) -> frozenset[Check]:
    """Return the checks that neither the command line nor a mark has turned off."""
    checks = checks_of_run(item.config)
    for mark in item.iter_markers(NO_CHECK_MARK):
        if not mark.args or not all(name in list(Check) for name in mark.args):
            message = f"{NO_CHECK_MARK} takes names from {', '.join(Check)}"
            pytest.fail(f"{message}, not {mark.args!r}", pytrace=False)
        checks -= set(mark.args)
    return checks


def selected_backends(config: pytest.Config) -> list[str]:
    """Return the backends that this run tests."""
    if _BACKENDS not in config.stash:
        chosen = list(dict.fromkeys(config.getoption("rpc_backend")))
        try:
            known = runtimes.known_backends()
            for name in chosen:
                if name not in known:
                    raise ValueError(
                        f"unknown backend {name!r}; choose from {', '.join(known)}"
                    )
                runtimes.runtime_for(name)
        except (TypeError, ValueError) as error:
            raise pytest.UsageError(str(error)) from error
        config.stash[_BACKENDS] = chosen or [runtimes.default_backend()]
    return config.stash[_BACKENDS]
