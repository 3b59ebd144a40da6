"""A transport may prepare for the size that it saw last. Any order must still work."""

import random

import pytest
import torch

from rpcbackends import rpc
from tests.group.support import BACKENDS, join, leave, starts_itself

SIZES = [10, 16_385, 49_152, 49_153, 100_000, 100_001]
SIZES += [1 << 20, 2 << 20, (2 << 20) + 1, 5 << 20]


def echo(value):
    return value


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_sizes_that_repeat_and_change(backend, cluster):
    join(backend)
    chance, peer = random.Random(cluster.rank), 1 - cluster.rank
    noise = torch.randint(256, (max(SIZES) + 100,), dtype=torch.uint8)
    for _ in range(60):
        sizes = chance.choices(SIZES, k=chance.randint(1, 3))
        for _ in range(2):
            values = [
                [noise[chance.randrange(100) :][:size] for size in sizes]
                for _ in range(chance.randint(1, 3))
            ]
            futures = [rpc.rpc_async(peer, echo, (value,)) for value in values]
            for value, future in zip(values, futures, strict=True):
                for sent, back in zip(value, future.wait(), strict=True):
                    assert torch.equal(sent, back)
    leave()
