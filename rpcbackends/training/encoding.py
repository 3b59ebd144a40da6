"""State as JSON and named tensors, so that reading it back never unpickles.

None, bools, integers, finite floats, strings and lists are themselves. Any other value
is an object whose first key is a tag, and whose content is encoded in the same way:

- `tensor`: its name in the safetensors file. Tied weights share a name.
- `copy`: a tensor that equals this one, but shares no memory with it.
- `bits`: [a tensor of integers of the same width, a dtype that safetensors lacks].
- `complex`: a real tensor, with a last dimension of 2.
- `sparse`: [indices, values, shape, whether it is coalesced] of a COO tensor.
- `local_shard`: [a DTensor's local tensor, the shape of the whole, the offset].
- `uninitialized`: null, for a lazy module's parameter.
- `array`, `numpy_scalar`: a tensor with the same contents.
- `npy`: [the bytes of a .npy file as a tensor, whether it is an array and no scalar].
- `dict`, `counter`: a list of [key, value]. A second key, `metadata`, may hold the
  `_metadata` of a module's state dict.
- `tuple`, `set`, `frozenset`: a list of the items.
- `deque`: [a list of the items, the maximum length].
- `float`: "nan", "inf" or "-inf".
- `complex_number`: [the real part, the imaginary part].
- `bytes`: base64 text.
- `dtype`, `device`: torch's name for it, such as "float32" or "cuda:0".
"""

import base64
import io
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import UninitializedParameter, is_lazy

from rpcbackends._torch import sparse_indices, sparse_values
from rpcbackends._wire.dense import dtype_name
from rpcbackends.training.errors import CheckpointError
from rpcbackends.training.tensor_file import (
    Tensors,
    as_integers,
    is_native,
)

_AS_IN_JSON = {type(None), bool, int, str}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_WORTH_COMPARING = 1024  # bytes
_SAMPLES = 64


class LocalShard(NamedTuple):
    """One rank's part of a DTensor."""

    tensor: torch.Tensor
    shape: list[int]  # of the whole
    offset: list[int]


def encode(value: Any, name: str) -> tuple[Any, Tensors]:
    """Return JSON data and its tensors, or raise an error that names the culprit."""
    encoder = Encoder()
    return encoder.encode(value, name), encoder.tensors


class Encoder:
    """Gathers the tensors in `tensors`, under their paths, without copying them."""

    def __init__(self) -> None:
        self.tensors: Tensors = {}
        self._by_memory: dict[Any, str] = {}
        self._by_sample: dict[Any, list[str]] = {}

    def encode(self, value: Any, name: str) -> Any:
        """Return JSON data."""
        if type(value) in _AS_IN_JSON:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, name)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return self._array(value, name)
        if type(value) is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if type(value) is complex:
            return {"complex_number": self.encode([value.real, value.imag], name)}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, torch.dtype):
            return {"dtype": dtype_name(value)}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, list):
            return [self.encode(item, f"{name}/{i}") for i, item in enumerate(value)]
        if isinstance(value, LocalShard):
            return {"local_shard": self.encode(list(value), name)}
        if isinstance(value, deque):
            return {"deque": [self.encode(list(value), name), value.maxlen]}
        for tag, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                return {tag: self.encode(list(value), name)}
        if isinstance(value, Mapping):
            return self._mapping(value, name)
        raise CheckpointError(
            f"Cannot save {name!r}: a {type(value).__name__} would need pickle. A "
            "state holds tensors, arrays, numbers, strings, bytes, and containers of "
            "those"
        )

    def _mapping(self, value: Mapping[Any, Any], name: str) -> Any:
        pairs = [
            [self.encode(key, name), self.encode(item, f"{name}/{key}")]
            for key, item in value.items()
        ]
        encoded = {"counter" if isinstance(value, Counter) else "dict": pairs}
        # A module's state dict keeps the versions of its parts there.
        if hasattr(value, "_metadata"):
            encoded["metadata"] = self.encode(value._metadata, name)
        return encoded

    def _array(self, value: Any, name: str) -> Any:
        if isinstance(value, np.ma.MaskedArray):
            raise CheckpointError(f"Cannot save {name!r}: its mask would be lost")
        is_array = isinstance(value, np.ndarray)
        # The codes of the dtypes that torch has too.
        if value.dtype.char in "?bBhHiIlLefdFD" and value.dtype.isnative:
            shared = np.require(
                value, requirements=["C", "W", "A", "E"]
            )  # or else a copy
            tensor = self._tensor(torch.from_numpy(shared), name)
            return {"array" if is_array else "numpy_scalar": tensor}
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        data = torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)
        return {"npy": [self._tensor(data, name), is_array]}

    def _tensor(self, tensor: torch.Tensor, name: str) -> Any:
        if is_lazy(tensor):
            return {"uninitialized": None}
        if kind := unsavable_kind(tensor):
            raise CheckpointError(
                f"Cannot save {name!r}: it is {kind}, and only dense and COO tensors "
                "can be"
            )
        tensor = tensor.detach()
        if tensor.is_sparse:
            indices, values = sparse_indices(tensor), sparse_values(tensor)
            parts = [indices, values, [*tensor.shape], tensor.is_coalesced()]
            try:
                _sparse(parts)
            except RuntimeError as error:
                raise CheckpointError(
                    f"Cannot save {name!r}: it would not load again ({error})"
                ) from error
            return {"sparse": self.encode(parts, name)}
        tensor = tensor.resolve_conj().resolve_neg()
        if tensor.dtype in (torch.complex64, torch.complex128):
            return {"complex": self._stored(torch.view_as_real(tensor), name)}
        if not is_native(tensor.dtype):
            bits = self._stored(as_integers(tensor), name)
            return {"bits": [bits, dtype_name(tensor.dtype)]}
        return self._stored(tensor, name)

    def _stored(self, tensor: torch.Tensor, name: str) -> Any:
        form = tensor.device, tensor.dtype, tensor.shape
        memory = form, tensor.data_ptr(), tensor.stride()
        if tensor.numel() and memory in self._by_memory:
            return {"tensor": self._by_memory[memory]}
        # Tied weights that were fetched from another worker are merely equal.
        equals = []
        if tensor.nbytes >= _WORTH_COMPARING:
            bits = as_integers(tensor)
            step = tensor.numel() // _SAMPLES
            at = torch.arange(_SAMPLES, device=tensor.device) * step
            sample = bits.take(at).tolist()
            equals = self._by_sample.setdefault((form, *sample), [])
            for other in equals[-_SAMPLES:]:
                if torch.equal(bits, as_integers(self.tensors[other])):
                    return {"copy": {"tensor": other}}
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        self._by_memory[memory] = name
        equals.append(name)
        return {"tensor": name}


def unsavable_kind(tensor: torch.Tensor) -> str | None:
    # Such a subclass keeps its values elsewhere.
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}"
    if tensor.layout not in (torch.strided, torch.sparse_coo):
        return f"in the layout {tensor.layout}"
    if tensor.is_quantized:
        return "a quantized tensor"
    if tensor.is_meta:
        return "a meta tensor"
    return "a nested tensor" if tensor.is_nested else None


def decode(data: Any, tensors: Tensors) -> Any:
    if isinstance(data, list):
        return [decode(item, tensors) for item in data]
    if not isinstance(data, dict):
        return data
    tag, content = next(iter(data.items()))
    if tag == "tensor":
        return tensors[content]
    value = _DECODERS[tag](decode(content, tensors))
    if "metadata" in data:
        value = OrderedDict(value)
        value._metadata = decode(data["metadata"], tensors)  # type: ignore[attr-defined]
    return value


def _sparse(parts: list[Any]) -> torch.Tensor:
    *contents, coalesced = parts
    return torch.sparse_coo_tensor(
        *contents, is_coalesced=coalesced, check_invariants=True
    )


def _npy(parts: list[Any]) -> Any:
    data, is_array = parts
    array = np.load(io.BytesIO(data.numpy()), allow_pickle=False)
    return array if is_array else array[()]


_DECODERS: dict[str, Any] = {
    **_COLLECTIONS,
    "array": lambda tensor: tensor.numpy(),
    "bits": lambda parts: parts[0].view(getattr(torch, parts[1])),
    "bytes": base64.b64decode,
    "complex": torch.view_as_complex,
    "complex_number": lambda parts: complex(*parts),
    "copy": torch.clone,
    "counter": lambda pairs: Counter(dict(pairs)),
    "deque": lambda parts: deque(*parts),
    "device": torch.device,
    "dict": dict,
    "dtype": lambda name: getattr(torch, name),
    "float": float,
    "local_shard": lambda parts: LocalShard(*parts),
    "npy": _npy,
    "numpy_scalar": lambda tensor: tensor.numpy()[()],
    "sparse": _sparse,
    "uninitialized": lambda _: UninitializedParameter(),
}
