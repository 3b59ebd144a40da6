"""Many small tensors and arrays arrive as each would alone."""

import numpy
import pytest
import torch

from rpcbackends._wire.buffers import pool
from rpcbackends._wire.bundles import BUNDLE
from rpcbackends._wire.values import Encoded
from rpcbackends.errors import SerializationError
from tests.wire.test_values import arrive, round_trip


@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 5), (2000,)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64])
def test_each_has_its_value_and_a_storage_of_its_own(shape, dtype):
    sent = [torch.full(shape, n % 3).to(dtype) for n in range(40)]
    with torch.autocast("cpu"):
        encoded = Encoded(sent, pool.allocate)
        arrived = arrive(encoded.content, encoded.buffers)
    assert {description[0] for description in encoded.content[2]} == {BUNDLE}
    torch.testing.assert_close(arrived, sent, rtol=0, atol=0, check_stride=True)
    assert {t.untyped_storage().nbytes() for t in arrived} == {sent[0].nbytes}
    versions = [t._version for t in arrived[1:]]
    arrived[0].zero_()
    assert [t._version for t in arrived[1:]] == versions


@pytest.mark.parametrize("rows", [1, 500])
def test_parameters_and_tensors_of_unlike_shapes_share_a_bundle(rows):
    sent = [
        torch.rand(rows, 3),
        torch.rand(()),
        torch.rand(2, rows, 5).requires_grad_(),
    ]
    sent += [torch.nn.Parameter(torch.rand(rows), wanted) for wanted in (True, False)]
    encoded = Encoded(sent, pool.allocate)
    arrived = arrive(encoded.content, encoded.buffers)
    assert {description[0] for description in encoded.content[2]} == {BUNDLE}
    torch.testing.assert_close(arrived, sent, rtol=0, atol=0, check_stride=True)
    for found, tensor in zip(arrived, sent, strict=True):
        assert (type(found), found.requires_grad) == (
            type(tensor),
            tensor.requires_grad,
        )
        assert found.is_leaf and found.untyped_storage().nbytes() == tensor.nbytes


def test_unlike_and_tied_tensors_among_them_keep_their_traits():
    def plain(size):
        return [torch.rand(size) for _ in range(5)]

    tied, leaf = torch.rand(4), torch.rand(4, requires_grad=True)
    odd = [tied, tied[:], leaf, torch.rand(8)[::2], torch.rand(4).double()]
    odd += [torch.rand(4, dtype=torch.complex64).conj().imag]
    sent = [t for some in zip(plain(4), plain(2), odd[:5], strict=True) for t in some]
    arrived = round_trip(sent + odd[5:])
    torch.testing.assert_close(arrived, sent + odd[5:], rtol=0, atol=0)
    assert arrived[2].data_ptr() == arrived[5].data_ptr()
    assert [t.requires_grad for t in arrived].count(True) == arrived[8].requires_grad
    assert not arrived[11].is_contiguous()


@pytest.mark.parametrize(
    "parts",
    [
        [("uint8", [(1 << 40,), (1 - (1 << 40),)], b"x")],
        [("uint8", [(1 << 40, 1)], b"x")],
        [("uint8", [(-1, -1)], b"x")],
        [("uint8", [(1, 1)], b"x"), 0],
        [3],
    ],
)
def test_a_bundle_that_claims_more_than_it_holds_is_refused(parts):
    with pytest.raises(SerializationError):
        arrive((0, [(0,)], [(BUNDLE, None, False, part) for part in parts]), [])


@pytest.mark.parametrize("dtype", ["?", "u1", ">i4", "f2", "c16"])
@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 4)])
def test_a_small_array_arrives_equal_and_writable(dtype, shape):
    sent = numpy.arange(numpy.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    sent.flags.writeable = False
    first, second = round_trip([sent, sent])
    numpy.testing.assert_array_equal(first, sent, strict=True)
    assert first is second and first.flags.writeable and first.flags.aligned
