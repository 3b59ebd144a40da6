"""Python values as the content of a message: `(form, body, tensor descriptions)`.

Scalars, tensors and RRefs, alone or in one flat tuple or list, need no pickle: the
body holds each scalar itself, `(i,)` for tensor i and `(~i,)` for RRef i.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from rpcbackends.errors import RpcError, SerializationError
from rpcbackends.wire import pickling
from rpcbackends.wire.pickling import Reference
from rpcbackends.wire.tensors import (
    INLINE_BYTES,
    Allocate,
    DeviceMap,
    TensorWriter,
    read_tensor,
)

_ITEM, _TUPLE, _LIST, _PICKLE = range(4)
_FLAT_FORMS: dict[type, int] = {tuple: _TUPLE, list: _LIST}
_MOST_FLAT_ITEMS = 32  # beyond this, pickle's C loop is the faster one
_Tensor = torch.Tensor


class Encoded:
    """A value, captured. `tensors` and `references` are the sender's own objects."""

    __slots__ = ("buffers", "content", "references", "tensors")

    def __init__(
        self, value: Any, allocate: Allocate, device_map: DeviceMap | None = None
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.references: list[Reference] = []
        self.buffers: Sequence[memoryview] = ()
        form = _FLAT_FORMS.get(type(value), _ITEM)
        body: Any = self._flatten(value if form else (value,))
        if body is not None and not self.tensors:
            self.content: tuple[Any, ...] = (form, body, ())
            return
        writer = TensorWriter(allocate, device_map)
        try:
            if body is None:
                form, body = _PICKLE, self._pickle(value, writer)
            self.content = (form, body, [writer.describe(t) for t in self.tensors])
        except RpcError:
            raise
        except Exception as error:
            raise SerializationError(
                f"cannot serialize the value: {type(error).__name__}: {error}"
            ) from error
        self.buffers = writer.buffers

    def _flatten(self, items: Sequence[Any]) -> list[Any] | None:
        if len(items) > _MOST_FLAT_ITEMS:
            return None
        body: list[Any] = []
        for item in items:
            kind = type(item)
            if kind is _Tensor:
                body.append((_index_in(self.tensors, item),))
            elif (
                item is None
                or kind is float
                or kind is bool
                or (kind is int and -(2**63) <= item < 2**63)
                or (kind is str and len(item) <= INLINE_BYTES and item.isascii())
            ):
                body.append(item)
            elif isinstance(item, Reference):
                body.append((~_index_in(self.references, item),))
            else:
                return None
        return body

    def _pickle(self, value: Any, writer: TensorWriter) -> tuple[Any, ...]:
        out_of_band = []

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            with buffer.raw() as data:
                if len(data) <= INLINE_BYTES:
                    return True
                out_of_band.append(writer.keep(data))
            return False

        file = io.BytesIO()
        pickler = pickling.MessagePickler(file, stays_in_band)
        pickler.dump(value)
        self.tensors, self.references = pickler.tensors, pickler.references
        with file.getbuffer() as data:
            return writer.keep(data), out_of_band


def _index_in(table: list[Any], item: Any) -> int:
    for index, known in enumerate(table):
        if known is item:
            return index
    table.append(item)
    return len(table) - 1


class Payload:
    """A value as it arrived. Loading it can run user code, so readers never do."""

    __slots__ = ("_buffers", "_content", "_references", "_sender", "_trusted", "size")

    def __init__(
        self,
        content: Sequence[Any],
        buffers: Sequence[memoryview],
        references: Sequence[Reference],
        size: int,
        trusted: bool,
        sender: Any = None,  # its `reject` hears of a tensor that no worker would send
    ) -> None:
        self._content = content
        self._buffers = buffers
        self._references = references
        self._trusted = trusted
        self._sender = sender
        self.size = size  # of the whole message, in bytes

    def tensors(self, device_map: DeviceMap | None = None) -> list[torch.Tensor]:
        try:
            return [read_tensor(d, self._buffers, device_map) for d in self._content[2]]
        except RpcError as error:
            if self._sender is not None:
                self._sender.reject(error)
            raise
        except Exception as error:
            raise SerializationError(f"cannot rebuild a tensor: {error}") from error

    def load(self, tensors: Sequence[torch.Tensor] | None = None) -> Any:
        """Build the value, around `tensors` if those were taken out first."""
        form, body, descriptions = self._content
        if tensors is None:
            tensors = self.tensors() if descriptions else ()
        if form == _PICKLE:
            return self._unpickle(body[0], body[1], tensors)
        references = self._references
        if tensors or references:
            body = [
                (
                    item
                    if type(item) is not tuple
                    else tensors[item[0]] if item[0] >= 0 else references[~item[0]]
                )
                for item in body
            ]
        if form == _ITEM:
            return body[0]
        return tuple(body) if form == _TUPLE else list(body)

    def _unpickle(
        self,
        data: bytes | int,
        out_of_band: Sequence[int],
        tensors: Sequence[torch.Tensor],
    ) -> Any:
        buffers = self._buffers
        try:
            return pickling.loads(
                buffers[data] if isinstance(data, int) else data,
                [buffers[index] for index in out_of_band],
                tensors,
                self._references,
                self._trusted,
            )
        except RpcError:
            raise
        except Exception as error:
            raise SerializationError(
                f"cannot deserialize the value: {type(error).__name__}: {error}"
            ) from error
