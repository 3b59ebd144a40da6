"""A generator's items arrive whole and in order, and it is closed when nobody reads."""

import asyncio
import functools
import itertools
import threading

import pytest
import torch

from rpctest import Feature, current_cluster, dist_init
from rpctest.conformance.cases.support import (
    KEPT,
    NO_TIMEOUT,
    SHORT_TIMEOUT,
    assert_close,
    before_shutdown,
    call,
    echo,
    hold,
    leaf,
    make_lock,
    on_rank_zero,
    posting_once_waiting,
)

case = functools.partial(dist_init, world_size=2, requires=[Feature.ACTORS])
failure_case = functools.partial(
    dist_init,
    requires=[Feature.ACTORS, Feature.FAILURE_DETECTION],
    clean_shutdown=False,
)
MADE = []
LOCAL = threading.local()


def plain(source, *args):
    try:
        for item in source(*args):
            MADE.append(None)
            yield item
    finally:
        current_cluster().post("closed", len(MADE))


async def asynchronous(source, *args):
    try:
        for item in source(*args):
            MADE.append(None)
            yield item
    finally:
        await asyncio.sleep(0)
        current_cluster().post("closed", len(MADE))


each_kind = pytest.mark.parametrize("kind", ["plain", "asynchronous"])


def open_stream(kind, *args, on="worker1", **options):
    return current_cluster().rpc.stream(on, globals()[kind], args, **options)


def count_made():
    return len(MADE)


def large_then_small():
    for n in range(3):
        yield [bytes([n, part]) * 2**20 for part in range(3)]
        yield n


def failing():
    yield from large_then_small()
    raise KeyError("after the items")


def one_buffer():
    tensor, entries = torch.zeros(2), []
    for n in range(50):
        entries.append(n)
        yield tensor.add_(1), entries


def unsendable():
    yield 0
    yield make_lock()


def stalling():
    yield 0
    yield hold()


def powers(x):
    for n in 1, 2, 3:
        yield x**n


def without_grad():
    with torch.no_grad():
        while True:
            yield torch.is_grad_enabled()


def on_meta():
    with torch.device("meta"):
        while True:
            yield torch.ones(1).device.type


def default_device():
    return torch.ones(1).device.type


async def default_device_on_the_loop():
    return default_device()


def with_thread_state():
    LOCAL.value = "the generator's"
    while True:
        yield getattr(LOCAL, "value", None)


def wait_for_a_pause():
    counts = [-1]
    while counts[-1] != (count := call("worker1", count_made)):
        counts.append(count)
    return count


class Source:
    def __init__(self):
        self.entries = []

    def numbers(self, count):
        for n in range(count):
            self.entries.append(n)
            yield n

    def add(self, entry):
        self.entries.append(entry)
        return self.entries

    def grad_modes(self):
        yield from without_grad()

    def is_grad_enabled(self):
        return torch.is_grad_enabled()


async def collect(stream):
    return [item async for item in stream]


@each_kind
@case()
@on_rank_zero
def test_items_arrive_in_order(cluster, kind):
    for worker in "worker1", "worker0":
        assert list(open_stream(kind, range, 400, on=worker)) == list(range(400))
    assert asyncio.run(collect(open_stream(kind, range, 300))) == list(range(300))
    assert list(open_stream(kind, range, 0)) == []


@each_kind
@case()
@on_rank_zero
def test_an_error_follows_the_items_before_it(cluster, kind):
    stream = open_stream(kind, failing)
    assert list(itertools.islice(stream, 6)) == list(large_then_small())
    with pytest.raises(KeyError, match="after the items"):
        next(stream)
    assert list(stream) == []


@case()
@on_rank_zero
def test_an_item_is_captured_as_it_is_yielded(cluster):
    found = [(t[0].item(), len(x)) for t, x in open_stream("plain", one_buffer)]
    assert found == [(n, n) for n in range(1, 51)]


@case()
@on_rank_zero
def test_an_item_does_not_wait_for_the_next(cluster):
    stream = open_stream("plain", stalling)
    assert next(stream) == 0
    cluster.post("release")
    assert list(stream) == [None]


@each_kind
@case()
@on_rank_zero
def test_a_generator_waits_for_its_reader(cluster, kind):
    stream = open_stream(kind, range, 5000)
    assert next(stream) == 0
    assert wait_for_a_pause() < 1000
    assert list(itertools.islice(stream, 1000)) == list(range(1, 1001))


@each_kind
@pytest.mark.parametrize("ending", ["close", "drop"])
@case()
@on_rank_zero
def test_the_generator_is_closed(cluster, kind, ending):
    stream = open_stream(kind, itertools.count)
    assert next(stream) == 0
    if ending == "close":
        stream.close()
        assert list(stream) == []
    else:
        del stream
    cluster.wait("closed")


@each_kind
@case()
@before_shutdown
def test_an_unread_stream_does_not_hold_up_a_shutdown(cluster, kind):
    stream = open_stream(kind, itertools.count)
    assert next(stream) == 0
    cluster.rpc.shutdown()
    cluster.wait("closed")
    with pytest.raises(cluster.errors.shutdown):
        list(stream)


@each_kind
@pytest.mark.parametrize("leaver", [0, 1])
@dist_init(
    world_size=2,
    requires=[Feature.ACTORS, Feature.DYNAMIC_MEMBERSHIP],
    setup_rpc=False,
)
def test_a_shutdown_waits_for_a_stream_that_is_being_read(cluster, kind, leaver):
    cluster.init_rpc(world_size=None)
    cluster.barrier()
    items = []

    def read():
        stream = open_stream(kind, range, 400)
        items.append(next(stream))
        wait_for_a_pause()
        cluster.post("paused")
        cluster.wait("leaving")
        items.extend(stream)

    if cluster.rank == 0:
        (reader := threading.Thread(target=read)).start()
    if cluster.rank == leaver:
        cluster.wait("paused")
        with posting_once_waiting("leaving"):
            cluster.rpc.shutdown()
    if cluster.rank == 0:
        reader.join()
        assert items == list(range(400))
    cluster.barrier()
    if cluster.rank != leaver:
        cluster.rpc.shutdown()


@each_kind
@case()
@on_rank_zero
def test_a_generator_resumes_on_the_device_that_it_left(cluster, kind):
    with open_stream(kind, on_meta) as stream:
        for _ in range(3):
            assert set(itertools.islice(stream, 150)) == {"meta"}
            wait_for_a_pause()
            for func in default_device, default_device_on_the_loop:
                assert call("worker1", func) == "cpu"


@case()
@on_rank_zero
def test_a_generator_resumes_with_its_threads_state(cluster):
    with open_stream("plain", with_thread_state) as stream:
        assert next(stream) == "the generator's"
        wait_for_a_pause()
        # These take whichever threads are idle.
        held = [cluster.rpc.rpc_async(1, hold) for _ in range(4)]
        cluster.wait("started")
        assert set(itertools.islice(stream, 300)) == {"the generator's"}
    cluster.post("release")
    torch.futures.wait_all(held)


@case()
@on_rank_zero
def test_what_cannot_be_streamed(cluster):
    with pytest.raises(TypeError, match="does not yield"):
        next(cluster.rpc.stream(1, echo, (1,)))
    with pytest.raises(cluster.errors.serialization, match="stream"):
        call("worker1", stalling)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(cluster.rpc.stream(1, next, (iter([]),)))
    stream = open_stream("plain", unsendable)
    assert next(stream) == 0
    with pytest.raises(cluster.errors.serialization):
        next(stream)
    cluster.wait("closed")


@case()
@on_rank_zero
def test_a_timeout_ends_the_stream(cluster):
    stream = open_stream("plain", hold_first, timeout=SHORT_TIMEOUT)
    with pytest.raises(cluster.errors.timeout):
        next(stream)
    cluster.post("release")
    assert list(stream) == []


def hold_first():
    yield hold()


@case()
@on_rank_zero
def test_an_actors_stream_is_one_call(cluster):
    source = cluster.rpc.actor(1, Source)
    source.add("before")
    stream, after = source.numbers.stream(300), source.add("after")
    assert list(stream) == list(range(300))
    assert after.wait() == ["before", *range(300), "after"]


@case()
@on_rank_zero
def test_a_paused_generator_keeps_its_modes_to_itself(cluster):
    source = cluster.rpc.actor(1, Source, concurrency=2)
    with source.grad_modes.stream() as stream:
        for _ in range(3):
            assert not any(itertools.islice(stream, 150))
            assert source.is_grad_enabled().wait()


@each_kind
@case()
@on_rank_zero
def test_gradients_flow_through_items(cluster, kind):
    x = leaf(3)
    with cluster.autograd.context() as context:
        cluster.autograd.backward(context, [sum(open_stream(kind, powers, x)).sum()])
        found = cluster.autograd.get_gradients(context)[x]
    assert_close(found, (1 + 2 * x + 3 * x**2).detach())


@failure_case(world_size=2)
@on_rank_zero
def test_the_producer_dies(cluster):
    stream = open_stream("plain", stalling, timeout=NO_TIMEOUT)
    assert next(stream) == 0
    cluster.kill(1)
    with pytest.raises(cluster.errors.worker_lost, match="worker1"):
        next(stream)


def start_reading(kind):
    KEPT.append(open_stream(kind, itertools.count))
    return next(KEPT[0])


@each_kind
@failure_case(world_size=3)
@on_rank_zero
def test_the_reader_dies(cluster, kind):
    assert call("worker2", start_reading, kind) == 0
    cluster.kill(2)
    cluster.wait("closed")
