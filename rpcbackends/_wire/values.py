"""Python values as the content of a message: `(form, body, tensor descriptions)`.

Scalars, tensors and RRefs, alone or in one flat tuple or list, need no pickle: the
body holds each scalar itself, `(i,)` for tensor i and `(~i,)` for RRef i.
"""

import functools
import io
import pickle
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from rpcbackends import _torch
from rpcbackends._warnings import refuse_natively
from rpcbackends._wire import arrays, pickling
from rpcbackends._wire.bundles import BUNDLE
from rpcbackends._wire.copying import PendingCopies
from rpcbackends._wire.descriptions import COMPUTED, PICKLED, DeviceMap
from rpcbackends._wire.names import Reference
from rpcbackends._wire.tensor_reader import read_bundle, read_tensor
from rpcbackends._wire.tensor_writer import INLINE_BYTES, Allocate, TensorWriter
from rpcbackends.errors import RpcError, SerializationError

_ITEM, _TUPLE, _LIST, _PICKLE = range(4)
_FLAT_FORMS: dict[type, int] = {tuple: _TUPLE, list: _LIST}
_MOST_FLAT_ITEMS = 32  # beyond this, pickle's C loop is the faster one
_Tensor = torch.Tensor


class Encoded:
    """A value as it was at the call, ready to send: later changes to it do not travel.

    `content` is plain data for the message's header, and refers to `buffers` by index.
    `tensors` and `references` are the sender's own objects, for autograd and the
    ledger.
    """

    __slots__ = ("buffers", "content", "references", "tensors")

    def __init__(
        self,
        value: Any,
        allocate: Allocate,
        device_map: DeviceMap | None = None,
        pending: PendingCopies | None = None,
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.references: list[Reference] = []
        self.buffers: Sequence[memoryview] = ()
        form = _FLAT_FORMS.get(type(value), _ITEM)
        body: Any = self._flatten(value if form else (value,))
        if body is not None and not self.tensors:
            self.content: tuple[Any, ...] = (form, body, ())
            return
        writer = TensorWriter(allocate, device_map, pending)
        try:
            if body is None:
                self.references = []
                form, (body, self.tensors) = _PICKLE, self._pickle(value, writer)
            tensors = self.tensors
            if tensors and _torch.in_transform():
                _refuse_transformed(tensors)
            described = writer.describe_all(tensors, self._pickle_tensor)
            self.content = (form, body, described)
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
            if kind is _Tensor and not item.__dict__:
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

    def _pickle_tensor(
        self, tensor: torch.Tensor, writer: TensorWriter
    ) -> tuple[Any, ...]:
        body, inner = self._pickle(tensor, writer, tensor)
        return body, writer.describe_all(inner, self._pickle_tensor)

    def _pickle(
        self,
        value: Any,
        writer: TensorWriter,
        root_tensor: torch.Tensor | None = None,
        overlapping: Collection[arrays.Extent] = (),
    ) -> tuple[Any, list[torch.Tensor]]:
        large: list[memoryview] = []

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            if len(data := buffer.raw()) <= INLINE_BYTES:
                return True
            large.append(data)
            return False

        file, known = io.BytesIO(), len(self.references)
        pickler = pickling.MessagePickler(file, stays_in_band)
        pickler.references, pickler.root_tensor = self.references, root_tensor
        pickler.overlapping = overlapping
        pickler.dump(value)
        if pickler.arrays and not overlapping:
            # That an array overlaps a later one is known only now, and is rare.
            overlapping = arrays.find_overlapping(pickler.arrays, pickler.tensors)
            if overlapping:
                del self.references[known:]
                return self._pickle(value, writer, root_tensor, overlapping)
        out_of_band = list(map(writer.add_bytes, large))
        with file.getbuffer() as data:
            return (writer.add_bytes(data), out_of_band), pickler.tensors


def _refuse_transformed(tensors: list[torch.Tensor]) -> None:
    """Raise for a tensor of torch.func or forward AD, whose extras cannot travel."""
    for tensor in tensors:
        if _torch.is_transformed(tensor):
            raise SerializationError(
                "a tensor inside a torch.func transform (vmap, grad, jvp) cannot cross "
                "a call. Apply the transform on the callee"
            )
        may_be_dual = tensor.is_floating_point() or tensor.is_complex()
        if may_be_dual and unpack_dual(tensor).tangent is not None:
            raise SerializationError(
                "a dual tensor of forward-mode AD cannot cross a call. Send its "
                "primal and its tangent, from unpack_dual"
            )


def _index_in(table: list[Any], item: Any) -> int:
    for index, known in enumerate(table):
        if known is item:
            return index
    table.append(item)
    return len(table) - 1


class Payload:
    """A value as it arrived, yet to be built.

    Building it can run user code, so a connection's reader never does: the thread that
    runs the call, or that takes the result, calls `load`.
    """

    __slots__ = ("_buffers", "_content", "_references", "_sender", "_trusted", "size")

    def __init__(
        self,
        content: Sequence[Any],
        buffers: Sequence[memoryview],
        references: Sequence[Reference],
        size: int,
        trusted: bool,
        sender: Any = None,  # the peer, to `reject` if a tensor is malformed
    ) -> None:
        self._content = content
        self._buffers = buffers
        self._references = references
        self._trusted = trusted
        self._sender = sender
        self.size = size  # of the whole message, in bytes

    def tensors(self, device_map: DeviceMap | None = None) -> list[torch.Tensor]:
        return self._read(self._content[2], device_map)

    def scalar(self) -> Sequence[Any]:
        """Return `[value]` if the value is one scalar, and otherwise nothing."""
        form, body, descriptions = self._content
        return () if form != _ITEM or descriptions or self._references else body

    def load_result(
        self, function: str, worker: str, tensors: Sequence[torch.Tensor] | None = None
    ) -> Any:
        """Like `load`, but fail a backward pass that ends at an unrecorded result."""
        descriptions = self._content[2]
        if not descriptions:
            return self.load(())
        if tensors is None:
            tensors = self._read(descriptions, None)
        for tensor, description in zip(tensors, descriptions, strict=True):
            is_computed = description[2] == COMPUTED and torch.is_tensor(tensor)
            if is_computed and tensor.is_leaf and tensor.requires_grad:
                hook = functools.partial(_refuse_cut_graph, function, worker)
                tensor.register_hook(torch.utils.hooks.unserializable_hook(hook))
        return self.load(tensors)

    def _read(
        self, descriptions: Sequence[Any], device_map: DeviceMap | None
    ) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = []
        bundles: dict[int, Iterator[torch.Tensor]] = {}  # by their first places
        for description in descriptions:
            try:
                if description[0] == BUNDLE:
                    if type(first := description[3]) is not int:
                        pieces = read_bundle(first, self._buffers, device_map)
                        bundles[first := len(tensors)] = pieces
                    tensor = next(bundles[first])
                    if description[2]:
                        tensor.requires_grad_()
                elif description[0] == PICKLED:
                    tensor = self._read_pickled(description, device_map)
                else:
                    tensor = read_tensor(
                        description, self._buffers, device_map, tensors
                    )
            except RpcError as error:
                # A class that this worker lacks is no fault of the sender's.
                if self._sender is not None and description[0] != PICKLED:
                    self._sender.reject(error)
                raise
            except Exception as error:
                raise SerializationError(f"cannot rebuild a tensor: {error}") from error
            tensors.append(tensor)
        return tensors

    def _read_pickled(self, description: Any, device_map: DeviceMap | None) -> Any:
        *_, (data, out_of_band), inner = description
        return self._unpickle(data, out_of_band, self._read(inner, device_map))

    def load(self, tensors: Sequence[torch.Tensor] | None = None) -> Any:
        """Build the value. Pass `tensors` if they have been read already."""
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


def _refuse_cut_graph(
    function: str, worker: str, gradient: torch.Tensor | None
) -> None:
    if gradient is not None:
        refuse_natively(
            f"This backward pass ends at a result of {function} on {worker}, and that "
            "call was not recorded, so nothing before it gets a gradient. Make it "
            "inside autograd.context(), on the thread that opened it, and use "
            "autograd.backward. If this is meant, use the result's "
            "detach().requires_grad_()"
        )
