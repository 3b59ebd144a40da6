"""Actors take their calls one at a time and in order; `async def`; broadcast."""

import asyncio
import contextlib
import functools
import gc
import threading
import time

import pytest
import torch

from rpctest import Feature, current_cluster, dist_init, runtime_for
from rpctest.conformance.cases.support import (
    NO_TIMEOUT,
    SHORT_TIMEOUT,
    Tracked,
    assert_close,
    before_shutdown,
    call,
    chunked,
    echo,
    hold,
    is_alive,
    leaf,
    on_rank_zero,
    own_name,
    wait_until_freed,
)

case = functools.partial(dist_init, world_size=2, requires=[Feature.ACTORS])
failure_case = functools.partial(
    dist_init, requires=[Feature.ACTORS, Feature.FAILURE_DETECTION]
)
fault_case = functools.partial(dist_init, requires=[Feature.ACTORS, Feature.FAULTS])
STATE = {}


class Log:
    def __init__(self, label="log"):
        self.tracked = Tracked(label)
        self.entries = []
        self.threads = {threading.get_ident()}

    def add(self, entry, ballast=None):
        self.threads.add(threading.get_ident())
        self.entries.append(entry)
        return len(self.entries)

    def read(self):
        return self.entries

    def count_threads(self):
        return len(self.threads)

    def hold(self):
        return hold()

    def add_after(self, seconds):
        time.sleep(seconds)
        return self.add(None)

    def each(self):
        yield from self.entries

    def forever(self):
        while True:
            yield None

    def fail(self):
        raise KeyError("no such entry")

    def add_through(self, handle, entry):
        return handle.add(entry).wait()

    def wait_for_all(self, handle):
        current_cluster().rpc.wait([handle.add(0)])

    def close(self):
        return self.entries


class AsyncLog(Log):
    async def add_slowly(self, entry):
        before = list(self.entries)
        await asyncio.sleep(0)
        self.entries = before
        return self.add(entry)

    async def await_through(self, handle, entry):
        return await handle.add_slowly(entry)

    async def block_on(self, handle):
        return handle.add_slowly(0).wait()


class Meeting:
    def __init__(self, size):
        self.threads, self.tasks = threading.Barrier(size), asyncio.Barrier(size)

    def meet(self):
        return self.threads.wait()

    async def gather(self):
        await self.tasks.wait()
        return threading.get_ident()


class HeldInLoading:
    def __reduce__(self):
        return hold, ("slow to load",)


class Broken:
    def __init__(self):
        raise ValueError("no such environment")


class Scale:
    def __init__(self):
        self.weight = torch.tensor(3.0, dtype=torch.float64, requires_grad=True)

    def forward(self, x):
        return x * self.weight

    async def forward_later(self, x):
        await asyncio.sleep(0)
        return await current_cluster().rpc.rpc_async(0, torch.mul, (x, self.weight))

    def gradient(self, context):
        return current_cluster().autograd.get_gradients(context)[self.weight]


def new(kind=Log, *args, on="worker1", **options):
    return current_cluster().rpc.actor(on, kind, args, **options)


def add_many(handle, count):
    name = own_name()
    for future in [handle.add((name, n)) for n in range(count)]:
        future.wait()


def hold_actor(handle):
    future = handle.hold.options(timeout=NO_TIMEOUT)()
    current_cluster().wait("started")
    return future


@case()
@on_rank_zero
def test_calls_run_in_order_on_one_thread(cluster):
    for worker in "worker1", "worker0":
        log = new(on=worker)
        futures = [log.add(n) for n in range(100)]
        assert [future.wait() for future in futures] == list(range(1, 101))
        assert log.count_threads().wait() == 1


@case()
@on_rank_zero
def test_a_small_call_does_not_overtake_a_large_one(cluster):
    log = new()
    for n, size in enumerate([5 << 20, 0, 200_000, 0, 1 << 20, 0]):
        log.add(n, ballast=["x" * 1000 + str(i) for i in range(size // 1000)])
    assert log.read().wait() == list(range(6))


@fault_case(world_size=2)
@on_rank_zero
def test_order_holds_while_a_large_call_is_held_up(cluster):
    log = new()
    chunk = runtime_for(cluster.backend).message_kind("CHUNK")
    with cluster.faults.hold(chunk, optional=True):
        log.add("large", ballast=chunked())
        log.add("small")
        assert call("worker1", echo, 1) == 1
    assert log.read().wait() == ["large", "small"]


@pytest.mark.parametrize(
    ("first", "second"), [("add", "add"), ("add", "add_slowly"), ("add_slowly", "add")]
)
@case()
@on_rank_zero
def test_a_call_starts_only_after_the_one_before_it(cluster, first, second):
    log = new(AsyncLog, concurrency=4)
    futures = [getattr(log, first)(HeldInLoading()), getattr(log, second)("quick")]
    cluster.wait("started")
    assert not cluster.rpc.wait(futures, timeout=SHORT_TIMEOUT)[0]
    cluster.post("release")
    torch.futures.wait_all(futures)


@case(world_size=3)
@on_rank_zero
def test_each_caller_keeps_its_own_order(cluster):
    log = new()
    others = [cluster.rpc.rpc_async(n, add_many, (log, 30)) for n in (1, 2)]
    add_many(log, 30)
    for future in others:
        future.wait()
    entries = log.read().wait()
    for rank in range(3):
        assert [n for who, n in entries if who == f"worker{rank}"] == list(range(30))


@fault_case(world_size=3)
@on_rank_zero
def test_a_call_may_arrive_before_the_constructor(cluster):
    creation = runtime_for(cluster.backend).message_kind("REMOTE")
    with cluster.faults.hold(creation, to="worker1"):
        log = new()
        call("worker2", start_adding, log)
    cluster.wait_until(lambda: log.read().wait() == ["early"], "the early call")


def start_adding(handle):
    handle.add("early")


@case()
@on_rank_zero
def test_an_error_leaves_the_actor_working(cluster):
    log = new()
    with pytest.raises(KeyError, match="no such entry"):
        log.fail().wait()
    with pytest.raises(AttributeError, match="misspelt"):
        log.misspelt().wait()
    with pytest.raises(cluster.errors.serialization):
        log.add(threading.Lock())
    assert log.add("after").wait() == 1


@case()
@on_rank_zero
def test_a_failed_constructor_fails_every_call(cluster):
    broken = new(Broken)
    for _ in range(2):
        with pytest.raises(ValueError, match="no such environment"):
            broken.anything().wait()


@case()
@on_rank_zero
def test_concurrency_lets_calls_overlap(cluster):
    meeting = new(Meeting, 3, concurrency=3)
    assert sorted(f.wait() for f in [meeting.meet() for _ in range(3)]) == [0, 1, 2]
    assert len({f.wait() for f in [meeting.gather() for _ in range(3)]}) == 1


@case()
@on_rank_zero
def test_async_methods_also_run_one_at_a_time(cluster):
    log = new(AsyncLog)
    for n in range(0, 30, 3):
        log.add_slowly(n), log.add_slowly(n + 1), log.add(n + 2)
    assert log.read().wait() == list(range(30))
    assert log.count_threads().wait() == 1


@case()
@on_rank_zero
def test_waiting_for_oneself_raises(cluster):
    log, other, wide = new(), new(AsyncLog, "a"), new(AsyncLog, "b", concurrency=2)
    for future in (
        log.add_through(log, 0),
        log.wait_for_all(log),
        other.await_through(other, 0),
        wide.block_on(wide),
    ):
        with pytest.raises(RuntimeError, match="deadlock"):
            future.wait()
    assert log.add_through(other, 1).wait() == 1
    assert wide.await_through(wide, 1).wait() == 1
    assert log.read().wait() == []


@case(world_size=3)
@on_rank_zero
def test_an_actor_lives_as_long_as_a_handle(cluster):
    keeper = new(Log, "keeper", on="worker2")
    keeper.add(new(Log, "kept")).wait()
    gc.collect()
    assert keeper.read().wait()[0].add(0).wait() == 1
    assert call("worker1", is_alive, "kept")
    del keeper
    wait_until_freed("worker1", "kept")


@case()
@on_rank_zero
def test_queued_calls_outlive_the_handle(cluster):
    log = new()
    held, last = hold_actor(log), log.add(0)
    del log
    call("worker1", echo, None)
    cluster.post("release")
    assert (held.wait(), last.wait()) == (None, 1)
    wait_until_freed("worker1", "log")


@case()
@on_rank_zero
def test_close_follows_earlier_calls_and_frees_the_object(cluster):
    log = new()
    log.add(0)
    closed, late = log.close(), log.add(1)
    assert closed.wait() == [0]
    with pytest.raises(RuntimeError, match="closed"):
        late.wait()
    wait_until_freed("worker1", "log")
    assert log.close().wait() is None


@case()
@on_rank_zero
def test_a_cancelled_close_leaves_the_actor_open(cluster):
    log = new()
    hold_actor(log)
    assert log.close().cancel()
    call("worker1", echo, None)
    cluster.post("release")
    assert log.add(0).wait() == 1


def close(handle):
    return handle.close().wait()


@pytest.mark.parametrize("concurrency", [1, 2])
@case(world_size=3)
@on_rank_zero
def test_close_cancels_streams_and_says_who_did(cluster, concurrency):
    log = new(concurrency=concurrency)
    streams = [log.forever.stream() for _ in range(3)]
    next(streams[0])
    call("worker1", echo, None)
    assert call("worker2", close, log) == []
    for stream, when in (streams[0], "after it had"), (streams[2], "before it"):
        with pytest.raises(cluster.errors.cancelled, match=f"by worker2.*{when} start"):
            list(stream)


def add_and_read(handle):
    added, stream = handle.add("last"), handle.each.stream()
    return added.wait(), len(list(stream))


@case(world_size=3, rpc_options={"rpc_timeout": 2})
@on_rank_zero
def test_a_queue_that_outlasts_the_default_timeout_times_nothing_out(cluster):
    log = new()
    futures = [log.add_after(0.1) for _ in range(30)]
    futures[0].wait()
    other = cluster.rpc.rpc_async(2, add_and_read, (log,), timeout=NO_TIMEOUT)
    assert torch.futures.wait_all(futures) == list(range(1, 31))
    assert other.wait() == (31, 31)


@case(rpc_options={"rpc_timeout": 1})
@on_rank_zero
def test_the_default_timeout_ends_a_wait_for_a_stuck_actor(cluster):
    log = new()
    for future in [log.hold(), log.add("late")]:
        assert isinstance(future.exception(), cluster.errors.timeout)
    cluster.rpc.rpc_sync(1, echo, (None,), timeout=NO_TIMEOUT)
    cluster.post("release")
    assert log.read.options(timeout=NO_TIMEOUT)().wait() == []


@case()
@on_rank_zero
def test_a_call_that_expires_in_the_queue_is_dropped(cluster):
    log = new()
    hold_actor(log)
    with pytest.raises(cluster.errors.timeout):
        log.add.options(timeout=SHORT_TIMEOUT)("late").wait()
    call("worker1", echo, None)
    cluster.post("release")
    assert log.read().wait() == []


@case()
@before_shutdown
def test_shutdown_waits_for_queued_calls(cluster):
    log = new(AsyncLog)
    futures = [log.add_slowly(n) for n in range(20)]
    cluster.rpc.shutdown()
    assert futures[-1].wait() == 20


@pytest.mark.parametrize("method", ["forward", "forward_later"])
@case()
@on_rank_zero
def test_gradients_flow_through_methods(cluster, method):
    scale, x = new(Scale), leaf(3)
    with cluster.autograd.context() as context:
        cluster.autograd.backward(context, [getattr(scale, method)(x).wait().sum()])
        assert_close(cluster.autograd.get_gradients(context)[x], torch.full_like(x, 3))
        assert_close(scale.gradient(context).wait(), x.sum().detach())


@failure_case(world_size=2, clean_shutdown=False)
@on_rank_zero
def test_the_owner_dies(cluster):
    log = new()
    futures = [hold_actor(log), log.add.options(timeout=NO_TIMEOUT)(0)]
    cluster.kill(1)
    cluster.wait_until_node_failure(1)
    for future in *futures, log.add(1):
        with pytest.raises(cluster.errors.worker_lost, match="worker1"):
            future.wait()


@failure_case(world_size=3, clean_shutdown=False)
@on_rank_zero
def test_the_last_holder_dies(cluster):
    keeper = new(Log, "keeper", on="worker2")
    kept = new(Log, "kept")
    kept.add(0).wait()
    keeper.add(kept).wait()
    del kept
    cluster.kill(2)
    wait_until_freed("worker1", "kept")


# `async def` in plain calls


async def meet_in_a_loop(size):
    barrier = STATE.setdefault("barrier", asyncio.Barrier(size))
    await barrier.wait()
    return threading.active_count()


async def fail_later():
    await asyncio.sleep(0)
    raise KeyError("late")


async def add_awaited(*rrefs):
    return sum([await rref for rref in rrefs])


async def modes_after_meeting(mode):
    barrier = STATE.setdefault("barrier", asyncio.Barrier(4))
    modes = {
        "plain": torch.enable_grad,
        "no_grad": torch.no_grad,
        "inference": torch.inference_mode,
        "autocast": functools.partial(torch.autocast, "cpu"),
    }
    with modes[mode]():
        await barrier.wait()
        result = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
        await barrier.wait()
    return result.requires_grad, result.is_inference(), result.dtype


async def device_after_meeting(device):
    barrier = STATE.setdefault("barrier", asyncio.Barrier(2))
    with torch.device(device) if device else contextlib.nullcontext():
        await barrier.wait()
        made = torch.ones(1)
        await barrier.wait()
    return made.device.type, torch.ones(1).device.type


@case()
@on_rank_zero
def test_coroutines_keep_their_own_default_device(cluster):
    futures = [
        cluster.rpc.rpc_async(1, device_after_meeting, (d,)) for d in ("meta", "")
    ]
    assert torch.futures.wait_all(futures) == [("meta", "cpu"), ("cpu", "cpu")]


@case()
@on_rank_zero
def test_coroutines_hold_no_thread(cluster):
    futures = [cluster.rpc.rpc_async(1, meet_in_a_loop, (150,)) for _ in range(150)]
    assert max(future.wait() for future in futures) < 100


@case()
@on_rank_zero
def test_coroutines_work_in_every_kind_of_call(cluster):
    theirs, ours = cluster.rpc.remote(1, abs, (-1,)), cluster.rpc.RRef(2)
    assert cluster.rpc.remote(1, add_awaited, (theirs, ours)).to_here() == 3
    assert cluster.rpc.remote(1, AsyncLog).rpc_sync().add_slowly(0) == 1
    with pytest.raises(KeyError, match="late"):
        call("worker1", fail_later)
    with pytest.raises(KeyError, match="late"):
        asyncio.run(add_awaited(cluster.rpc.remote(1, fail_later)))


@case()
@on_rank_zero
def test_coroutines_keep_their_own_modes(cluster):
    expected = {
        "inference": (False, True, torch.float32),
        "no_grad": (False, False, torch.float32),
        "autocast": (True, False, torch.bfloat16),
        "plain": (True, False, torch.float32),
    }
    futures = {m: cluster.rpc.rpc_async(1, modes_after_meeting, (m,)) for m in expected}
    assert {mode: future.wait() for mode, future in futures.items()} == expected


# Broadcast


class Counted:
    pickles = 0

    def __reduce__(self):
        Counted.pickles += 1
        return int, ()


def keep_and_spoil(key, tensor, counted=None):
    STATE[key] = tensor.add_(current_cluster().rank + 1)


def spoil(tensor):
    return tensor.add_(1).unique().tolist()


def read_kept(key):
    return STATE[key].unique().tolist()


@case(world_size=3)
@on_rank_zero
def test_broadcast_encodes_once_and_gives_each_its_own(cluster):
    tensor = torch.zeros(50_000)
    for step in 0, 10, 20:
        args = step, tensor.fill_(step), Counted()
        torch.futures.wait_all(cluster.rpc.broadcast(range(3), keep_and_spoil, args))
    assert Counted.pickles == 3
    for step in 0, 10, 20:
        futures = cluster.rpc.broadcast(range(3), read_kept, (step,))
        assert [future.wait() for future in futures] == [[step + n] for n in (1, 2, 3)]


@case(world_size=3)
@on_rank_zero
def test_a_receivers_writes_reach_no_later_broadcast(cluster):
    for step in range(0, 60, 10):
        futures = cluster.rpc.broadcast([1, 2], spoil, (torch.full((50_000,), step),))
        assert [future.wait() for future in futures] == [[step + 1]] * 2


@failure_case(world_size=3, clean_shutdown=False)
@on_rank_zero
def test_a_dead_receiver_fails_only_its_own_future(cluster):
    cluster.kill(1)
    dead, alive = cluster.rpc.broadcast([1, 2], spoil, (torch.zeros(50_000),))
    assert alive.wait() == [1]
    with pytest.raises(cluster.errors.worker_lost, match="worker1"):
        dead.wait()
