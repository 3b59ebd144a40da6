"""Digests of weights, cheap enough to take after every step."""

import hashlib

import torch

from rpcbackends._wire.dense import dense_bytes

# A prime, so that the rows of a weight do not line up with those that are summed.
_WIDTH = 1021


def checksum(tensor: torch.Tensor) -> bytes:
    """Hash the sums of the rows and columns of its bits, taken on its own device."""
    digest = hashlib.sha256(repr((tensor.dtype, tensor.shape)).encode())
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    parts = [flat]
    if (rows := flat.nbytes // (4 * _WIDTH)) and not flat.is_quantized:
        data = (flat.clone() if flat.data_ptr() % 4 else flat).view(torch.uint8)
        whole, rest = data.tensor_split([rows * 4 * _WIDTH])
        table = whole.view(torch.int32).view(rows, _WIDTH)
        parts = [table.sum(0, dtype=torch.int32), table.sum(1, dtype=torch.int32), rest]
    for part in parts:
        digest.update(dense_bytes(part.cpu()))
    return digest.digest()
