"""A verified request, and its payload once that is decoded and checked."""

from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import SerializationError
from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.numerics import Gradients
from rpcbackends.service.schema import (
    Mismatch,
    Schema,
    Sizes,
    check_inputs,
    check_not_empty,
    check_structure_size,
)
from rpcbackends.service.serializer import (
    Manifest,
    Packed,
    decode_as,
    manifest_size,
    pack,
    read_manifest,
)
from rpcbackends.service.structure import unflatten


@dataclass(frozen=True)
class Request:
    """A call whose signature has been verified.

    A server's `priority` and `authorize` functions are given one, and a handler gets
    its own from `current_requests`.

    Attributes:
        caller: The public key that signed it.
        method: `"describe"`, `"forward"` or `"backward"`.
        handler: The name of the handler that it is for.
        size: The size of its payload, in bytes.
        deadline: When it expires, on the clock of `time.monotonic`.
        call_id: Chosen by the caller, and the same in a Forward and its Backward.
        evaluation: Whether the caller asks for evaluation mode.
    """

    caller: str
    method: Literal["describe", "forward", "backward"]
    handler: str
    size: int
    deadline: float
    call_id: bytes
    evaluation: bool = False


running_requests: ContextVar[tuple[Request, ...]] = ContextVar("requests", default=())


def current_requests() -> tuple[Request, ...]:
    """Inside a handler, return the requests that it serves: several in a batch."""
    return running_requests.get()


# A manifest up to this long takes a few milliseconds to read, whatever it holds.
_QUICK_MANIFEST_BYTES = 8 << 10


@dataclass
class Work:
    """A request's decoded contents. Those with equal `batch_key`s can be joined."""

    request: Request
    header: pb.RequestHeader
    inputs: Packed
    gradients: Gradients = ()
    # For each input tensor, whether the caller wants its gradient.
    wanted: tuple[bool, ...] = ()
    sizes: Sizes = field(default_factory=dict)
    batch_key: Hashable | None = None
    rows: int = 0
    # The size of the dimension that may be padded.
    length: int | None = None
    # Set by the handler, for the reply to a Forward.
    receipt: bytes = b""

    @property
    def is_backward(self) -> bool:
        return self.request.method == "backward"

    @property
    def expects_backward(self) -> bool:
        return not self.is_backward and self.header.sequel != pb.SEQUEL_NONE

    def tensors(self) -> list[torch.Tensor]:
        return [*self.inputs.tensors, *(g for g in self.gradients if g is not None)]


def is_quick_to_read(payload: memoryview) -> bool:
    return manifest_size(payload) <= _QUICK_MANIFEST_BYTES


def read_work(
    payload: memoryview,
    request: Request,
    header: pb.RequestHeader,
    schema: Schema | None,
    max_bytes: int,
) -> Work:
    """Decode a payload. Whatever can refuse it does so before anything costly."""
    if not payload:
        raise ServiceError(ReturnCode.EMPTY_REQUEST, "the request has no payload")
    is_backward = request.method == "backward"
    try:
        manifest = read_manifest(payload)
        _check_manifest(manifest, schema, max_bytes)
        if any(slot.stored is not slot.dtype for slot in manifest.slots):
            # Decompressing multiplies the memory, so the shapes are checked first.
            empty = [
                torch.empty(slot.shape, dtype=slot.dtype, device="meta")
                for slot in manifest.slots
            ]
            _check_value(
                unflatten(manifest.structure, empty), empty, schema, is_backward
            )
        packed = decode_as(manifest, payload, keep_requires_grad=is_backward)
        value = packed.value()
        sizes = _check_value(value, packed.tensors, schema, is_backward)
    except SerializationError as error:
        raise ServiceError(ReturnCode.REQUEST_DESERIALIZATION, str(error)) from error
    except Mismatch as error:
        raise ServiceError(ReturnCode.REQUEST_SHAPE, str(error)) from error
    inputs, gradients = (pack(value[:2]), value[2]) if is_backward else (packed, ())
    for gradient in gradients:
        if gradient is not None:
            gradient.requires_grad_(False)
    wanted = tuple(slot.requires_grad for slot in manifest.slots[: len(inputs.tensors)])
    if not is_backward and header.sequel == pb.SEQUEL_NONE:
        wanted = (False,) * len(wanted)
    return Work(request, header, inputs, gradients, wanted, sizes)


def _check_manifest(manifest: Manifest, schema: Schema | None, max_bytes: int) -> None:
    if (size := manifest.tensor_bytes()) > max_bytes:
        raise ServiceError(
            ReturnCode.TOO_LARGE,
            f"the decompressed request has {size} bytes, over {max_bytes}",
        )
    expected = schema and schema.modality
    if expected and manifest.modality and manifest.modality != expected:
        raise ServiceError(
            ReturnCode.NOT_IMPLEMENTED,
            f"the handler takes {expected.name}, not {manifest.modality.name}",
        )
    if schema is not None:
        check_structure_size(schema, len(manifest.structure))


def _check_value(
    value: Any,
    tensors: Sequence[torch.Tensor],
    schema: Schema | None,
    is_backward: bool,
) -> Sizes:
    match value:
        case [[*args], dict(kwargs)] if not is_backward:
            gradients: list = []
        case [[*args], dict(kwargs), [*gradients]] if is_backward:
            pass
        case _:
            form = "[args, kwargs, gradients]" if is_backward else "[args, kwargs]"
            raise ServiceError(ReturnCode.INVALID_REQUEST, f"the value must be {form}")
    if not all(isinstance(name, str) for name in kwargs):
        raise ServiceError(ReturnCode.INVALID_REQUEST, "keywords must be strings")
    if not all(isinstance(gradient, torch.Tensor | None) for gradient in gradients):
        raise ServiceError(ReturnCode.INVALID_REQUEST, "a gradient is not a tensor")
    sent_back = sum(gradient is not None for gradient in gradients)
    check_not_empty(args, kwargs, tensors[: len(tensors) - sent_back])
    return {} if schema is None else check_inputs(schema, args, kwargs)
