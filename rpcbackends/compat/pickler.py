"""torch's RPC pickler, as something that programs can call, extend and replace."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rpcbackends._runtime.jobs import RETURNS_FUTURE, FutureResult
from rpcbackends._wire import pickling
from rpcbackends.compat.rref import is_deleted
from rpcbackends.errors import ShutdownError

Reducers = dict[type, Callable[[Any], Any]]

# Programs read and assign `_default_pickler` there.
_TORCH_API = "torch.distributed.rpc.api"


class PythonUDF(NamedTuple):
    func: Any
    args: Any
    kwargs: Any


class RpcPickler:
    """Turns a value into bytes, and a table of the tensors and RRefs left out."""

    def __init__(self) -> None:
        self._dispatch_table: Reducers = {}

    def _register_reducer(self, obj_class: type, reducer: Callable[[Any], Any]) -> None:
        self._dispatch_table.setdefault(obj_class, reducer)

    def serialize(self, obj: Any) -> tuple[bytes, list[Any]]:
        file = io.BytesIO()
        pickler = _ExtendedPickler(file, self._dispatch_table)
        pickler.dump(obj)
        references: list[Any] = pickler.references
        if any(map(is_deleted, references)):
            raise ShutdownError(
                "RPC was shut down. Cannot call fork an UserRRef after deletion."
            )
        return file.getvalue(), [*pickler.tensors, *references]

    def deserialize(self, binary_data: bytes, tensor_table: Sequence[Any]) -> Any:
        references = [x for x in tensor_table if isinstance(x, pickling.Reference)]
        return pickling.loads(binary_data, (), tensor_table, references)


class _ExtendedPickler(pickling.MessagePickler):
    def __init__(self, file: io.BytesIO, reducers: Mapping[type, Any]) -> None:
        super().__init__(file, lambda buffer: True)  # every buffer stays in band
        self._reducers = reducers

    def reducer_override(self, obj: Any) -> Any:
        if (reducer := self._reducers.get(type(obj))) is not None:
            return reducer(obj)
        return super().reducer_override(obj)


default_pickler = RpcPickler()


def apply_reducers_to_messages() -> None:
    """Let what is registered with the default pickler shape every call and result."""
    pickling.reducers.maps.insert(0, default_pickler._dispatch_table)


@contextlib.contextmanager
def use_rpc_pickler(rpc_pickler: Any) -> Iterator[None]:
    """Serialize the calls made inside, on any thread, with `rpc_pickler`."""
    api: Any = sys.modules[_TORCH_API]
    outer, api._default_pickler = api._default_pickler, rpc_pickler
    try:
        yield
    finally:
        api._default_pickler = outer


def through_custom_pickler(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Return the call to make in place of this one."""
    pickler = sys.modules[_TORCH_API]._default_pickler
    if pickler is default_pickler or not callable(func):
        return func, args, kwargs
    call = PythonUDF(func, args or (), kwargs or {})
    return _run_serialized, tuple(pickler.serialize(call)), None


def _run_serialized(data: bytes, table: Sequence[Any]) -> Any:
    func, args, kwargs = default_pickler.deserialize(data, table)
    result = func(*args, **kwargs)
    return FutureResult(result) if hasattr(func, RETURNS_FUTURE) else result
