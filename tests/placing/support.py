import os
import random

import torch

from rpcbackends import rpc
from rpcbackends.nn import place, placed_on

# `make differential` sets it to "all".
IS_EXHAUSTIVE = os.environ.get("TESTS_PLACING") == "all"


def sample(items, count):
    """Return all of them, or in CI the same few each time."""
    items = list(items)
    return items if IS_EXHAUSTIVE else random.Random(0).sample(items, count)


def put(tensor, worker):
    """Return a copy of a tensor on a worker."""
    holder = torch.nn.Module()
    holder.register_buffer("tensor", tensor.detach())
    placed = place(holder, {"": worker}).tensor
    assert placed_on(placed) == f"{worker}/cpu"
    return placed.requires_grad_(tensor.requires_grad)


def fetched(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.cpu(), tree)


def assert_same(found, expected, **options):
    torch.testing.assert_close(fetched(found), expected, equal_nan=True, **options)


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def traffic():
    """Return the bytes that this process has sent and received."""
    return sum(peer.bytes_sent + peer.bytes_received for peer in rpc.metrics().peers)
