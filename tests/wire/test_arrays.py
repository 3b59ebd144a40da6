import numpy
import pytest
import torch

from rpcbackends._wire.values import Encoded, Payload


def copied(value):
    encoded = Encoded(value, lambda size: memoryview(bytearray(size)))
    return Payload(encoded.content, encoded.buffers, (), 0, True).load()


@pytest.mark.parametrize("rows", [4, 4000])
@pytest.mark.parametrize("dtype", ["u1", "f8", ">i4", "m8[s]"])
@pytest.mark.parametrize("index", numpy.s_[:, 1:3, ::-1, (1, 2, ...), (..., 1)])
def test_arrays_that_overlap_still_do(rows, dtype, index):
    whole = numpy.arange(3 * rows).reshape(rows, 3).astype(dtype)
    part, other = copied([whole[index], whole])
    numpy.testing.assert_array_equal(part, whole[index], strict=True)
    other += numpy.ones_like(other)
    numpy.testing.assert_array_equal(part, other[index], strict=True)


def test_only_the_arrays_that_overlap_do_among_many():
    rows, own = numpy.zeros((4, 3)), [numpy.zeros(3) for _ in range(3)]
    *apart, last, backwards = copied([*own, *rows[:2], rows[3], rows[:1:-1, ::-1]])
    last += [1, 2, 3]
    assert backwards.tolist() == [[3, 2, 1], [0, 0, 0]]
    assert not any(array.any() for array in apart)


def test_an_array_and_its_tensor_still_overlap():
    tensor, array = torch.zeros(4), numpy.zeros(4)
    for pair in (tensor, tensor.numpy()[:2]), (array, torch.from_numpy(array)[:2]):
        whole, part = copied(pair)
        whole += 1
        assert part.tolist() == [1, 1]


def test_a_tensor_keeps_its_attributes():
    x = torch.ones(2)
    x.scale, x.itself = torch.tensor(0.5), x
    for found in copied(x), copied([x])[0], copied({"x": x})["x"]:
        assert found.scale == 0.5 and found.itself is found
