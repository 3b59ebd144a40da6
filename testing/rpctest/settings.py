"""What the plugin, the driver and the ranks all read from pytest's configuration."""

from typing import Any

import pytest

from rpctest import runtimes

# The name under which a rank, or the server that forks ranks, registers itself.
RANK_PLUGIN = "rpctest-rank"

# `sys.path` before test folders join it, whose modules may shadow standard ones.
STARTUP_PATH = pytest.StashKey[list[str]]()
# The attributes that `pytest_sessionstart` hooks gave the session and the config.
SESSION_ATTRIBUTES = pytest.StashKey[dict[tuple[str, str], Any]]()
_BACKENDS = pytest.StashKey[list[str]]()


def in_rank_process(config: pytest.Config) -> bool:
    """Say whether this pytest process is a rank, or the one that forks the ranks."""
    return config.pluginmanager.has_plugin(RANK_PLUGIN)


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
