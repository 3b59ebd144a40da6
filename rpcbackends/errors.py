"""The errors that the runtime raises.

An exception from a remote function is not one of these. It keeps its type, arguments,
attributes, causes and, if it is an exception group, its members. Its text gains the
worker's name and traceback. Only `SystemExit`, and an exception that the caller cannot
rebuild, arrive as `RpcError`.
"""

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
    """The base class of the runtime's own errors.

    It is also raised directly, for example when a group cannot form because two workers
    have the same name.
    """


class RpcTimeoutError(RpcError, TimeoutError):
    """A call, a wait, `init_rpc` or `shutdown` ran out of time.

    A function that was called is not stopped. The text says whether the call had
    started, was dropped, or will still run. The caller waits for the callee's word on
    that for up to 0.25 s, or for the length of the timeout if that is less, and
    otherwise says that it is not known.
    """


class RpcCancelledError(RpcError):
    """The call was cancelled, by the worker that the text names.

    If the function had started, it may still be running.
    """


class WorkerLostError(RpcError):
    """A worker died, left the group or cannot be reached.

    Its unanswered calls may or may not have run, and are not sent again.

    Attributes:
        worker: The name of that worker.
    """

    def __init__(self, message: str, worker: str = "") -> None:
        super().__init__(message)
        self.worker = worker

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.worker), self.__dict__


class ActorRestartedError(WorkerLostError):
    """A pool's actor has been built again, without its state.

    The call that raised this did not run, and the next call reaches the new actor.
    """


class ShutdownError(RpcError):
    """RPC is not running in this process, or it stopped during the call."""


class AuthenticationError(RpcError):
    """Two workers' secrets differ, a worker has none, or an allowlist refused a call.

    When a start-up fails for this reason, the ranks that only hear of the failure get
    an `RpcError` that gives the cause.
    """


class SerializationError(RpcError):
    """A value could not be sent or received.

    It cannot be pickled or unpickled, it is too large for the memory that is left, or
    the callee lacks a function, class or device that it names. Only that call fails.
    """


class UnknownWorkerError(RpcError, ValueError):
    """No worker of that name or rank has been in the group."""
