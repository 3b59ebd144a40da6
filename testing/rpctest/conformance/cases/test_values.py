"""Arguments and results arrive as they were sent."""

import collections
import dataclasses
import enum

import numpy
import torch

from rpctest import dist_init
from rpctest.conformance.cases.support import (
    KEPT,
    assert_close,
    assert_same,
    call,
    echo,
    hold,
    on_rank_zero,
)

MIB = 2**20
Point = collections.namedtuple("Point", "x y")


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass
class Batch:
    name: str
    rows: torch.Tensor


def round_trip(value):
    return call("worker1", echo, value)


def assert_survive(*tensors):
    for sent, back in zip(tensors, round_trip(tensors), strict=True):
        assert_same(back, sent)


def random_bytes(count):
    return torch.randint(256, (count,), dtype=torch.uint8)


@dist_init(world_size=2)
@on_rank_zero
def test_plain_values_keep_their_types(cluster):
    values = [None, True, 0, -1, 2**70, 1.5, 2j, "", "naïve ✓", b"\0\xff", bytearray(2)]
    for sent in values:
        back = round_trip(sent)
        assert (type(back), back) == (type(sent), sent)


@dist_init(world_size=2)
@on_rank_zero
def test_containers_keep_their_types(cluster):
    containers = [
        (1, [2, (3,)]),
        {(1, 2): {3}, 4: frozenset({5})},
        Point(1, Colour.RED),
        collections.OrderedDict(b=1, a=2),
        torch.Size([2, 3]),
    ]
    for sent in containers:
        assert repr(round_trip(sent)) == repr(sent)


@dist_init(world_size=2)
@on_rank_zero
def test_tensors_inside_containers_and_objects(cluster):
    first, second, third = torch.rand(2), torch.rand(3, 1), torch.arange(4)
    back = round_trip({"list": [first, (second,)], "batch": Batch("train", third)})
    assert_same(back["list"][0], first)
    assert_same(back["list"][1][0], second)
    assert_same(back["batch"].rows, third)
    assert back["batch"].name == "train"


@dist_init(world_size=2)
@on_rank_zero
def test_container_that_holds_itself(cluster):
    loop = [1]
    loop.append(loop)
    back = round_trip(loop)
    assert back[0] == 1
    assert back[1] is back


@dist_init(world_size=2)
@on_rank_zero
def test_functions_as_arguments_and_results(cluster):
    def compose_with_negation(func):
        return lambda number: -func(number)

    assert call("worker1", compose_with_negation, lambda number: number + 1)(4) == -5


@dist_init(world_size=2)
@on_rank_zero
def test_torch_descriptors(cluster):
    sent = [torch.bfloat16, torch.device("cpu"), torch.sparse_coo]
    assert round_trip(sent) == sent


@dist_init(world_size=2)
@on_rank_zero
def test_numpy_arrays(cluster):
    table = numpy.arange(12, dtype=numpy.int16).reshape(3, 4)
    for sent in (table, table.T, table[:, ::2], numpy.zeros(MIB // 4)):
        back = round_trip(sent)
        assert back.dtype == sent.dtype
        assert numpy.array_equal(back, sent)
        assert back.flags.writeable


@dist_init(world_size=2)
@on_rank_zero
def test_integer_and_boolean_dtypes(cluster):
    dtypes = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    limits = [
        torch.tensor([torch.iinfo(dtype).min, 1, torch.iinfo(dtype).max], dtype=dtype)
        for dtype in dtypes
    ]
    assert_survive(*limits, torch.tensor([True, False, True]))


@dist_init(world_size=2)
@on_rank_zero
def test_floating_and_complex_dtypes(cluster):
    dtypes = [torch.half, torch.bfloat16, torch.float, torch.double]
    dtypes += [torch.cfloat, torch.cdouble]
    assert_survive(*(torch.randn(3, 5, dtype=dtype) for dtype in dtypes))


@dist_init(world_size=2)
@on_rank_zero
def test_float8_and_wide_unsigned_dtypes(cluster):
    dtypes = [torch.float8_e4m3fn, torch.float8_e5m2]
    dtypes += [torch.uint16, torch.uint32, torch.uint64]
    for dtype in dtypes:
        bits = random_bytes(24)
        back = round_trip(bits.view(dtype))
        assert back.dtype == dtype
        assert_same(back.view(torch.uint8), bits)


@dist_init(world_size=2)
@on_rank_zero
def test_special_floats_keep_their_bits(cluster):
    sent = torch.tensor([float("nan"), float("inf"), -float("inf"), -0.0, 1e-45])
    assert_same(round_trip(sent).view(torch.int32), sent.view(torch.int32))


@dist_init(world_size=2)
@on_rank_zero
def test_quantized_tensor(cluster):
    sent = torch.quantize_per_tensor(torch.rand(2, 3), 0.25, 3, torch.quint8)
    back = round_trip(sent)
    assert (back.dtype, back.q_scale(), back.q_zero_point()) == (torch.quint8, 0.25, 3)
    assert_same(back.int_repr(), sent.int_repr())


@dist_init(world_size=2)
@on_rank_zero
def test_zero_dimensional_tensors(cluster):
    assert_survive(torch.tensor(2.5), torch.tensor(True), torch.arange(5)[3])


@dist_init(world_size=2)
@on_rank_zero
def test_empty_tensors(cluster):
    assert_survive(torch.empty(0), torch.ones(1), torch.empty(2, 0, 3, dtype=torch.int))


@dist_init(world_size=2)
@on_rank_zero
def test_views_keep_their_values(cluster):
    table = torch.arange(48.0).reshape(6, 8)
    assert_survive(
        table.t(),
        table[2:4],
        table[1::2, 3:7],
        table.diagonal(),
        table[0].expand(3, 8),
        table[0].unfold(0, 3, 1),
    )


@dist_init(world_size=2)
@on_rank_zero
def test_conjugate_and_negative_views(cluster):
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    assert round_trip(numbers.conj()).tolist() == [1 - 2j, 3 + 4j]
    assert round_trip(numbers.conj().imag).tolist() == [-2, 4]


@dist_init(world_size=2)
@on_rank_zero
def test_memory_format_survives(cluster):
    images = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    for sent in (images, torch.rand(3, 4).t()):
        back = round_trip(sent)
        assert_same(back, sent)
        assert back.stride() == sent.stride()


def whole_storage(view):
    return set(torch.empty(0, dtype=view.dtype).set_(view.untyped_storage()).tolist())


@dist_init(world_size=2)
@on_rank_zero
def test_only_the_visible_elements_of_a_view_travel(cluster):
    table = torch.arange(10**6, 10**6 + 400).reshape(20, 20)
    for view in (table[:19], table[1:], table[:, :19], table[::2], table[3, 4]):
        hidden = set(table.flatten().tolist()) - set(view.flatten().tolist())
        assert not call("worker1", whole_storage, view) & hidden


@dist_init(world_size=2)
@on_rank_zero
def test_sparse_coo_tensors(cluster):
    repeated = torch.sparse_coo_tensor(
        [[0, 0, 2]], [1.0, 2.0, 3.0], (4,), check_invariants=True
    )
    dense_rows = torch.eye(3).to_sparse(sparse_dim=1)
    assert_survive(repeated, dense_rows, torch.zeros(2, 2).to_sparse())
    assert not round_trip(repeated).is_coalesced()


@dist_init(world_size=2)
@on_rank_zero
def test_coalesced_tensor_stays_coalesced(cluster):
    assert round_trip(torch.eye(3).to_sparse().coalesce()).is_coalesced()


@dist_init(world_size=2)
@on_rank_zero
def test_compressed_sparse_tensors(cluster):
    dense = torch.arange(16.0).reshape(4, 4).triu()
    assert_survive(
        dense.to_sparse_csr(),
        dense.to_sparse_csc(),
        dense.to_sparse_bsr((2, 2)),
        dense.to_sparse_bsc((2, 2)),
    )


@dist_init(world_size=2)
@on_rank_zero
def test_requires_grad_survives(cluster):
    back = round_trip([torch.ones(1, requires_grad=True), torch.ones(1)])
    assert [tensor.requires_grad for tensor in back] == [True, False]


@dist_init(world_size=2)
@on_rank_zero
def test_parameter_stays_a_parameter(cluster):
    for trainable in (True, False):
        sent = torch.nn.Parameter(torch.rand(3), requires_grad=trainable)
        back = round_trip(sent)
        assert (type(back), back.requires_grad) == (torch.nn.Parameter, trainable)
        assert_same(back, sent)


@dist_init(world_size=2)
@on_rank_zero
def test_module_keeps_weights_buffers_and_mode(cluster):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    rows = torch.rand(4, 3)
    model(rows)
    back = round_trip(model.eval())
    assert not back.training
    assert_close(back(rows), model(rows))


@dist_init(world_size=2)
@on_rank_zero
def test_tied_weights_stay_tied(cluster):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    back = round_trip(model)
    assert back[1].weight is back[0].weight


class SentByLabel(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return str, ("a label in place of the data",)


@dist_init(world_size=2)
@on_rank_zero
def test_tensor_subclass_keeps_its_own_pickling(cluster):
    sent = torch.ones(2).as_subclass(SentByLabel)
    assert round_trip(sent) == "a label in place of the data"


def are_one_object(first, others):
    return first is others[0], first is others[1]


@dist_init(world_size=2)
@on_rank_zero
def test_tensor_passed_twice_arrives_as_one_object(cluster):
    tensor = torch.ones(2)
    found = call("worker1", are_one_object, tensor, [tensor, tensor.clone()])
    assert found == (True, False)


def increment_first(first, second):
    first.add_(1)
    return first, second


@dist_init(world_size=2)
@on_rank_zero
def test_callee_writes_to_its_own_copy(cluster):
    for size in (2, MIB // 2):
        sent = torch.zeros(size), torch.zeros(size)
        changed, untouched = call("worker1", increment_first, *sent)
        assert changed.add_(1).eq(2).all()
        assert not untouched.any()
        assert not sent[0].any()


@dist_init(world_size=1)
def test_call_to_self_works_on_copies(cluster):
    tensor, items = torch.zeros(2), []
    changed, copied = call("worker0", increment_first, tensor, items)
    assert (changed.tolist(), tensor.tolist()) == ([1, 1], [0, 0])
    assert copied is not items


@dist_init(world_size=2)
@on_rank_zero
def test_containers_are_captured_at_the_call(cluster):
    items = [1]
    future = cluster.rpc.rpc_async("worker1", hold, args=(items,))
    items.append(2)
    cluster.post("release")
    assert future.wait() == [1]


def bounds(tensor):
    return tuple(bound.item() for bound in tensor.aminmax())


@dist_init(world_size=2)
@on_rank_zero
def test_tensors_are_captured_at_the_call(cluster):
    for size in (4, MIB):
        reused, futures = torch.zeros(size), []
        for _ in range(8):
            futures.append(cluster.rpc.rpc_async("worker1", bounds, (reused,)))
            reused += 1
        assert [future.wait() for future in futures] == [(n, n) for n in range(8)]


def keep_and_echo(tensor):
    KEPT.append(tensor)
    return tensor


def kept_values():
    return [tensor.unique().tolist() for tensor in KEPT]


@dist_init(world_size=2)
@on_rank_zero
def test_received_tensors_outlive_later_traffic(cluster):
    sizes = [16, MIB // 4] * 6
    results = [
        call("worker1", keep_and_echo, torch.full((size,), step, dtype=torch.int32))
        for step, size in enumerate(sizes)
    ]
    expected = [[step] for step in range(len(sizes))]
    assert [result.unique().tolist() for result in results] == expected
    assert call("worker1", kept_values) == expected


@dist_init(world_size=2)
@on_rank_zero
def test_large_tensor_arrives_intact(cluster):
    assert_survive(random_bytes(20 * MIB + 3))


@dist_init(world_size=2)
@on_rank_zero
def test_large_value_without_tensors(cluster):
    sent = random_bytes(6 * MIB + 1).numpy().tobytes()
    intact = round_trip(sent) == sent  # pytest would take long to explain a difference
    assert intact


@dist_init(world_size=2)
@on_rank_zero
def test_sizes_around_powers_of_two(cluster):
    for power in range(10, 23, 2):
        for excess in (-1, 0, 1):
            assert_survive(random_bytes(2**power + excess))


@dist_init(world_size=2)
@on_rank_zero
def test_many_tensors_in_one_call(cluster):
    dtypes = [torch.uint8, torch.float64, torch.int16]
    assert_survive(*(torch.arange(n % 7, dtype=dtypes[n % 3]) + n for n in range(1200)))


@dist_init(world_size=2)
def test_large_and_small_calls_interleave_in_both_directions(cluster):
    tensors = [random_bytes(size) for size in [3 * MIB + 1, 5, MIB, 70_000] * 2]
    futures = [cluster.rpc.rpc_async(1 - cluster.rank, echo, (t,)) for t in tensors]
    for future, sent in zip(futures, tensors, strict=True):
        assert_same(future.wait(), sent)
