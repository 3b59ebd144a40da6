"""The adapter between the test kit and an RPC runtime."""

import abc
import enum
import importlib
import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any, NamedTuple


class Feature(enum.StrEnum):
    """What a runtime can do beyond calls and futures."""

    RREFS = "rrefs"
    ACTORS = "actors"  # with `async def`, streams, cancelling and broadcast
    FAULTS = "faults"  # `new_faults` and `with_faults` work
    FAILURE_DETECTION = "failure_detection"
    DYNAMIC_MEMBERSHIP = "dynamic_membership"
    SHUTDOWN_AFTER_FAILURE = "shutdown_after_failure"  # gracefully, without the dead
    TLS = "tls"


class UndeclaredError(Exception):
    """Stands for a type that a runtime lacks. Nothing raises it."""


class Errors(NamedTuple):
    """The types by which a runtime tells its own errors apart."""

    timeout: type[Exception] = UndeclaredError
    worker_lost: type[Exception] = UndeclaredError
    shutdown: type[Exception] = UndeclaredError
    serialization: type[Exception] = UndeclaredError
    cancelled: type[Exception] = UndeclaredError


class Runtime(abc.ABC):
    """Subclass this, and name it in the entry point group `rpctest.runtimes`.

    Making one must start no thread, and should import nothing heavy.
    """

    # Holds the modules `rpc` and, if there are any, `autograd` and `optim`.
    package: str
    # The topics of the conformance suite that apply, or None for all.
    topics: Collection[str] | None = None
    # How the names of the runtime's own threads begin.
    thread_prefixes: tuple[str, ...] = ()

    def __init__(self, backend: str) -> None:
        self.name = backend

    @property
    def features(self) -> Collection[Feature]:
        return ()

    @property
    def errors(self) -> Errors:
        return Errors()

    @abc.abstractmethod
    def options(self, **fields: Any) -> Any:
        """Return `rpc_backend_options` with these fields, `init_method` among them."""

    @abc.abstractmethod
    def is_initialized(self) -> bool:
        """Say whether this process is between `init_rpc` and `shutdown`."""

    def why_unavailable(self) -> str | None:
        """Say why the runtime cannot work on this machine, if it cannot."""
        return None

    def module(self, name: str) -> ModuleType:
        """Return the runtime's counterpart of `torch.distributed.<name>`."""
        return importlib.import_module(f"{self.package}.{name}")

    def is_imported(self) -> bool:
        """Say whether `rpc` is loaded. A test that never uses it should not pay."""
        return f"{self.package}.rpc" in sys.modules

    def preload(self) -> None:
        """Import, once and before ranks are forked, what each of them would."""
        self.module("rpc")

    def backend_argument(self) -> Any:
        """Return the `backend` argument of `init_rpc`."""
        return self.name

    def counters(self) -> dict[str, int]:
        """Count what is alive here.

        The keys are `calls_in_flight`, `owned_rrefs`, `held_rrefs` and
        `autograd_contexts`. Any of the last three that a test leaves is a leak.
        """
        return {}

    def describe_calls(self) -> list[str]:
        """Describe the calls in flight, in words that can follow "rank 0"."""
        count = self.counters().get("calls_in_flight")
        return [f"has {count} in flight; {self.name} does not say which"] * bool(count)

    def has_carried_calls(self) -> bool:
        """Say whether this process may have made or served a call since `init_rpc`."""
        return True

    def means_peer_is_gone(self, error: Exception) -> bool:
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
