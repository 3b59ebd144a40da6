"""The adapter of rpcbackends itself, on any of its transports."""

import functools
from collections.abc import Collection
from typing import Any

from rpcbackends import errors, transports
from rpctest.runtimes.base import Errors, Feature, Runtime

_ON_EVERY_TRANSPORT = {
    Feature.RREFS,
    Feature.ACTORS,
    Feature.FAULTS,
    Feature.SHUTDOWN_AFTER_FAILURE,
}


class NativeRuntime(Runtime):
    package = "rpcbackends"
    thread_prefixes = ("rpcbackends-",)
    _keeps_metrics = True

    @property
    def features(self) -> Collection[Feature]:
        return _Features(self.name)

    @property
    def errors(self) -> Errors:
        return Errors(
            timeout=errors.RpcTimeoutError,
            worker_lost=errors.WorkerLostError,
            shutdown=errors.ShutdownError,
            serialization=errors.SerializationError,
            cancelled=errors.RpcCancelledError,
        )

    def preload(self) -> None:
        transports.load_transport(self.name)
        for name in ("rpc", "autograd", "optim"):
            self.module(name)

    def options(self, **fields: Any) -> Any:
        return self.module("rpc").RpcBackendOptions(**fields)

    def is_initialized(self) -> bool:
        return self.is_imported() and self.module("rpc").is_initialized()

    def counters(self) -> dict[str, int]:
        return self.module("rpc").debug_counters()

    def describe_calls(self) -> list[str]:
        return [
            (
                f"waits for {call.peer} to run {call.function}"
                if call.direction == "outgoing"
                else f"runs {call.function} for {call.peer}"
            )
            + f" ({call.seconds:.1f} s so far)"
            for call in self.module("rpc").calls_in_flight()
        ]

    def has_carried_calls(self) -> bool:
        rpc = self.module("rpc")
        # In this order, as a call moves from the first to the second.
        return bool(
            not self._keeps_metrics or rpc.calls_in_flight() or rpc.metrics().calls
        )

    def new_faults(self) -> transports.Faults:
        return transports.Faults()

    def with_faults(self, options: Any, faults: transports.Faults) -> Any:
        self._keeps_metrics = options.metrics
        wrap = options.wrap_connection
        if getattr(wrap, "func", None) is not _wrap:
            options.wrap_connection = functools.partial(_wrap, faults, wrap)
        return options

    def message_kind(self, name: str) -> transports.Kind:
        return transports.Kind[name]


def _wrap(
    faults: transports.Faults,
    wrap_first: Any,
    connection: transports.Connection,
    peer: str,
) -> transports.Connection:
    return faults.wrap(wrap_first(connection, peer) if wrap_first else connection, peer)


class _Features(Collection[Feature]):
    """Loads the transport, which may load torch, only if the answer depends on it."""

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def _all(self) -> set[Any]:
        declared = transports.load_transport(self._backend).features
        return _ON_EVERY_TRANSPORT | {feature.value for feature in declared}

    def __contains__(self, feature: object) -> bool:
        return feature in _ON_EVERY_TRANSPORT or feature in self._all()

    def __iter__(self) -> Any:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())
