"""Waiting for some of many futures, and cancelling calls."""

import asyncio
import concurrent.futures
import functools
import logging

import pytest
import torch

from rpctest import Feature, current_cluster, dist_init, runtime_for
from rpctest.conformance.cases.support import (
    KEPT,
    NO_TIMEOUT,
    SHORT_TIMEOUT,
    before_shutdown,
    call,
    chunked,
    echo,
    fail,
    hold,
    keep,
    on_rank_zero,
)

case = functools.partial(dist_init, world_size=2, requires=[Feature.ACTORS])
queue_case = functools.partial(
    case, rpc_options={"num_worker_threads": 1, "max_worker_threads": 1}
)
# Together, more than a caller may have waiting.
LARGE, LARGE_CALLS = 16 << 20, 12
each_queue = pytest.mark.parametrize("kind", ["plain", "coroutine", "actor"])


class Keeper:
    def hold(self):
        return hold()

    def fail(self, message):
        fail(message)

    def keep(self, value, ballast=None):
        keep(value)
        return KEPT


def keep_plainly(value, ballast=None):
    keep(value)


async def keep_as_a_coroutine(value, ballast=None):
    keep(value)


async def hold_the_loop():
    hold()


def block_a_queue(kind):
    """Occupy what runs calls of this kind. Return a way to queue one behind that."""
    cluster = current_cluster()
    if kind == "actor":
        keeper = cluster.rpc.actor(1, Keeper)
        keeper.hold.options(timeout=NO_TIMEOUT)()
        cluster.wait("started")
        return lambda *args, timeout=NO_TIMEOUT, drop_expired=True: (
            keeper.keep.options(timeout=timeout)(*args)
        )
    start_held("worker1", hold if kind == "plain" else hold_the_loop)
    func = keep_plainly if kind == "plain" else keep_as_a_coroutine
    return lambda *args, timeout=NO_TIMEOUT, drop_expired=True: cluster.rpc.rpc_async(
        1, func, args, timeout=timeout, drop_expired=drop_expired
    )


def times_out_saying(words, start_call):
    """Repeat a call until the callee's word on it comes in time for the error."""

    def says_so():
        error = start_call().exception()
        assert isinstance(error, current_cluster().errors.timeout)
        return words in str(error)

    current_cluster().wait_until(says_so, f"a timeout that says {words!r}")


def start(worker, func, *args):
    return current_cluster().rpc.rpc_async(worker, func, args, timeout=NO_TIMEOUT)


def start_held(worker="worker1", func=hold, *args):
    future = start(worker, func, *args)
    current_cluster().wait("started")
    return future


def assert_cancelled(future):
    assert future.done() and future.cancelled()
    with pytest.raises(current_cluster().errors.cancelled):
        future.wait()


def work_until_cancelled():
    cluster = current_cluster()
    assert not cluster.rpc.cancelled()
    cluster.post("started")
    cluster.wait_until(cluster.rpc.cancelled, "the call to be cancelled")
    cluster.post("noticed", call("worker0", echo, "cleaned up"))


async def sleep_until_cancelled():
    cluster = current_cluster()
    cluster.post("started")
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        cluster.post("noticed", await start("worker0", echo, "cleaned up"))
        raise


def relay(func):
    return current_cluster().rpc.rpc_sync("worker2", func, timeout=NO_TIMEOUT)


async def relay_by_await(func):
    return await start("worker2", func)


def call_after_release():
    hold()
    try:
        call("worker0", keep, "ran")
    except current_cluster().errors.cancelled:
        current_cluster().post("outcome", "cancelled")
    else:
        current_cluster().post("outcome", "ran")


def read_kept():
    return KEPT


@each_queue
@queue_case()
@on_rank_zero
def test_a_call_that_is_cancelled_or_expires_in_a_queue_never_starts(cluster, kind):
    queue = block_a_queue(kind)
    future = queue("cancelled")
    assert future.cancel()
    assert_cancelled(future)
    assert "by its caller, worker0" in str(future.exception())
    # The callee's word on this also shows that it has heard of the cancel.
    times_out_saying("never started", lambda: queue("late", timeout=SHORT_TIMEOUT))
    cluster.post("release")
    queue("next").wait()
    assert call("worker1", read_kept) == ["next"]


@each_queue
@queue_case()
@on_rank_zero
def test_a_dropped_call_makes_room_for_others(cluster, kind):
    queue, large = block_a_queue(kind), torch.zeros(LARGE, dtype=torch.uint8)
    for _ in range(LARGE_CALLS):
        assert queue("cancelled", large).cancel()
    times_out_saying("dropped", lambda: queue("late", timeout=SHORT_TIMEOUT))
    cluster.post("release")


@pytest.mark.parametrize("kind", ["plain", "coroutine"])
@queue_case()
@on_rank_zero
def test_calls_that_cannot_start_hold_their_caller_back(cluster, kind):
    queue, large = block_a_queue(kind), torch.zeros(LARGE, dtype=torch.uint8)
    assert any(
        "before it was sent" in str(future.exception())
        for _ in range(LARGE_CALLS)
        for future in [queue(0, large, timeout=SHORT_TIMEOUT, drop_expired=False)]
    )
    cluster.post("release")


@pytest.mark.parametrize("kind", ["plain", "coroutine"])
@queue_case()
@on_rank_zero
def test_a_timeout_says_that_a_queued_call_will_still_run(cluster, kind):
    queue = block_a_queue(kind)
    options = {"timeout": SHORT_TIMEOUT, "drop_expired": False}
    times_out_saying("will still run", lambda: queue("late", **options))
    cluster.post("release")
    cluster.wait_until(lambda: call("worker1", read_kept), "the call to run")


@case()
@on_rank_zero
def test_a_timeout_says_that_a_call_had_started(cluster):
    times_out_saying(
        "after it had started",
        lambda: cluster.rpc.rpc_async(1, hold, timeout=SHORT_TIMEOUT),
    )
    cluster.post("release")


@dist_init(world_size=2, requires=[Feature.ACTORS, Feature.FAULTS])
@on_rank_zero
def test_a_cancel_may_overtake_its_call(cluster):
    keeper = cluster.rpc.actor(1, Keeper)
    chunk = runtime_for(cluster.backend).message_kind("CHUNK")
    with cluster.faults.hold(chunk, optional=True):
        assert keeper.keep("cancelled", chunked()).cancel()
        call("worker1", echo, None)
    assert keeper.keep("next").wait() == ["next"]


@pytest.mark.parametrize("func", ["work_until_cancelled", "sleep_until_cancelled"])
@case()
@on_rank_zero
def test_a_running_call_learns_of_it_and_may_clean_up(cluster, func):
    future = start_held("worker1", globals()[func])
    assert future.cancel()
    assert_cancelled(future)
    assert cluster.wait("noticed") == "cleaned up"
    assert not cluster.rpc.cancelled() and not call("worker1", cluster.rpc.cancelled)


@pytest.mark.parametrize("middle", ["relay", "relay_by_await"])
@case(world_size=3)
@on_rank_zero
def test_it_passes_on_to_nested_calls(cluster, middle):
    assert start_held("worker1", globals()[middle], sleep_until_cancelled).cancel()
    assert cluster.wait("noticed") == "cleaned up"


@case()
@on_rank_zero
def test_it_passes_on_to_a_call_made_later(cluster):
    start_held("worker1", call_after_release).cancel()
    call("worker1", echo, None)
    cluster.post("release")
    assert (cluster.wait("outcome"), KEPT) == ("cancelled", [])


@case()
@on_rank_zero
def test_an_ended_call_cannot_be_cancelled(cluster):
    future = start("worker1", echo, 1)
    future.wait()
    assert (future.cancel(), future.cancelled(), future.wait()) == (False, False, 1)


@case()
@on_rank_zero
def test_cancelling_reaches_callbacks(cluster):
    first = start_held()
    second = first.then(lambda done: done.wait())
    assert second.cancel()
    assert_cancelled(first)
    assert_cancelled(second)
    cluster.post("release")


@case()
@on_rank_zero
def test_a_wait_that_times_out_leaves_the_call_running(cluster):
    future = start_held("worker1", hold, "answer")
    with pytest.raises(cluster.errors.timeout):
        future.wait(timeout=SHORT_TIMEOUT)
    cluster.post("release")
    assert future.wait(timeout=60) == "answer"


@pytest.mark.parametrize("drop", [False, True])
@dist_init(world_size=2, requires=[Feature.ACTORS], setup_rpc=False)
def test_an_expired_plain_call_is_dropped_only_on_request(cluster, drop):
    cluster.init_rpc(num_worker_threads=1, max_worker_threads=1)
    if cluster.rank == 0:
        start_held()
        with pytest.raises(cluster.errors.timeout):
            cluster.rpc.rpc_sync(
                1, keep, (0,), timeout=SHORT_TIMEOUT, drop_expired=drop
            )
        cluster.post("expired")
    else:
        cluster.wait("expired")
        call("worker0", echo, None)  # whose answer follows all that was sent before
        cluster.post("release")
    cluster.rpc.shutdown()
    assert ([0] if cluster.rank == 1 and not drop else []) == KEPT


@case()
@on_rank_zero
def test_wait_returns_those_that_ended(cluster):
    slow, failed, quick = start_held(), start(1, fail, "no"), start(1, echo, 1)
    futures = [slow, failed, quick]
    assert cluster.rpc.wait(futures, count=2) == ([failed, quick], [slow])
    assert cluster.rpc.wait([slow], timeout=SHORT_TIMEOUT) == ([], [slow])
    assert isinstance(failed.exception(), ValueError)
    cluster.post("release")
    assert cluster.rpc.wait(futures, count=3) == (futures, [])


@case()
@on_rank_zero
def test_as_completed_yields_in_the_order_of_ending(cluster):
    slow, quick = start_held(), start(1, echo, 1)
    with pytest.raises(cluster.errors.timeout):
        next(cluster.rpc.as_completed([slow], timeout=SHORT_TIMEOUT))
    ending = cluster.rpc.as_completed([slow, quick])
    assert next(ending) is quick
    cluster.post("release")
    assert list(ending) == [slow]


@case()
@on_rank_zero
def test_futures_work_with_asyncio_wait(cluster):
    async def wait_twice():
        slow, failed = start_held(), start(1, fail, "no")
        first = asyncio.FIRST_EXCEPTION
        assert await asyncio.wait([slow, failed], return_when=first) == (
            {failed},
            {slow},
        )
        asyncio.get_running_loop().call_soon(cluster.post, "release")
        assert await asyncio.wait([slow]) == ({slow}, set())

    asyncio.run(wait_twice())


@case()
@on_rank_zero
def test_futures_convert_to_concurrent_ones(cluster):
    assert start(1, echo, 1).as_concurrent().result() == 1
    assert isinstance(start(1, fail, "no").as_concurrent().exception(), ValueError)
    future = start_held("worker1", sleep_until_cancelled)
    converted = future.as_concurrent()
    assert converted.cancel()
    assert concurrent.futures.wait([converted]).done == {converted}
    assert_cancelled(future)
    cluster.wait("noticed")


def fail_in_a_call():
    start(1, fail, "this was not")


def fail_in_a_callback():
    start(1, echo, 0).then(lambda _: fail("this was not"))


def fail_through_a_callback():
    start(1, fail, "this was not").then(lambda done: done.wait())


def fail_in_a_stream():
    cluster = current_cluster()
    keeper = cluster.rpc.actor(1, Keeper)
    stream = keeper.fail.stream("this was not")
    keeper.keep(0).wait()  # whose answer follows the stream's error
    del stream


@pytest.mark.parametrize(
    "where", ["in_a_call", "in_a_callback", "through_a_callback", "in_a_stream"]
)
@case()
@before_shutdown
def test_an_error_that_nobody_reads_is_logged_once(cluster, where):
    logged, handler = [], logging.Handler(logging.ERROR)
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger().addHandler(handler)
    with pytest.raises(ValueError):
        start(1, fail, "this was read").wait()
    start_held("worker1", sleep_until_cancelled).cancel()
    globals()[f"fail_{where}"]()
    cluster.wait_until(lambda: logged, "the error to be logged")
    cluster.rpc.shutdown()
    assert len(logged) == 1 and "this was not" in logged[0]


@dist_init(
    world_size=3,
    requires=[Feature.ACTORS, Feature.FAILURE_DETECTION],
    clean_shutdown=False,
)
@on_rank_zero
def test_waiting_and_cancelling_when_the_callee_dies(cluster):
    first, second = start_held(), start("worker1", hold)
    with cluster.freeze(1):
        assert first.cancel()
    cluster.kill(1)
    assert cluster.rpc.wait([second]) == ([second], [])
    assert not second.cancel()
    assert isinstance(second.exception(), cluster.errors.worker_lost)
    assert_cancelled(first)
