"""The errors that the runtime raises. Those of a remote function keep their type."""

from typing import Any

__all__ = [
    "ActorRestartedError",
    "AuthenticationError",
    "RpcCancelledError",
    "RpcError",
    "RpcTimeoutError",
    "SerializationError",
    "ShutdownError",
    "UnknownWorkerError",
    "WorkerLostError",
]


class RpcError(RuntimeError):
    """The base of every error of the runtime's own."""


class RpcTimeoutError(RpcError, TimeoutError):
    """A deadline passed. The function that was called may still run."""


class RpcCancelledError(RpcError):
    """The call was cancelled. If it had started, it may still run."""


class WorkerLostError(RpcError):
    """The worker named by `worker` died, left or cannot be reached."""

    def __init__(self, message: str, worker: str = "") -> None:
        super().__init__(message)
        self.worker = worker

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.worker), self.__dict__


class ActorRestartedError(WorkerLostError):
    """A pool's actor has been built again, without its state. The call did not run."""


class ShutdownError(RpcError):
    """RPC is not running in this process: not yet, or not any more."""


class AuthenticationError(RpcError):
    """A peer could not prove that it belongs to the group, or may not do this."""


class SerializationError(RpcError):
    """A value could not be encoded or decoded."""


class UnknownWorkerError(RpcError, ValueError):
    """No worker of that name or rank has been in the group."""
