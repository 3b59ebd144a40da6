"""The adapter between the test kit and an RPC runtime."""

import abc
import enum
import importlib
import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any, NamedTuple


class Feature(enum.StrEnum):
    """What a runtime can do beyond calls and futures.

    A test names those that it needs in `dist_init(requires=...)`.

    Attributes:
        RREFS: `rpc.remote` works.
        ACTORS: Actors, `async def`, streams, cancelling and broadcast work.
        FAULTS: The adapter's `new_faults`, `with_faults` and `message_kind` supply
            `cluster.faults`.
        FAILURE_DETECTION: Calls to a dead worker fail promptly.
        DYNAMIC_MEMBERSHIP: Workers can join and leave a group that has no world size.
        SHUTDOWN_AFTER_FAILURE: Survivors can shut down gracefully without the dead.
        TLS: Connections can be encrypted.
    """

    RREFS = "rrefs"
    ACTORS = "actors"
    FAULTS = "faults"
    FAILURE_DETECTION = "failure_detection"
    DYNAMIC_MEMBERSHIP = "dynamic_membership"
    SHUTDOWN_AFTER_FAILURE = "shutdown_after_failure"
    TLS = "tls"


class UndeclaredError(Exception):
    """Stands for a type that a runtime lacks. Nothing raises it."""


class Errors(NamedTuple):
    """The exception types that a runtime raises, as `cluster.errors` gives them.

    A type that is left out is one that nothing raises. A conformance case that needs it
    fails, and can be listed as a known failure.

    Attributes:
        timeout: A call has passed its deadline.
        worker_lost: The worker that a call needs has died or left.
        shutdown: RPC has shut down on this worker.
        serialization: A value could not be encoded or decoded.
        cancelled: A call was cancelled.
    """

    timeout: type[Exception] = UndeclaredError
    worker_lost: type[Exception] = UndeclaredError
    shutdown: type[Exception] = UndeclaredError
    serialization: type[Exception] = UndeclaredError
    cancelled: type[Exception] = UndeclaredError


class Runtime(abc.ABC):
    """The adapter through which the kit and the conformance suite use an RPC runtime.

    Subclass it, and name the subclass in the entry point group `rpctest.runtimes`.
    Making an instance must start no thread, and should import nothing heavy. The kit
    calls `rpc.init_rpc(name, backend=, rank=, world_size=, rpc_backend_options=)` and
    `rpc.shutdown(graceful=)`.

    Args:
        backend: The name of the entry point, which becomes the attribute `name`.

    Attributes:
        package: The package that holds the module `rpc`, and `autograd` and `optim` if
            the runtime has them. Set it, or override `module`.
        topics: The topics of the conformance suite that apply, or None for all.
        thread_prefixes: How the names of the runtime's own threads begin.
    """

    package: str
    topics: Collection[str] | None = None
    thread_prefixes: tuple[str, ...] = ()

    def __init__(self, backend: str) -> None:
        self.name = backend

    @property
    def features(self) -> Collection[Feature]:
        """What the runtime can do beyond calls and futures: by default, nothing."""
        return ()

    @property
    def errors(self) -> Errors:
        """The exception types that the runtime raises: by default, none is declared."""
        return Errors()

    @abc.abstractmethod
    def options(self, **fields: Any) -> Any:
        """Return the `rpc_backend_options` for `init_rpc`.

        The fields are `init_method`, a `file://` URL, and the test's `rpc_options`.
        """

    @abc.abstractmethod
    def is_initialized(self) -> bool:
        """Say whether this process is between `init_rpc` and `shutdown`."""

    def why_unavailable(self) -> str | None:
        """Return a reason to skip every test on this machine, or None."""
        return None

    def module(self, name: str) -> ModuleType:
        """Return the runtime's counterpart of `torch.distributed.<name>`."""
        return importlib.import_module(f"{self.package}.{name}")

    def is_imported(self) -> bool:
        """Say whether the module `rpc` has been imported, without importing it."""
        return f"{self.package}.rpc" in sys.modules

    def preload(self) -> None:
        """Import, once and before ranks are forked, what each of them would."""
        self.module("rpc")

    def backend_argument(self) -> Any:
        """Return the `backend` argument of `init_rpc`: by default, `name`."""
        return self.name

    def counters(self) -> dict[str, int]:
        """Count what is alive in this process, so that the kit can find leaks.

        The keys are `calls_in_flight`, `owned_rrefs`, `held_rrefs` and
        `autograd_contexts`. Any of the last three that a test leaves is a leak.
        """
        return {}

    def describe_calls(self) -> list[str]:
        """List the calls in flight for a hang's report, each to follow "rank 0"."""
        count = self.counters().get("calls_in_flight")
        return [f"has {count} in flight; {self.name} does not say which"] * bool(count)

    def has_carried_calls(self) -> bool:
        """Say whether this process may have made or served a call since `init_rpc`."""
        return True

    def means_peer_is_gone(self, error: Exception) -> bool:
        """Say whether a call's `error` shows that its worker has died or left.

        `cluster.wait_until_node_failure` asks this. By default, `errors` decides.
        """
        return isinstance(error, self.errors.worker_lost)

    def new_faults(self) -> Any:
        """Return an object with the methods of `rpcbackends.transports.Faults`."""
        raise NotImplementedError(f"{self.name} declares FAULTS without new_faults")

    def with_faults(self, options: Any, faults: Any) -> Any:
        """Return `options`, changed so that `faults` acts. It may be asked twice."""
        raise NotImplementedError(f"{self.name} declares FAULTS without with_faults")

    def message_kind(self, name: str) -> Any:
        """Return what `faults` calls the messages of a kind, such as "CALL"."""
        return name
