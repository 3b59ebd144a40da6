import contextlib
import pickle
import struct
import tracemalloc

import msgpack
import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from rpcbackends._wire.dense import DTYPES
from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import SerializationError
from rpcbackends.service import Modality, deserialize, serialize
from tests.service.support import X, echo

LEAF = msgpack.ExtType(1, b"")
PLAIN_DTYPES = [dtype for name, dtype in DTYPES.items() if not name.startswith("q")]


def round_trip(value, **options):
    return deserialize(serialize(value, **options)).value


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_crosses_a_socket_bit_for_bit(serve, connect):
    raw = torch.randint(2, (2, 32), dtype=torch.uint8)
    tensors = [raw.view(dtype) for dtype in PLAIN_DTYPES]
    received = connect(serve({"f": echo})).module("f")(tensors)
    assert [(t.dtype, t.shape) for t in received] == [
        (t.dtype, t.shape) for t in tensors
    ]
    assert all(torch.equal(t.detach().view(torch.uint8), raw) for t in received)


def test_values_shapes_flags_and_modality_survive():
    matrix = torch.randn(4, 6, requires_grad=True)
    tensors = [matrix, matrix.detach().T[::2], torch.tensor(1), torch.ones(0, 3)]
    tensors += [torch.randn(3, dtype=torch.cfloat).conj(), torch.ones(1).expand(5)]
    plain = {"a": (1, [2.5, None, ()], b"\0"), 3: True, "é": -(2**63)}
    decoded = deserialize(serialize([tensors, plain], modality=Modality.IMAGE))
    assert_close(decoded.value[0], tensors, atol=0, rtol=0)
    assert [t.requires_grad for t in decoded.value[0]] == [True] + [False] * 5
    assert decoded.value[1] == plain and decoded.modality is Modality.IMAGE
    assert round_trip([numpy.int64(3), numpy.float32(0.5)]) == [3, 0.5]


def test_format_1_stays_as_it_is():
    stored = bytes.fromhex(
        "19000000"
        "0801"
        "1207"
        "81a178"
        "91c70001"
        "1a0a"
        "0a05696e743136"
        "120102"
        "2003"
        "000000"
        "0100feff"
    )
    value = {"x": [torch.tensor([1, -2], dtype=torch.int16)]}
    assert serialize(value, modality=Modality.TENSOR) == stored
    assert_close(deserialize(stored).value, value)


@pytest.mark.parametrize("compression", ["float16", "bfloat16"])
def test_compression_halves_both_directions(compression, serve, connect):
    client = connect(serve({"f": torch.nn.Identity()}))
    x = torch.randn(10_000, requires_grad=True)
    y = client.module("f", compression=compression)(x)
    y.backward(x)
    assert_close([y, x.grad], [x.to(getattr(torch, compression)).float()] * 2)
    total = client.stats().total
    assert total.bytes_out < 62_000 and total.bytes_in < 42_000


def test_compression_spares_integers_and_values_out_of_range():
    value = [torch.tensor([2**40 + 1]), torch.tensor([1e9, 0.1])]
    assert_close(round_trip(value, compression="float16"), value, atol=0, rtol=0)


def cycle():
    items = []
    items.append(items)
    return items


def test_lists_that_claim_what_they_lack_cost_no_memory():
    size = 1_000_000
    claims = ((b"\xdd" + struct.pack(">I", size)) * 200).ljust(size, b"\xc1")
    manifest = pb.Manifest(version=1, structure=claims).SerializeToString()
    tracemalloc.start()
    try:
        with pytest.raises(SerializationError, match="not msgpack"):
            deserialize(struct.pack("<I", len(manifest)) + manifest)
        assert tracemalloc.get_traced_memory()[1] < 10 * size
    finally:
        tracemalloc.stop()


def freed():
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize(
    "make, text",
    [
        (lambda: {"a": [1, {2}]}, r"value\['a'\]\[1\].*set"),
        (lambda: numpy.array([print]), "must hold numbers, not object"),
        (lambda: numpy.ma.ones(2), "masked"),
        (lambda: {(1, 2): 3}, "key of type tuple"),
        (lambda: [2**64], "64 bits"),
        (lambda: "\ud800", "surrogates"),
        (cycle, "nests"),
        (lambda: bytes(2 << 20), "send bulk data as tensors"),
        (X.to_sparse, "sparse_coo"),
        (freed, "storage was freed"),
        (lambda: X.to("meta"), "meta"),
        (lambda: torch.quantize_per_tensor(X, 1, 0, torch.qint8), "qint8"),
    ],
)
def test_what_cannot_be_encoded_is_named(make, text):
    with pytest.raises(SerializationError, match=text):
        serialize(make())


def payload(data=b"\2\2\2\2", structure=LEAF, version=1, **info):
    tensor = pb.TensorInfo(**{"dtype": "int32", "shape": [1]} | info)
    manifest = pb.Manifest(
        version=version, structure=msgpack.packb(structure), tensors=[tensor]
    ).SerializeToString()
    head = len(manifest).to_bytes(4, "little") + manifest
    return head + bytes(-len(head) % 16) + data


@pytest.mark.parametrize(
    "data, text",
    [
        (payload(shape=[2]), "needs 8 bytes"),
        (payload(bytes(5)), "call for"),
        (payload(shape=[2**63, 2**63]), "too large"),
        (payload(b"", shape=[0, 2**63]), "too large"),
        (payload(dtype="object"), "dtype 'object'"),
        (payload(dtype="qint32"), "dtype 'qint32'"),
        (payload(dtype="bool", shape=[4]), "other than 0 and 1"),
        (payload(requires_grad=True), "cannot require"),
        (payload(compression=1), "no compression"),
        (payload(version=2), "format 2"),
        (payload(structure=[LEAF, LEAF]), "more tensors"),
        (payload(structure=1), "no place"),
        (payload(structure=msgpack.ExtType(9, pickle.dumps(print))), "unknown"),
        (pickle.dumps(X), "manifest"),
        (b"", "manifest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bytes_are_checked_against_what_they_claim(data, text):
    with pytest.raises(SerializationError, match=text):
        deserialize(data)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 95), st.integers(0, 255)), max_size=4))
def test_damage_raises_nothing_but_serialization_errors(changes):
    data = bytearray(serialize({"a": (X, [1, "b"]), "c": torch.tensor([True])}))
    for index, byte in changes:
        data[index % len(data)] = byte
    with contextlib.suppress(SerializationError):
        assert deserialize(data).modality in Modality
