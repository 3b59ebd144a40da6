"""Seeded values of every dtype, layout, stride, subclass and way of sharing memory.

Each must behave after the codec as it does before it.
"""

import math
import os
import random

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from rpcbackends._wire.buffers import pool
from rpcbackends._wire.values import Encoded
from tests.wire.test_values import arrive, round_trip

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SEEDS = range(int(os.environ.get("TESTS_VALUES", 400)))
DTYPES = [
    getattr(torch, name)
    for name in [
        "uint8",
        "int16",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
    ]
]


class Tagged(torch.Tensor):
    pass


class NoDecay(torch.nn.Parameter):
    pass


def for_each_seed(check):
    for seed in SEEDS:
        torch.manual_seed(seed)
        try:
            check(random.Random(seed))
        except Exception as error:
            error.add_note(f"The seed is {seed}")
            raise


def random_base(rng):
    shape = [rng.choice([1, 2, 3, 4, 6, 24]) for _ in range(rng.randint(1, 3))]
    dtype = rng.choice(DTYPES)
    # No byte is zero, so a zero on arrival is a byte that did not travel.
    data = torch.randint(1, 60, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8)
    return data.view(dtype).view(shape)


def random_view(rng, tensor):
    for _ in range(rng.randint(0, 3)):
        if not tensor.dim():
            break
        dim = rng.randrange(tensor.dim())
        size = tensor.shape[dim]
        match rng.choice(
            [
                "swap",
                "slice",
                "slice",
                "row",
                "expand",
                "unfold",
                "conj",
                "imag",
                "bytes",
            ]
        ):
            case "swap":
                tensor = tensor.transpose(dim, 0)
            case "slice":
                cut = slice(
                    rng.randint(0, 2), rng.choice([None, -1]), rng.randint(1, 3)
                )
                tensor = tensor[(slice(None),) * dim + (cut,)]
            case "row" if size:
                tensor = tensor.select(dim, rng.randrange(size))
            case "expand":
                tensor = tensor.expand(2, *tensor.shape)
            case "unfold" if size:
                tensor = tensor.unfold(dim, rng.randint(1, size), rng.randint(1, 2))
            case "conj":
                tensor = tensor.conj()
            case "imag" if tensor.is_complex():
                tensor = tensor.imag
            case "bytes" if tensor.stride(-1) == 1:
                if not (tensor.is_conj() or tensor.is_neg()):
                    tensor = tensor.view(torch.uint8)
    return tensor.detach()


def dress(rng, tensor):
    trains = (tensor.is_floating_point() or tensor.is_complex()) and rng.random() < 0.5
    kind = rng.choice([torch.Tensor] * 3 + [Tagged, NoDecay, torch.nn.Parameter])
    dressed = torch.Tensor._make_subclass(kind, tensor, trains)
    if kind is not torch.Tensor:
        dressed.label = rng.random()
    return dressed


def plain(tensor):
    return tensor.detach().as_subclass(torch.Tensor)


def addresses(tensor):
    """The address of every byte that a tensor shows."""
    found = torch.arange(tensor.itemsize) + plain(tensor).data_ptr()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        found = (
            torch.arange(size)[:, None] * stride * tensor.itemsize + found
        ).unique()
    return set(found.tolist())


def whole_storage(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(plain(tensor).untyped_storage())


def check_views(rng):
    bases = [random_base(rng) for _ in range(rng.randint(1, 2))]
    count = rng.choice([1, 2, 2, 3, 4, 20])
    sent = [dress(rng, random_view(rng, rng.choice(bases))) for _ in range(count)]
    encoded = Encoded(sent, pool.allocate)
    arrived = arrive(encoded.content, encoded.buffers)
    for before, after in zip(sent, arrived, strict=True):
        for describe in type, vars, lambda t: (t.dtype, t.requires_grad, t.is_leaf):
            assert describe(after) == describe(before)
        assert torch.equal(plain(after), plain(before))
        assert after.is_contiguous() == before.is_contiguous()
        own, original = whole_storage(after), whole_storage(before)
        assert len(own) <= 2 * len(original)  # gaps are made anew, a little wider
    here, there = list(map(addresses, sent)), list(map(addresses, arrived))
    for first in range(count):
        for second in range(first):
            shared = len(here[first] & here[second])
            assert len(there[first] & there[second]) == shared
    shown = set().union(*there)
    for storage in map(whole_storage, arrived):
        filled = storage.nonzero().flatten() + storage.data_ptr()
        assert set(filled.tolist()) <= shown


def test_views_keep_their_values_and_what_they_share_and_hide_the_rest():
    for_each_seed(check_views)


def random_jagged(rng):
    lengths = torch.tensor([rng.randint(0, 4) for _ in range(rng.randint(1, 4))])
    gaps = rng.choice([0, 0, 2])
    offsets = torch.cat([lengths[:0], torch.tensor([0]), (lengths + gaps).cumsum(0)])
    values = torch.rand(int(offsets[-1]), 2, 3) + 1
    tensor = torch.nested.nested_tensor_from_jagged(
        values, offsets, lengths if gaps else None
    )
    return tensor.transpose(1, 2) if rng.random() < 0.4 else tensor


def random_quantized(rng):
    values = torch.rand(*rng.choice([(3, 4), (3, 5), (2, 3, 2, 2), (1, 1)])) * 3
    dtype = rng.choice(
        [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]
    )
    is_packed = dtype in (torch.quint4x2, torch.quint2x4)
    if rng.random() < 0.5 or dtype is torch.quint2x4:
        tensor = torch.quantize_per_tensor(values, 0.5, 1, dtype)
        return tensor if is_packed else rng.choice([tensor, tensor[1:], tensor.mT])
    scales = torch.rand(len(values)) + 0.1
    as_floats = is_packed or (dtype is torch.quint8 and rng.random() < 0.5)
    zeros = torch.ones(len(values), dtype=torch.float if as_floats else torch.long)
    return torch.quantize_per_channel(values, scales, zeros, 0, dtype)


def random_sparse(rng):
    dense = torch.rand(4, 6).mul(3).floor().to(rng.choice([torch.float, torch.long]))
    return rng.choice(
        [
            dense.to_sparse,
            lambda: dense.to_sparse(1),
            lambda: dense.to_sparse().t(),
            lambda: dense.to_sparse() + dense.to_sparse().t().t(),
            dense.to_sparse_csr,
            lambda: dense.to_sparse_csr().t(),
            lambda: dense.to_sparse_bsr((2, 3)),
            lambda: dense.to_sparse_bsc((2, 2)),
            dense.float().to_mkldnn,
            lambda: torch.nested.nested_tensor([dense, dense[1:]]),
            lambda: TwoTensor(dense, dense + 1),
        ]
    )()


def contents(tensor):
    tensor = tensor.detach()
    if isinstance(tensor, TwoTensor):
        return tensor.a.tolist(), tensor.b.tolist()
    if tensor.is_nested:
        return [(row.shape, row.tolist()) for row in tensor.unbind()]
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return tensor.shape, dense.tolist()


def check_composite(rng):
    sent = rng.choice([random_jagged, random_quantized, random_sparse])(rng)
    if sent.is_floating_point() and rng.random() < 0.5:
        sent = sent.detach().requires_grad_()
    (arrived,) = rng.choice([lambda: round_trip([sent]), lambda: [round_trip(sent)]])()
    for name in "dtype", "layout", "requires_grad", "__class__":
        assert getattr(arrived, name) == getattr(sent, name)
    assert arrived.is_leaf and contents(arrived) == contents(sent)
    if sent.is_quantized:
        assert arrived.qscheme() == sent.qscheme()
    if sent.layout is torch.jagged:
        assert arrived.shape == sent.shape
        shown = sum(row.numel() for row in sent.detach().unbind())
        assert arrived.values().count_nonzero() == shown


def test_every_other_layout_keeps_its_contents():
    for_each_seed(check_composite)
