"""`RRef`, with the private methods and the errors of torch's."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from rpcbackends import rpc
from rpcbackends._runtime.futures import Future
from rpcbackends._runtime.references import Handle
from rpcbackends._scheduling.outcome import Outcome
from rpcbackends._scheduling.signals import shielded
from rpcbackends.compat.workers import WorkerInfo
from rpcbackends.errors import SerializationError, ShutdownError
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT

T = TypeVar("T")

unconfirmed: set[Outcome] = set()  # the `remote` calls that have not ended


class RRef(rpc.RRef[T]):
    """A reference to a value on one worker, its owner."""

    _type: Future[type] | None = None

    def __init__(self, value: T, type_hint: Any = None) -> None:
        if not rpc.is_initialized():
            raise ShutdownError(
                "Current RPC agent is not set! Did you initialize the RPC framework?"
            )
        super().__init__(value, type_hint)

    def owner(self) -> WorkerInfo:
        member = self._handle.owner
        return WorkerInfo(member.name, member.rank)

    def to_here(self, timeout: float = UNSET_RPC_TIMEOUT) -> T:
        if is_deleted(self):
            raise ShutdownError(
                f"{self} ended at shutdown. Cannot call to_here() on it after deletion."
            )
        return super().to_here(timeout)

    def remote(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        return _CheckingProxy(self, super().remote(timeout), timeout)

    def __reduce__(self) -> NoReturn:
        raise SerializationError(
            "Can not pickle rref in python pickler: only a call or its result can "
            "carry one, since the owner must count every copy"
        )

    def _get_future(self) -> Future[None]:
        return self._creation_future()

    # A call's events are in the profile before its future completes.
    _get_profiling_future = _get_future

    def _get_type(
        self, timeout: float = UNSET_RPC_TIMEOUT, blocking: bool = True
    ) -> Any:
        """Return the class of the value, or a future of it. The owner is asked once."""
        future = self._type
        if future is None or future.outcome.failure is not None:
            future = self._type = self._call(_rref_typeof_on_owner, (self,), timeout)
        return future.wait() if blocking else future


class _CheckingProxy:
    """torch's `remote()` proxy raises at the call if the value or method is missing."""

    def __init__(self, rref: RRef[Any], proxy: Any, timeout: float) -> None:
        self.__rref, self.__proxy, self.__timeout = rref, proxy, timeout

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> RRef[Any]:
            kind = self.__rref._get_type(self.__timeout)
            if not issubclass(kind, torch.jit.ScriptModule):
                getattr(kind, name)
            return adopt_created(self.__proxy.__getattr__(name)(*args, **kwargs))

        return method


def wrap_handle(handle: Handle) -> RRef[Any]:
    rref: RRef[Any] = object.__new__(RRef)
    rref._handle = handle
    return rref


@shielded
def adopt_created(native: rpc.RRef[T]) -> RRef[T]:
    """Take over what a native `remote` call has just returned."""
    if (creation := native._handle.creation) is not None:
        unconfirmed.add(creation)
        creation.when_done(functools.partial(unconfirmed.discard, creation))
    return wrap_handle(native._handle)


def is_deleted(rref: rpc.RRef[Any]) -> bool:
    return not rref.is_owner() and rref._handle.references.why_closed is not None


def _rref_typeof_on_owner(rref: RRef[Any]) -> type:
    return type(rref.local_value())
