"""Pickles in which tensors and RRefs are only indexes into the message's tables."""

import io
import pickle
import threading
from collections import ChainMap, OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from types import CodeType
from typing import Any

import cloudpickle
import numpy
import torch

from rpcbackends import _torch
from rpcbackends._warnings import as_torch
from rpcbackends._wire import arrays, definitions, torchscript
from rpcbackends._wire.code import reduce_code
from rpcbackends._wire.names import NAMED_TYPES, Reference, importable_name, resolve
from rpcbackends._wire.subclasses import holds_plain_data, pickles_itself, reduce_mesh

PROTOCOL = 5
_SMALL_ARRAY_BYTES = 4096
# These are reduced by what each instance is like.
_REDUCED_ONE_BY_ONE = *NAMED_TYPES, numpy.ndarray, OrderedDict


class _Tables(threading.local):
    """What the pickle that this thread is loading refers to."""

    tensors: Sequence[torch.Tensor] = ()
    references: Sequence[Reference] = ()


# How a message's objects are pickled, by type: as cloudpickle and `copyreg` say.
reducers: ChainMap[type, Any] = ChainMap(*cloudpickle.Pickler.dispatch_table.maps)
_tables = _Tables()
_find_class: Callable[[str, str], Any] | None = None


class NamingPickler(cloudpickle.Pickler):
    """cloudpickle, except that whatever can be imported goes by name."""

    _definitions: definitions.Reducer | None = None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, NAMED_TYPES):
            if (name := importable_name(obj)) is not None:
                is_script = isinstance(obj, torch.jit.ScriptFunction)
                return (resolve, (name,)) if is_script else NotImplemented
            return self._reduce_definition(obj)
        kind = type(obj)
        if kind is CodeType:
            return reduce_code(obj)
        if kind is torch.Generator:  # a copy, as in `_torch.generator_state`
            return obj.clone_state().__reduce__()
        if isinstance(obj, numpy.ndarray):
            if kind is numpy.ndarray and not obj.flags.writeable:
                # pickle would make the receiver's own copy read-only too.
                return obj.copy(order="K").__reduce_ex__(PROTOCOL)
        elif isinstance(obj, torch.jit.ScriptModule):
            return torchscript.reduce_module(obj)
        elif isinstance(obj, _torch.OPERATOR_TYPES):
            return resolve, (f"torch:ops.{obj}",)
        elif kind.__name__ == "DeviceMesh" and kind.__module__.startswith("torch."):
            return reduce_mesh(obj)
        return NotImplemented

    def _reduce_definition(self, obj: Any) -> Any:
        if isinstance(obj, torch.jit.ScriptFunction):
            return torchscript.reduce_function(obj)
        reduction = super().reducer_override(obj)
        if reduction is NotImplemented:
            return reduction
        if self._definitions is None:
            self._definitions = definitions.Reducer(self.dispatch_table)
        if isinstance(obj, type):
            return self._definitions.kind(obj, reduction)
        return self._definitions.function(obj, reduction, _finish_function)


class MessagePickler(NamingPickler):
    """Leaves tensors and RRefs out of the pickle, and lists each of them once."""

    # A subclass's instance that this pickle is of, and so must not be left out.
    root_tensor: torch.Tensor | None = None
    # The arrays that must travel as tensors, to go on sharing memory.
    overlapping: Collection[arrays.Extent] = ()

    def __init__(
        self, file: io.BytesIO, buffer_callback: Callable[[pickle.PickleBuffer], bool]
    ) -> None:
        # Every object is looked up here, and a `ChainMap` does so in Python.
        self.dispatch_table: dict[type, Any] = {}
        for table in reversed(reducers.maps):
            self.dispatch_table.update(table)
        super().__init__(file, PROTOCOL, buffer_callback)
        self._ordinary_types: set[type] = set()  # whose instances pickle reduces itself
        self.tensors: list[torch.Tensor] = []
        self.references: list[Reference] = []
        self.arrays: list[numpy.ndarray] = []

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in self._ordinary_types:
            return NotImplemented
        if kind is torch.Tensor:
            self.tensors.append(obj)
            reduction: Any = _tensor_at, (len(self.tensors) - 1,)
            if not obj.__dict__ or as_torch.is_set():
                return reduction
            return *reduction, obj.__dict__, None, None, _update
        if kind is OrderedDict and not (obj or obj.__dict__):
            return kind, ()  # a module has a dozen, and their own reducer is slow
        if kind is numpy.ndarray and obj.nbytes and not obj.dtype.hasobject:
            self.arrays.append(obj)
            if self.overlapping and arrays.extent_of(obj) in self.overlapping:
                self.tensors.append(arrays.as_bytes(obj))
                index = len(self.tensors) - 1
                return _array_at, (index, obj.dtype, arrays.directions_of(obj))
            if (
                obj.nbytes <= _SMALL_ARRAY_BYTES
                and obj.dtype.kind in "biufc"
                and obj.flags.c_contiguous
            ):  # NumPy's own reducer runs Python code, on both sides
                return kind, (obj.shape, obj.dtype, bytearray(obj.tobytes()))
        if isinstance(obj, torch.Tensor):
            return self._reduce_subclass(obj)
        if isinstance(obj, Reference):
            self.references.append(obj)
            return _reference_at, (len(self.references) - 1,)
        reduction = super().reducer_override(obj)
        if reduction is NotImplemented and not isinstance(obj, _REDUCED_ONE_BY_ONE):
            self._ordinary_types.add(kind)
        return reduction

    def _reduce_subclass(self, tensor: torch.Tensor) -> Any:
        kind, index = type(tensor), len(self.tensors)
        if tensor is self.root_tensor or torch.nn.parameter.is_lazy(tensor):
            return NotImplemented
        state = (tensor.__dict__ or None, None, None, _update)
        reduction: tuple[Any, ...]
        if kind is torch.nn.Parameter:
            reduction = _parameter_at, (index,), *state
        elif holds_plain_data(kind):
            reduction = _subclass_at, (index, kind), *state
        # Autograd must see a tensor that requires grad, even if it pickles itself.
        elif tensor.requires_grad or not pickles_itself(tensor):
            reduction = _tensor_at, (index,)
        else:
            return NotImplemented
        self.tensors.append(tensor)
        return reduction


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


def _array_at(index: int, dtype: numpy.dtype, directions: Any) -> numpy.ndarray:
    return _tables.tensors[index].numpy().view(dtype)[..., 0][directions]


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
    leaf = _torch.make_subclass(kind, tensor, tensor.requires_grad)
    for hook in (_torch.tensor_hooks(tensor) or {}).values():
        leaf.register_hook(hook)
    return leaf


def _finish_function(function: Any, state: tuple[Any, ...]) -> None:
    linked = any(getattr(t, "grad_fn", None) is not None for t in _tables.tensors)
    definitions.finish_function(function, state, linked)


def _update(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)
