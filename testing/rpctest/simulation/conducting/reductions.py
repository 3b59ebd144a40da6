"""Reduces the members' inputs, once for all of them."""

import ctypes
from collections.abc import Sequence

_TORCH_FUNCTIONS = {
    "SUM": "add",
    "AVG": "add",
    "PRODUCT": "mul",
    "MIN": "minimum",
    "MAX": "maximum",
    "BAND": "bitwise_and",
    "BOR": "bitwise_or",
    "BXOR": "bitwise_xor",
}
REDUCTIONS = _TORCH_FUNCTIONS.keys()


def reduce(
    reduction: str, dtypes: Sequence[str], shares: Sequence[Sequence[bytes]]
) -> list[bytes]:
    """Each share is one member's pieces. They are taken in order, in their dtype."""
    by_piece = zip(dtypes, zip(*shares, strict=True), strict=False)
    return [_reduce_piece(reduction, dtype, pieces) for dtype, pieces in by_piece]


def _reduce_piece(reduction: str, dtype: str, pieces: Sequence[bytes]) -> bytes:
    import torch

    if not pieces[0]:
        return b""
    kind, combine = getattr(torch, dtype), getattr(torch, _TORCH_FUNCTIONS[reduction])
    total, *others = (torch.frombuffer(bytearray(p), dtype=kind) for p in pieces)
    for other in others:
        combine(total, other, out=total)
    if reduction == "AVG":
        rounding = None if total.is_floating_point() else "trunc"
        total.div_(len(pieces), rounding_mode=rounding)
    return ctypes.string_at(total.data_ptr(), total.nbytes)
