"""What a handler takes and returns."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from rpcbackends._wire.dense import DTYPES, dtype_name
from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import SerializationError
from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.serializer import (
    MAX_RANK,
    MAX_TENSORS,
    Modality,
    known_dtype,
    known_modality,
)
from rpcbackends.service.structure import flatten, unflatten

Sizes = dict[str, int]


class Mismatch(ValueError):
    """A value does not fit a schema."""


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's shape and dtype, in a `Schema`.

    Attributes:
        shape: For each dimension a size, None for any size, or a name. Dimensions with
            the same name must have the same size throughout a call, in its inputs and
            its outputs.
        dtype: The dtype that the tensor must have.
    """

    shape: Sequence[int | str | None]
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if isinstance(self.shape, str) or not isinstance(self.dtype, torch.dtype):
            raise TypeError('write a spec as TensorSpec(("batch", 8), torch.float32)')
        object.__setattr__(self, "shape", tuple(self.shape))
        for size in self.shape:
            if not (size >= 0 if isinstance(size, int) else _is_open(size)):
                raise ValueError(f"a dimension is a size, a name or None, not {size!r}")


def _is_open(size: object) -> bool:
    return size is None or isinstance(size, str)


@dataclass(frozen=True)
class Schema:
    """What a handler takes and returns. It is published, and checked at both ends.

    An argument or an output is described by a `TensorSpec`, by None for anything, or by
    lists, tuples and dicts of those. `TEXT`, `IMAGE` and `TENSOR` are ready-made
    schemas.

    Attributes:
        inputs: The description of each positional argument.
        outputs: The description of the output.
        keywords: The description of each keyword argument. A call may leave any out.
        modality: The kind of data. A request that states another kind is refused.
        max_sizes: The largest size of each named dimension that has one.
    """

    inputs: Sequence[Any]
    outputs: Any = None
    keywords: Mapping[str, Any] = field(default_factory=dict)
    modality: Modality = Modality.UNSPECIFIED
    max_sizes: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        inputs = self.inputs
        inputs = (inputs,) if isinstance(inputs, TensorSpec) else tuple(inputs)
        object.__setattr__(self, "inputs", inputs)
        object.__setattr__(self, "keywords", dict(self.keywords))
        object.__setattr__(self, "max_sizes", dict(self.max_sizes))
        for leaf in _leaves([self.inputs, self.keywords, self.outputs]):
            if not isinstance(leaf, TensorSpec | None):
                kind = type(leaf).__name__
                raise TypeError(f"a schema holds TensorSpec or None, not {kind}")
        if self.max_sizes:
            _require_named(_flatten(self)[1], self.max_sizes)
        for name, size in self.max_sizes.items():
            if not isinstance(size, int) or not 0 <= size < 2**63:
                raise ValueError(f"the maximum of {name!r} is a size, not {size!r}")

    def bind(self, **sizes: int) -> "Schema":
        """Return a copy in which the named dimensions have fixed sizes."""
        structure, specs = _flatten(self)
        _require_named(specs, sizes)
        _check_max_sizes(self, sizes)
        bound = [
            dataclasses.replace(spec, shape=_resolve(spec, sizes)) for spec in specs
        ]
        inputs, keywords, outputs = unflatten(structure, bound)
        still_open = {k: size for k, size in self.max_sizes.items() if k not in sizes}
        return Schema(inputs, outputs, keywords, self.modality, still_open)

    def at_most(self, **sizes: int) -> "Schema":
        """Return a copy in which the named dimensions may be no larger than this."""
        return dataclasses.replace(self, max_sizes={**self.max_sizes, **sizes})


def _require_named(specs: Sequence[TensorSpec], sizes: Mapping[str, int]) -> None:
    if unknown := sizes.keys() - {size for spec in specs for size in spec.shape}:
        raise ValueError(f"the schema has no dimension named {min(unknown)!r}")


def _check_max_sizes(schema: Schema, sizes: Sizes) -> None:
    for name, most in schema.max_sizes.items():
        if sizes.get(name, 0) > most:
            raise Mismatch(f"{name} is {sizes[name]}, and may be at most {most}")


def _leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, dict | list | tuple):
        return [tree]
    items = tree.values() if isinstance(tree, dict) else tree
    return [leaf for item in items for leaf in _leaves(item)]


def _flatten(schema: Schema) -> tuple[bytes, list[TensorSpec]]:
    return flatten([schema.inputs, schema.keywords, schema.outputs], TensorSpec)[:2]


def _resolve(spec: TensorSpec, sizes: Sizes) -> list[Any]:
    return [sizes.get(s, s) if isinstance(s, str) else s for s in spec.shape]


_FEATURES = TensorSpec(("batch", "sequence", "features"))

#: A schema from int64 `(batch, sequence)` to float32 `(batch, sequence, features)`.
TEXT = Schema(
    [TensorSpec(("batch", "sequence"), torch.int64)], _FEATURES, {}, Modality.TEXT
)
#: A schema from float32 `(batch, sequence, channels, rows, columns)` to float32
#: `(batch, sequence, features)`.
IMAGE = Schema(
    [TensorSpec(("batch", "sequence", "channels", "rows", "columns"))],
    _FEATURES,
    modality=Modality.IMAGE,
)
#: A schema from float32 `(batch, sequence, features)` to the same.
TENSOR = Schema([_FEATURES], _FEATURES, modality=Modality.TENSOR)


def check_inputs(schema: Schema, args: Sequence, kwargs: Mapping[str, Any]) -> Sizes:
    """Return the sizes of the named dimensions, or raise Mismatch."""
    sizes: Sizes = {}
    _match(schema.inputs, args, sizes, "args")
    for name, value in kwargs.items():
        if name not in schema.keywords:
            raise Mismatch(f"the keyword {name!r} is not in the schema")
        _match(schema.keywords[name], value, sizes, name)
    _check_max_sizes(schema, sizes)
    return sizes


def check_structure_size(schema: Schema, size: int) -> None:
    """Refuse, unread, more plain data than any request that fits could have.

    A megabyte of msgpack can stand for a million objects, which take seconds to build.
    A schema with a None in it admits that much, so there a refusal would save nothing.
    """
    # The widest msgpack takes 6 bytes for a gradient's place, and 11 for one byte of
    # the schema's own structure.
    spare, inputs = size - 8 * MAX_TENSORS, [schema.inputs, schema.keywords]
    if spare <= 0 or None in _leaves(inputs):
        return
    if spare > 11 * len(flatten(inputs, TensorSpec)[0]):
        raise Mismatch(f"the schema has no place for {size} bytes of plain data")


def check_outputs(schema: Schema, value: Any, sizes: Sizes) -> None:
    sizes = dict(sizes)
    _match(schema.outputs, value, sizes, "output")
    _check_max_sizes(schema, sizes)


def check_not_empty(
    args: Sequence, kwargs: Mapping[str, Any], tensors: Sequence[torch.Tensor]
) -> None:
    if not args and not kwargs:
        raise ServiceError(ReturnCode.EMPTY_REQUEST, "the call has no arguments")
    if tensors and not any(tensor.numel() for tensor in tensors):
        raise ServiceError(ReturnCode.EMPTY_REQUEST, "the tensors have no elements")


def check_gradients(gradients: Any, inputs: Sequence[torch.Tensor]) -> None:
    """Require, for each input, None or a gradient of the same shape and dtype."""
    if not isinstance(gradients, list | tuple) or len(gradients) != len(inputs):
        raise Mismatch(f"expected a gradient or None for each of {len(inputs)} inputs")
    for index, (gradient, tensor) in enumerate(zip(gradients, inputs, strict=True)):
        if isinstance(gradient, numpy.ndarray):
            raise Mismatch(f"the gradient of input {index} must not be an array")
        if gradient is not None:
            spec = TensorSpec(tensor.shape, tensor.dtype)
            _match_tensor(spec, gradient, {}, f"the gradient of input {index}")


def _match(expected: Any, value: Any, sizes: Sizes, where: str) -> None:
    if isinstance(expected, TensorSpec):
        _match_tensor(expected, value, sizes, where)
    elif isinstance(expected, dict):
        if not isinstance(value, Mapping) or value.keys() != expected.keys():
            raise Mismatch(f"{where} must be a dict with the keys {list(expected)}")
        for key, item in expected.items():
            _match(item, value[key], sizes, f"{where}[{key!r}]")
    elif expected is not None:
        if not isinstance(value, list | tuple) or len(value) != len(expected):
            raise Mismatch(f"{where} must be a sequence of {len(expected)}")
        for index, item in enumerate(expected):
            _match(item, value[index], sizes, f"{where}[{index}]")


def _match_tensor(spec: TensorSpec, value: Any, sizes: Sizes, where: str) -> None:
    if not isinstance(value, torch.Tensor | numpy.ndarray):
        raise Mismatch(f"{where} must be a tensor, not {type(value).__name__}")
    dtype = value.dtype if torch.is_tensor(value) else DTYPES.get(value.dtype.name)
    if dtype != spec.dtype:
        raise Mismatch(f"{where} must be {spec.dtype}, not {value.dtype}")
    if value.ndim != len(spec.shape) or not all(
        actual == (sizes.setdefault(size, actual) if isinstance(size, str) else size)
        for size, actual in zip(spec.shape, value.shape, strict=True)
        if size is not None
    ):
        raise Mismatch(
            f"{where} must have shape {_resolve(spec, sizes)}, not {list(value.shape)}"
        )


def zero_outputs(schema: Schema, sizes: Sizes, max_bytes: int) -> Any:
    """Return outputs of zeros, or raise Mismatch if the schema leaves them open."""
    structure, specs, _ = flatten(schema.outputs, TensorSpec)
    shapes = [(_resolve(spec, sizes), spec.dtype) for spec in specs]
    if not specs or any(_is_open(size) for shape, _ in shapes for size in shape):
        raise Mismatch("the schema leaves the output's shape open")
    # A stranger may have published this schema.
    if sum(math.prod(filter(None, s)) * t.itemsize for s, t in shapes) > max_bytes:
        raise Mismatch("the schema's output is larger than max_reply_bytes")
    return unflatten(structure, [torch.zeros(s, dtype=dtype) for s, dtype in shapes])


def schema_to_proto(schema: Schema) -> pb.Schema:
    structure, specs = _flatten(schema)
    message = pb.Schema(structure=structure, modality=pb.Modality.Name(schema.modality))
    message.max_sizes.update(schema.max_sizes)
    for spec in specs:
        shape = message.tensors.add(dtype=dtype_name(spec.dtype)).shape
        for size in spec.shape:
            if isinstance(size, int):
                shape.add(size=size)
            else:
                shape.add(name=size)
    return message


def schema_from_proto(message: pb.Schema) -> Schema:
    specs = [
        TensorSpec([_dimension(size) for size in spec.shape], known_dtype(spec.dtype))
        for spec in message.tensors
    ]
    if any(len(spec.shape) > MAX_RANK for spec in specs):
        raise SerializationError(f"a spec has more than {MAX_RANK} dimensions")
    try:
        inputs, keywords, outputs = unflatten(message.structure, specs)
        modality = known_modality(message.modality)
        return Schema(inputs, outputs, keywords, modality, message.max_sizes)
    except (TypeError, ValueError) as error:
        raise SerializationError(f"the schema is malformed: {error}") from error


def _dimension(message: pb.Dimension) -> int | str | None:
    kind = message.WhichOneof("kind")
    return None if kind is None else getattr(message, kind)
