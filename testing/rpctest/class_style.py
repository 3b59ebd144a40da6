"""The base of class-style tests, as torch's RPC suites write them."""

import functools
import re
import unittest
from collections.abc import Callable
from functools import cached_property
from typing import Any

import pytest

from rpctest.assertions import Assertions
from rpctest.cluster import Cluster, current_cluster

# These words cover our errors and torch's, which share no type.
_SHUTDOWN = (
    r"(?i)is gone|shut ?down|shutting down|not been initialized|eof|end of file|"
    r"connection (reset|closed|refused)|ECONN|pipe"
)
_TIMEOUT = r"(?i)time ?out|timed out"


class RpcAgentTestFixture:
    """The base of test classes in the style of torch's RPC suites.

    Such a suite is ported by importing this class and `dist_init` from `rpctest`. If it
    calls `torch.distributed.rpc` itself, also call `rpcbackends.compat.install()` at
    the top of `conftest.py`. pytest collects a subclass whose name ends in `Test` too::

        class AddTest(RpcAgentTestFixture):
            world_size = 2

            @dist_init
            def test_add(self):
                peer, x = worker_name(1 - self.rank), torch.ones(3)
                total = self.cluster.rpc.rpc_sync(peer, torch.add, (x, x))
                self.assertEqual(total, 2 * x)

    A subclass may override `world_size`, `init_method` and `rpc_backend_options`, and
    may override `rpc_backend` to run on that backend alone. The class has the
    assertions of `unittest.TestCase`, and its `assertEqual` compares tensors.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("assert") or name in ("fail", "skipTest"):
            return getattr(Assertions(), name)
        # Raises what a property of that name raised, or the usual error.
        return object.__getattribute__(self, name)

    @property
    def cluster(self) -> Cluster:
        """This rank's `Cluster`."""
        return current_cluster()

    @property
    def rank(self) -> int:
        """This process's rank, from 0."""
        return self.cluster.rank

    @cached_property
    def worker_id(self) -> int:
        """Another name for `rank`."""
        return self.rank

    @property
    def world_size(self) -> int:
        """The number of ranks. Override it to choose that number."""
        return self.cluster.world_size

    @property
    def init_method(self) -> str:
        """A rendezvous that is fresh for this test."""
        return self.cluster.init_method

    @cached_property
    def file_name(self) -> str:
        """The path of a file that is fresh for this test, and the same on all ranks."""
        return str(self.cluster._files.directory / "shared-file")

    @property
    def file_init_method(self) -> str:
        """A rendezvous URL for `file_name`, as `initialize_pg` takes."""
        return f"file://{self.file_name}"

    @property
    def rpc_backend(self) -> Any:
        """The `backend` argument of `init_rpc` for the backend under test."""
        return self.cluster.rpc_backend

    @cached_property
    def rpc_backend_options(self) -> Any:
        """The options that RPC is started with."""
        if self.init_method == self.cluster.init_method:
            return self.cluster.rpc_backend_options()
        return self.cluster.rpc_backend_options(init_method=self.init_method)

    def get_shutdown_error_regex(self) -> str:
        """Return `rpctest.get_shutdown_error_regex()`, with the same side effect."""
        return get_shutdown_error_regex()

    def get_timeout_error_regex(self) -> str:
        """Return a pattern for the error of a call that timed out."""
        return _TIMEOUT


def worker_name(rank: int) -> str:
    """Return the name that `dist_init` gives the worker of `rank`."""
    return f"worker{rank}"


def get_shutdown_error_regex(backend: object = None) -> str:
    """Return a pattern for the error of a call to a worker that has gone.

    In torch's tests, a worker "dies" by returning under `clean_shutdown=False`. Here a
    finished rank normally keeps serving calls. So once such a test has called this
    function, a rank that finishes exits at once.

    Args:
        backend: Ignored, since one pattern serves every backend.
    """
    current_cluster()._expect_departures()
    return _SHUTDOWN


def initialize_pg(init_method: str, rank: int, world_size: int) -> None:
    """Start the default process group on gloo, unless there is one."""
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)


def wait_until_node_failure(rank: int, expected_error_regex: str = ".*") -> str:
    """Wait until calls to `rank` fail, and return the text of their error.

    The test fails unless that text matches `expected_error_regex`. This function lets
    finished ranks exit, as `get_shutdown_error_regex` does.
    """
    __tracebackhide__ = True
    cluster = current_cluster()
    cluster._expect_departures()
    cluster.wait_until_node_failure(rank)
    with pytest.raises(Exception, match=re.compile(expected_error_regex)) as caught:
        cluster.rpc.rpc_sync(rank, int)
    return str(caught.value)


def requires_process_group_agent(message: str = "") -> Callable[[Any], Any]:
    """Skip a test, with `message`, on every backend but `process_group`."""

    def decorate(test: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(test)
        def run(*args: Any, **kwargs: Any) -> Any:
            if current_cluster().backend != "process_group":
                pytest.skip(message or "it needs the process_group backend")
            return test(*args, **kwargs)

        return run

    return decorate


def is_named_as_in_torch(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> bool:
    """Say whether `obj` is a test class that pytest misses, as it is an `RpcTest`."""
    if not (isinstance(obj, type) and issubclass(obj, RpcAgentTestFixture)):
        return False

    def is_found(name: str, kind: type) -> bool:
        return issubclass(kind, unittest.TestCase) or collector.istestclass(kind, name)

    # A class that such a one inherits from is a mixin, and its tests run there.
    return name.endswith(("Test", "Tests")) and not any(
        isinstance(kind, type) and issubclass(kind, obj) and is_found(other, kind)
        for other, kind in vars(collector.obj).items()
    )


def pinned_backends(test_class: type) -> list[str]:
    """Return the one backend that a class asks for, or none."""
    if not issubclass(test_class, RpcAgentTestFixture):
        return []
    if test_class.rpc_backend is RpcAgentTestFixture.rpc_backend:
        return []
    backend = test_class().rpc_backend
    return [backend.name.lower() if hasattr(backend, "name") else backend]
