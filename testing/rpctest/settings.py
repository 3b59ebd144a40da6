"""What the plugin, the driver and the ranks all read from pytest's configuration."""

import pytest

from rpctest.runtimes import TENSORPIPE

# The name under which a rank, or the server that forks ranks, registers itself.
RANK_PLUGIN = "rpctest-rank"

# `sys.path` before test folders join it, whose modules may shadow standard ones.
STARTUP_PATH = pytest.StashKey[list[str]]()
_BACKENDS = pytest.StashKey[list[str]]()


def selected_backends(config: pytest.Config) -> list[str]:
    """Return the backends that this run tests."""
    if _BACKENDS not in config.stash:
        from rpcbackends import transports

        known = [*transports.backend_names(), TENSORPIPE]
        chosen = list(dict.fromkeys(config.getoption("rpc_backend")))
        for name in chosen:
            if name not in known:
                raise pytest.UsageError(
                    f"unknown backend {name!r}; choose from {', '.join(known)}"
                )
        config.stash[_BACKENDS] = chosen or [transports.DEFAULT_BACKEND]
    return config.stash[_BACKENDS]
