"""State as JSON and named tensors, so that reading it back never unpickles.

Scalars and lists are themselves. Any other value is an object whose first key is a tag.
"""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rpcbackends.training.errors import CheckpointError

Tensors = dict[str, torch.Tensor]


def encode(value: Any, tensors: Tensors, name: str) -> Any:
    """Return JSON data, and add the tensors to `tensors` under their paths."""
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value.detach(), tensors, name)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tag = "array" if isinstance(value, np.ndarray) else "numpy_scalar"
        return {tag: encode(torch.from_numpy(np.array(value)), tensors, name)}
    if type(value) is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, list | tuple | set):
        items = [encode(v, tensors, f"{name}/{i}") for i, v in enumerate(value)]
        if isinstance(value, list):
            return items
        return {"tuple" if isinstance(value, tuple) else "set": items}
    if isinstance(value, Mapping):
        pairs = [
            [encode(key, tensors, name), encode(item, tensors, f"{name}/{key}")]
            for key, item in value.items()
        ]
        encoded = {"counter" if isinstance(value, Counter) else "dict": pairs}
        # A module's state dict keeps the versions of its parts there.
        if hasattr(value, "_metadata"):
            encoded["metadata"] = encode(value._metadata, tensors, name)
        return encoded
    raise CheckpointError(
        f"Cannot save {name!r}: a {type(value).__name__} would need pickle. A state "
        "holds tensors, arrays, numbers, strings, bytes, and containers of those"
    )


def _encode_tensor(tensor: torch.Tensor, tensors: Tensors, name: str) -> Any:
    if tensor.is_sparse:
        parts = [tensor._indices(), tensor._values(), [*tensor.shape]]
        return {"sparse": encode([*parts, tensor.is_coalesced()], tensors, name)}
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        raise CheckpointError(
            f"Cannot save {name!r}: only dense and COO tensors can be"
        )
    if tensor.is_complex():
        real = torch.view_as_real(tensor.resolve_conj())
        return {"complex": encode(real, tensors, name)}
    while name in tensors:
        name += "'"
    # safetensors refuses tensors that share memory, as tied weights do.
    tensors[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
    return {"tensor": name}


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


_DECODERS: dict[str, Any] = {
    "array": lambda tensor: tensor.numpy(),
    "bytes": base64.b64decode,
    "complex": torch.view_as_complex,
    "counter": lambda pairs: Counter(dict(pairs)),
    "dict": dict,
    "float": float,
    "numpy_scalar": lambda tensor: tensor.numpy()[()],
    "set": set,
    "sparse": _sparse,
    "tuple": tuple,
}
