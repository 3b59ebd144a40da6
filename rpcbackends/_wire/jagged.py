"""Jagged tensors, which torch combines only if they have the very same offsets object.

So each offsets tensor gets a name that travels with it. A worker that already has an
equal tensor of that name uses it again: in one call, a later one, or a result.
"""

import threading
import uuid
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rpcbackends._scheduling.signals import shielded
from rpcbackends._torch import ragged_dimension

_lock = threading.RLock()
_names = WeakIdKeyDictionary()
_named: weakref.WeakValueDictionary[bytes, torch.Tensor] = weakref.WeakValueDictionary()


@shielded
def name_of(rows: torch.Tensor) -> bytes:
    with _lock:
        if (name := _names.get(rows)) is None:
            name = _names[rows] = uuid.uuid4().bytes
            _named[name] = rows
        return name


@shielded
def intern(name: bytes, rows: torch.Tensor) -> torch.Tensor:
    """Return the tensor to use for offsets or lengths that have just arrived."""
    with _lock:
        known = _named.get(name)
        if (
            known is not None
            and (known.device, known.dtype) == (rows.device, rows.dtype)
            and (rows.is_inference() or not known.is_inference())
            and torch.equal(known, rows)
        ):
            return known
        _named[name], _names[rows] = rows, name
        return rows


def shown_values(jagged: Any) -> torch.Tensor:
    """Return the values, with zeros where they belong to no row."""
    values, offsets, lengths = jagged.values(), jagged.offsets(), jagged.lengths()
    dim = ragged_dimension(jagged) - 1
    total = values.shape[dim]
    if lengths is None and offsets[0] == 0 and offsets[-1] == total:
        return values
    starts = offsets[:-1]
    ends = offsets[1:] if lengths is None else starts + lengths
    begun, ended = (torch.bincount(at, minlength=total + 1) for at in (starts, ends))
    hidden = (begun - ended).cumsum(0)[:total] == 0
    return values.index_fill(dim, hidden.nonzero().flatten(), 0)
