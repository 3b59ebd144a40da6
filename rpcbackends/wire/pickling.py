"""Pickles in which tensors and RRefs are only indexes into the message's tables."""

import copyreg
import functools
import io
import pickle
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cloudpickle
import torch

from rpcbackends.torch_adapter import OPERATOR_TYPES
from rpcbackends.wire.names import NAMED_TYPES, importable_name, resolve

PROTOCOL = 5


class Reference:
    """The base of RRef: an object that the runtime, not pickle, carries."""

    __slots__ = ()


class _Tables(threading.local):
    """What the pickle that this thread is loading refers to."""

    tensors: Sequence[torch.Tensor] = ()
    references: Sequence[Reference] = ()


_tables = _Tables()
_find_class: Callable[[str, str], Any] | None = None


class NamingPickler(cloudpickle.Pickler):
    """cloudpickle, except that whatever can be imported goes by name."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, NAMED_TYPES):
            if (name := importable_name(obj)) is not None:
                is_script = isinstance(obj, torch.jit.ScriptFunction)
                return (resolve, (name,)) if is_script else NotImplemented
            if isinstance(obj, torch.jit.ScriptFunction):
                return _reduce_script_function(obj)
            return super().reducer_override(obj)
        if isinstance(obj, torch.jit.ScriptModule):
            saved = io.BytesIO()
            torch.jit.save(obj, saved)
            return _load_script_module, (saved.getvalue(),)
        if isinstance(obj, OPERATOR_TYPES):
            return resolve, (f"torch:ops.{obj}",)
        return NotImplemented


class MessagePickler(NamingPickler):
    """Collects the tensors and references that it meets, each one once."""

    def __init__(
        self, file: io.BytesIO, buffer_callback: Callable[[pickle.PickleBuffer], bool]
    ) -> None:
        super().__init__(file, PROTOCOL, buffer_callback)
        self.tensors: list[torch.Tensor] = []
        self.references: list[Reference] = []

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is torch.Tensor:
            self.tensors.append(obj)
            return _tensor_at, (len(self.tensors) - 1,)
        if isinstance(obj, torch.Tensor):
            return self._reduce_subclass(obj)
        if isinstance(obj, Reference):
            self.references.append(obj)
            return _reference_at, (len(self.references) - 1,)
        return super().reducer_override(obj)

    def _reduce_subclass(self, tensor: torch.Tensor) -> Any:
        kind, index = type(tensor), len(self.tensors)
        if tensor.is_nested:
            self.tensors.append(tensor)
            return _tensor_at, (index,)
        state = (tensor.__dict__ or None, None, None, _update)
        if kind is torch.nn.Parameter:
            self.tensors.append(tensor)
            return _parameter_at, (index,), *state
        if tensor.requires_grad and _pickles_as_a_plain_tensor(kind):
            # torch's own pickling would cut it out of the graph.
            self.tensors.append(tensor.as_subclass(torch.Tensor))
            return _subclass_at, (index, kind), *state
        return NotImplemented


def _pickles_as_a_plain_tensor(kind: type) -> bool:
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__", "__torch_dispatch__")
    return kind not in copyreg.dispatch_table and all(
        getattr(kind, hook) is getattr(torch.Tensor, hook) for hook in hooks
    )


def restrict(find_class: Callable[[str, str], Any] | None) -> None:
    """Have `find_class` vet each name in a pickle that comes from a peer."""
    global _find_class
    _find_class = find_class


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return (_find_class or super().find_class)(module, name)


def loads(
    data: bytes | memoryview,
    buffers: Iterable[Any] = (),
    tensors: Sequence[torch.Tensor] = (),
    references: Sequence[Reference] = (),
    trusted: bool = False,
) -> Any:
    # Unpickling can run user code, and that can make a call and load its result.
    outer = _tables.tensors, _tables.references
    _tables.tensors, _tables.references = tensors, references
    try:
        if trusted or _find_class is None:
            return pickle.loads(data, buffers=buffers)
        return _RestrictedUnpickler(io.BytesIO(data), buffers=buffers).load()
    finally:
        _tables.tensors, _tables.references = outer


def dumps_whole(value: Any) -> bytes:
    """Pickle a value with everything in band."""
    file = io.BytesIO()
    NamingPickler(file, PROTOCOL).dump(value)
    return file.getvalue()


def _tensor_at(index: int) -> torch.Tensor:
    return _tables.tensors[index]


def _reference_at(index: int) -> Reference:
    return _tables.references[index]


def _parameter_at(index: int) -> torch.Tensor:
    tensor = _tables.tensors[index]
    if tensor.grad_fn is not None:
        return tensor  # linked to the sender's graph, which no Parameter can be
    return torch.nn.Parameter(tensor, tensor.requires_grad)


def _subclass_at(index: int, kind: type[torch.Tensor]) -> torch.Tensor:
    tensor = _tables.tensors[index]
    if tensor.grad_fn is not None:
        return tensor.as_subclass(kind)
    return tensor.detach().as_subclass(kind).requires_grad_(tensor.requires_grad)


def _update(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)


def _load_script_module(saved: bytes) -> torch.jit.ScriptModule:
    return torch.jit.load(io.BytesIO(saved))


def _reduce_script_function(function: Any) -> tuple[Any, ...]:
    # torch saves a function as the `forward` of a module, without its defaults.
    defaults = [
        (position, argument.name, argument.default_value)
        for position, argument in enumerate(function.schema.arguments)
        if argument.has_default_value()
    ]
    return _load_script_function, (function.save_to_buffer(), defaults)


_load_cached_script = functools.lru_cache(maxsize=64)(_load_script_module)


def _load_script_function(
    saved: bytes, defaults: Sequence[tuple[int, str, Any]]
) -> Callable[..., Any]:
    module = _load_cached_script(saved)

    def call(*args: Any, **kwargs: Any) -> Any:
        unset = {name: value for at, name, value in defaults if at >= len(args)}
        return module(*args, **{**unset, **kwargs})

    return call if defaults else module
