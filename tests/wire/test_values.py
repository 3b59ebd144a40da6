"""Properties of the codec, through the same packing as a real message."""

import gc
import math

import msgpack
import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rpcbackends._wire.buffers import BufferPool, address_of, pool
from rpcbackends._wire.dense import DTYPES, dense_bytes
from rpcbackends._wire.values import Encoded, Payload
from rpcbackends.errors import SerializationError

settings.register_profile("codec", deadline=None, derandomize=True, max_examples=300)
CODEC = settings.get_profile("codec")

COMMON = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"


def arrive(content, buffers):
    content = msgpack.unpackb(msgpack.packb(content), use_list=False)
    return Payload(content, buffers, (), 0, trusted=False).load()


def round_trip(value):
    encoded = Encoded(value, pool.allocate)
    return arrive(encoded.content, encoded.buffers)


@st.composite
def views(draw):
    dtype = DTYPES[draw(st.sampled_from(COMMON.split()))]
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 7, 40]), max_size=4))
    tensor = (torch.arange(math.prod(shape)) % 101).reshape(shape).to(dtype)
    for _ in range(draw(st.integers(0, 4)) if shape else 0):
        dim = draw(st.integers(0, tensor.dim() - 1))
        match draw(st.sampled_from(["swap", "slice", "expand", "conj"])):
            case "swap":
                tensor = tensor.transpose(dim, 0)
            case "slice":
                cut = slice(draw(st.integers(0, 2)), None, draw(st.integers(1, 3)))
                tensor = tensor[(slice(None),) * dim + (cut,)]
            case "expand":
                wider = tensor.unsqueeze(dim)
                tensor = wider.expand(*wider.shape[:dim], 2, *wider.shape[dim + 1 :])
            case "conj":
                tensor = tensor.conj()
    return tensor


@CODEC
@given(views())
def test_any_view_arrives_equal_and_with_no_more_than_it_shows(tensor):
    encoded = Encoded(tensor, pool.allocate)
    arrived = arrive(encoded.content, encoded.buffers)
    assert arrived.dtype == tensor.dtype and torch.equal(arrived, tensor)
    assert arrived.is_contiguous() == tensor.is_contiguous()
    assert arrived._base is None
    sent = len(msgpack.packb(encoded.content)) + sum(map(len, encoded.buffers))
    assert sent <= tensor.nbytes + 100


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("count", [3, 50_000])
@pytest.mark.parametrize("name", sorted(n for n in DTYPES if not n.startswith("q")))
def test_every_dtype_keeps_its_bits(name, count):
    dtype = DTYPES[name]
    bits = torch.randint(2, (count * dtype.itemsize,), dtype=torch.uint8)
    arrived = round_trip(bits.view(dtype))
    assert arrived.dtype == dtype and dense_bytes(arrived) == dense_bytes(bits)


@pytest.mark.parametrize("count", [3, 50_000])
def test_autograds_zeros_without_memory_arrive_as_zeros(count):
    zeros = torch._efficientzerotensor(count)
    assert torch.equal(round_trip(zeros), torch.zeros(count))
    assert dense_bytes(zeros) == bytes(4 * count)


def test_a_view_keeps_its_arrangement_on_another_device():
    base, to_meta = torch.ones(4, 6), {torch.device("cpu"): torch.device("meta")}
    for view in base.t(), base[:, ::2], base[0].expand(5, 6):
        encoded = Encoded(view, pool.allocate, to_meta)
        arrived = arrive(encoded.content, encoded.buffers)
        assert arrived.is_meta and arrived.stride() == round_trip(view).stride()


scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters(), max_size=5)
    | st.binary(max_size=5)
)
plain = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=40)
    | st.lists(inner, max_size=4).map(tuple)
    | st.dictionaries(scalars, inner, max_size=3),
)


@CODEC
@given(plain)
def test_plain_data_keeps_its_values_and_types(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize("count", [4, 100_000])
def test_data_is_captured_and_aliases_are_kept(count):
    tensor, array = torch.ones(count), numpy.ones(count)
    for value in (tensor, tensor), [tensor, tensor, array]:
        encoded = Encoded(value, pool.allocate)
        tensor.zero_(), array.fill(0)
        first, second, *rest = arrive(encoded.content, encoded.buffers)
        assert first is second and first.sum() == count
        assert all(found.sum() == count and found.flags.writeable for found in rest)
        tensor.fill_(1), array.fill(1)


@CODEC
@given(
    st.sampled_from([*DTYPES, "nonsense"]),
    st.lists(st.integers(-3, 5) | st.just(2**40), max_size=3),
    st.binary(max_size=64),
)
def test_a_description_that_disagrees_with_its_data_is_refused(dtype, shape, data):
    content = (0, [(0,)], [("dense", None, False, (dtype, shape, None, data))])
    size = math.prod(shape) * DTYPES[dtype].itemsize if dtype in DTYPES else None
    if size != len(data) or any(length < 0 for length in shape):
        with pytest.raises(SerializationError):
            arrive(content, ())


def test_a_buffer_is_reused_only_after_its_last_tensor_is_gone():
    buffers, size = BufferPool(), 1 << 20
    buffer = buffers.allocate(size)
    address, part = (
        address_of(buffer),
        torch.frombuffer(buffer[8:], dtype=torch.uint8)[5:],
    )
    del buffer
    gc.collect()
    other = buffers.allocate(size)
    assert address_of(other) != address
    del part
    assert address_of(buffers.allocate(size)) == address


def test_sliding_windows_travel_as_their_series():
    series = torch.arange(1_000_000.0)
    windows = series[10:].unfold(0, 100_000, 1)  # 360 GB, if it were filled out
    arrived = round_trip(windows)
    assert arrived.untyped_storage().nbytes() == series[10:].nbytes
    assert arrived.shape == windows.shape and torch.equal(arrived[77], windows[77])


@pytest.mark.parametrize("count", [2, 40])
def test_columns_travel_without_the_rest_of_their_matrix(count):
    columns = list(torch.rand(100, 1000).unbind(1)[:count])
    encoded = Encoded(columns, pool.allocate)
    assert len(msgpack.packb(encoded.content)) < count * 600 and not encoded.buffers


@pytest.mark.parametrize(
    "sizes, apart",
    [([49_152], []), ([49_153], [49_153]), ([30_000, 30_001, 10], [30_001])],
)
def test_middling_tensors_are_inline_while_the_message_has_room(sizes, apart):
    value = [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]
    encoded = Encoded(value, pool.allocate)
    assert list(map(len, encoded.buffers)) == apart
    assert all(map(torch.equal, arrive(encoded.content, encoded.buffers), value))


def test_tied_weights_in_a_state_dict_travel_once_and_stay_tied():
    model = torch.nn.Sequential(torch.nn.Embedding(199, 199), torch.nn.Linear(199, 199))
    model[1].weight = model[0].weight
    encoded = Encoded(model.state_dict(), pool.allocate)
    assert list(map(len, encoded.buffers)) == [model[0].weight.nbytes]
    state = arrive(encoded.content, encoded.buffers)
    assert not state["0.weight"].zero_().any() and not state["1.weight"].any()


@pytest.mark.parametrize("length", [10, 100_000])
def test_a_read_only_array_arrives_writable(length):
    arrived = round_trip(numpy.frombuffer(bytes(length), numpy.uint8).reshape(2, -1).T)
    assert arrived.flags.writeable and arrived.flags.f_contiguous


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_view_of_packed_values_is_refused():
    packed = torch.quantize_per_tensor(torch.rand(4, 4), 0.1, 0, torch.quint4x2)
    with pytest.raises(SerializationError, match="view of a torch.quint4x2"):
        round_trip(packed[:2, ::2])


def test_a_view_cannot_reach_past_its_block():
    block = "uint8", [8], None, bytes(8)
    view = "view", None, False, block, "float32", ([3], [1]), 0, (False, False)
    with pytest.raises(SerializationError, match="out of bounds"):
        arrive((0, [(0,)], [view]), ())


def test_a_lazy_module_is_still_lazy():
    assert round_trip(torch.nn.LazyLinear(2))(torch.ones(3)).shape == (2,)
