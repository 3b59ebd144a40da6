"""Arrays, records, maximum sizes, and what a refusal costs."""

import collections
import copy
import dataclasses
import pickle
import tracemalloc

import msgpack
import numpy
import pytest
import torch
from torch.testing import assert_close

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import SerializationError
from rpcbackends.service import (
    TENSOR,
    Handler,
    ReturnCode,
    Schema,
    ServiceError,
    TensorSpec,
    deserialize,
    serialize,
)
from rpcbackends.service.serving import request as reading
from rpcbackends.service.serving.request import Request
from tests.service.support import Apply, X, code_of, echo, fail_with, leaf

LEAF, TUPLE = msgpack.ExtType(1, b""), msgpack.ExtType(2, b"")


def test_arrays_arrive_as_arrays(serve, connect):
    grid = numpy.arange(6.0).reshape(2, 3)
    arrays = [grid, grid.T[::-1], grid.astype(">i4"), grid > 2, numpy.array(1j)]
    arrays += [numpy.broadcast_to(numpy.uint16(7), (2, 2)), numpy.ones((0, 2), "f2")]
    module = connect(serve({"f": lambda *a: [*a, [type(x).__name__ for x in a]]}))
    *received, kinds = module.module("f")(*arrays)
    assert set(kinds) == {"ndarray"}
    for array, sent in zip(received, arrays, strict=True):
        assert type(array) is numpy.ndarray and array.dtype.name == sent.dtype.name
        assert numpy.array_equal(array, sent)


def test_arrays_fit_schemas_batches_and_graphs(serve, connect, together):
    schema = Schema(
        [TensorSpec(("n", 2), torch.float64)], TensorSpec(("n",), torch.int64)
    )
    handler = Handler(
        lambda a: a.argmax(1) + len(a),
        schema=schema,
        max_batch_size=4,
        check_batches=False,
    )
    assert_close(together(handler, [numpy.eye(2)] * 2), [numpy.array([4, 5])] * 2)
    scaled = Apply(lambda x, a: (x * torch.from_numpy(a), a))
    x, array = leaf(2), numpy.array([2, 3], "f4")
    output, same = connect(serve({"f": scaled})).module("f")(x, array)
    output.sum().backward()
    assert x.grad.tolist() == same.tolist() == [2, 3]


@dataclasses.dataclass
class Found:
    boxes: object
    best: object
    label: str = "cat"


def test_named_fields_stay_attributes():
    pair = collections.namedtuple("Pair", "left right")
    value = [{}, Found(pair(1, (X, {"a": 1})), X.max(0)), pair(3, 4)]
    _, read, other = deserialize(serialize(value)).value
    for found in read, copy.deepcopy(read), pickle.loads(pickle.dumps(read)):
        assert (found.label, found[2], found["label"]) == ("cat",) * 3
        assert found.boxes.left == 1 and type(found.boxes.right[1]) is dict
        assert_close(found.best.indices, X.max(0).indices)
    assert other == (3, 4) and other.right == 4


def payload(structure, tensors=1, **fields):
    infos = [pb.TensorInfo(dtype="bfloat16", shape=[1])] * tensors
    manifest = pb.Manifest(version=1, structure=structure, tensors=infos, **fields)
    data = manifest.ByteSize().to_bytes(4, "little") + manifest.SerializeToString()
    for _ in infos:
        data += bytes(-len(data) % 16 + 2)
    return data


def test_hints_from_a_stranger_are_harmless():
    structure = msgpack.packb({"__torch_function__": LEAF})
    records = [pb.RecordKind(fields=["__torch_function__"], containers=[0, 9])]
    value = deserialize(payload(structure, records=records)).value
    assert not hasattr(value, "__torch_function__")
    for arrays in [0], [1]:
        with pytest.raises(SerializationError, match="an array is not"):
            deserialize(payload(structure, arrays=arrays))


def test_a_schema_bounds_sizes_at_both_ends(serve, connect):
    schema = TENSOR.at_most(batch=2, sequence=4).bind(features=1)
    client = connect(serve({"f": Handler(echo, schema=schema)}))
    assert client.describe()["f"].schema == schema
    assert client.module("f").call(torch.ones(2, 4, 1)).ok
    for module in client.module("f"), client.module("missing", schema=schema):
        with pytest.raises(ServiceError, match="sequence is 5, and may be at most 4"):
            module(torch.ones(1, 5, 1))
    outputs = Schema([None], TensorSpec(["n", 3])).at_most(n=1)
    module = connect(serve({"f": echo})).module("f", schema=outputs)
    assert code_of(module, X) is ReturnCode.RESPONSE_SHAPE
    with pytest.raises(ValueError, match="no dimension named 'length'"):
        TENSOR.at_most(length=1)


def read(data, schema=None, method="forward"):
    request = Request("", method, "f", len(data), 0, b"")
    buffer = memoryview(bytearray(data))
    return code_of(
        reading.read_work, buffer, request, pb.RequestHeader(), schema, 1 << 30
    )


def nested(depth):
    return [nested(depth - 1)] if depth else 0


MANY = [[]] * 200_000


@pytest.mark.parametrize(
    "value", [[[MANY], {}], [MANY, {}], [[LEAF], {"a": MANY}]], ids=range(3)
)
def test_a_refusal_builds_none_of_the_payloads_objects(value):
    data = payload(msgpack.packb(value))
    tracemalloc.start()
    try:
        assert read(data, TENSOR) is ReturnCode.REQUEST_SHAPE
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * len(MANY)  # An empty list takes 56 bytes.


def test_bulky_plain_data_passes_where_the_schema_has_a_place_for_it():
    bulk, most = "x" * 100_000, [X] * 4095
    spec = TensorSpec(X.shape)
    for schema, value in [
        (None, [[bulk], {}]),
        (Schema([spec], keywords={"a": [None]}), [[X], {"a": [bulk]}]),
        (Schema([], keywords={bulk: spec}), [[], {bulk: X}]),
        (Schema([spec]), [[X], {}, most]),
    ]:
        method = "backward" if len(value) == 3 else "forward"
        assert read(serialize(value), schema, method) is ReturnCode.SUCCESS


@pytest.mark.parametrize(
    "value, code",
    [
        ([[LEAF], {1: 2}], "INVALID_REQUEST"),
        ([[LEAF], {}, []], "INVALID_REQUEST"),
        ([[0], {}], "REQUEST_DESERIALIZATION"),
        ([[LEAF, LEAF], {}], "REQUEST_DESERIALIZATION"),
        ([[LEAF, TUPLE], {}], "REQUEST_DESERIALIZATION"),
        ([[LEAF, nested(40)], {}], "REQUEST_DESERIALIZATION"),
        ([[LEAF, {(): 1}], {}], "REQUEST_DESERIALIZATION"),
        ([[LEAF, msgpack.Timestamp(1)], {}], "REQUEST_DESERIALIZATION"),
    ],
)
def test_a_malformed_structure_is_refused(value, code):
    assert read(payload(msgpack.packb(value))).name == code


def test_a_misfit_is_refused_before_it_is_decompressed(monkeypatch):
    data = serialize([[X], {}], compression="float16")
    assert read(data, Schema([TensorSpec(X.shape)])) is ReturnCode.SUCCESS
    monkeypatch.setattr(reading, "decode_as", fail_with(AssertionError("decompressed")))
    assert read(data, Schema([TensorSpec([9])])) is ReturnCode.REQUEST_SHAPE
