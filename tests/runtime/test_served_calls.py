"""The life of served calls on real workers, where it needs this runtime's insides."""

import asyncio
import itertools
import random
import sqlite3
import sys
import threading
import time

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rpcbackends import rpc
from rpcbackends._group.peer import TO_SEND
from rpcbackends._protocol import messages
from rpcbackends._runtime import jobs
from rpcbackends._runtime.calling import streams
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.serving import producers
from rpcbackends.errors import RpcCancelledError, RpcTimeoutError
from rpctest import current_cluster, dist_init
from tests.ranks import on_rank_zero

RAN = []


def note(label, ballast=None):
    RAN.append(label)
    return label


async def note_later(label, ballast=None):
    note(label)
    await asyncio.sleep(0)
    return label


def note_each(label, ballast=None):
    yield from [note(label)] * 200


class Notes:
    note, later, each = map(staticmethod, (note, note_later, note_each))

    def hold(self):
        current_cluster().post("started")
        current_cluster().wait("release")

    def sleep(self, seconds, ballast):
        time.sleep(seconds)


def what_ran():
    return RAN


def other_peer():
    (peer,) = current_agent().group.linked()
    return peer


def credits_owed():
    return other_peer().credits._owed


def count_open():
    gauges = rpc.metrics().gauges
    queued = gauges["queued_calls"] + gauges["queued_actor_calls"]
    return queued + gauges["open_streams"] + len(rpc.calls_in_flight()) - 1


@pytest.mark.parametrize("seed", range(4))
@on_rank_zero()
def test_random_calls_run_at_most_once_and_leave_nothing_behind(cluster, seed):
    chance = random.Random(seed)
    actors = [rpc.actor(1, Notes, concurrency=n) for n in (1, 3)]
    futures, opened = {}, []
    for label in range(300):
        args = label, bytes(chance.choice([0, 0, 0, 100_000]))
        timeout, actor = chance.choice([0, 0, 0.0005, 0.005]), chance.choice(actors)
        kind = chance.choice(["plain", "actor", "stream"])
        if kind == "plain":
            func, drop = chance.choice([note, note_later]), chance.random() < 0.5
            futures[label] = rpc.rpc_async(
                1, func, args, {}, timeout, drop_expired=drop
            )
        elif kind == "actor":
            method = chance.choice([actor.note, actor.later])
            futures[label] = method.options(timeout=timeout)(*args)
        else:
            opened.append(actor.each.stream(*args))
        if futures and chance.random() < 0.3:
            futures[chance.choice(list(futures)[-5:])].cancel()
        if opened and chance.random() < 0.3:
            opened.pop(0).close()
    for stream in opened:
        stream.close()
    errors = {label: future.exception() for label, future in futures.items()}
    for actor in actors:
        actor.close().wait()
    cluster.wait_until(lambda: not rpc.rpc_sync(1, count_open), "every job to end")

    ran = rpc.rpc_sync(1, what_ran)
    assert len(ran) == len(set(ran))
    for label, error in errors.items():
        assert isinstance(error, RpcCancelledError | RpcTimeoutError | None)
        if "never started" in str(error):
            assert label not in ran
        elif error is None:
            assert label in ran and futures[label].wait() == label
    cluster.wait_until(
        lambda: rpc.rpc_sync(1, credits_owed) == other_peer().credits._spent,
        "the two sides' accounts of credits to agree",
    )


@on_rank_zero()
def test_a_cancelled_call_leaves_an_actors_queue_at_once(cluster):
    actor = rpc.actor(1, Notes)
    held = actor.hold()
    cluster.wait("started")
    futures = [actor.note(n) for n in range(10)]
    for future in futures[3:]:
        future.cancel()
    assert rpc.rpc_sync(1, rpc.metrics).actors[0].queued == 3
    cluster.post("release")
    assert torch.futures.wait_all([held, *futures[:3]]) == [None, 0, 1, 2]


@on_rank_zero(rpc_options={"rpc_timeout": 2})
def test_a_caller_that_a_healthy_actor_holds_back_does_not_time_out():
    # The first few use up the credits, which come back only after three seconds.
    actor, large = rpc.actor(1, Notes), torch.zeros(64 << 20, dtype=torch.uint8)
    futures = [actor.sleep(0.1, None) for _ in range(30)]
    futures += [actor.sleep(0, large) for _ in range(4)]
    assert torch.futures.wait_all(futures) == [None] * 34


@on_rank_zero()
def test_a_send_that_raises_leaves_no_gap_in_an_actors_calls(monkeypatch):
    def fail(*args):
        raise MemoryError

    actor = rpc.actor(1, Notes)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(other_peer(), "send", fail)
        actor.note("lost")
    assert actor.note("next").wait(20) == "next"
    assert rpc.debug_counters()["calls_in_flight"] == 0


async def hold_the_loop():
    Notes().hold()


def work_then_make_a_coroutine():
    note("work")
    current_cluster().post("worked")
    return note_later("coroutine")


@on_rank_zero()
def test_a_function_that_worked_before_making_its_coroutine_has_started(cluster):
    held = rpc.rpc_async(1, hold_the_loop)
    cluster.wait("started")
    late = rpc.rpc_async(1, work_then_make_a_coroutine, timeout=2, drop_expired=True)
    cluster.wait("worked")
    assert "never started" not in str(late.exception())
    cluster.post("release")
    held.wait()
    cluster.wait_until(lambda: not rpc.rpc_sync(1, count_open), "every job to end")
    assert rpc.rpc_sync(1, what_ran) == ["work", "coroutine"]


def return_a_cycle_to_a_slow_caller():
    peer, cycle = other_peer(), []
    peer.is_behind, peer.has_room = True, lambda limits: limits is not TO_SEND
    cycle.append(cycle)
    return cycle


@on_rank_zero()
def test_a_result_that_holds_itself_reaches_a_caller_that_is_behind():
    cycle = rpc.rpc_sync(1, return_a_cycle_to_a_slow_caller)
    assert cycle[0] is cycle


def fail_when_released():
    Notes().hold()
    raise ValueError("nobody saw this")


def is_error_read(rref):
    return rref._handle.value.failure.is_read


@on_rank_zero()
def test_a_fetch_that_timed_out_has_not_read_the_error(cluster):
    rref = rpc.remote(1, fail_when_released)
    with pytest.raises(RpcTimeoutError):
        rref.to_here(0.05)
    cluster.wait_until(
        lambda: rpc.rpc_sync(1, has_fetch_timed_out), "the owner's clock to agree"
    )
    cluster.post("release")
    cluster.wait_until(lambda: not rpc.rpc_sync(1, count_open), "every job to end")
    assert not rpc.rpc_sync(1, is_error_read, (rref,))
    with pytest.raises(ValueError):
        rref.to_here()
    assert rpc.rpc_sync(1, is_error_read, (rref,))


def has_fetch_timed_out():
    waiting = list(current_agent().jobs.unanswered.values())
    return any(job.has_timed_out(time.monotonic()) for job in waiting)


@dist_init(world_size=1, setup_rpc=False)
def test_a_stop_goes_on_past_a_step_that_raises(cluster):
    interval = sys.getswitchinterval()
    cluster.init_rpc()
    current_agent().on_stop.insert(0, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rpc.shutdown()
    assert sys.getswitchinterval() == interval


def answer_when_released():
    Notes().hold()
    return "shared"


class SharedLoad:
    task = None

    async def get(self):
        self.task = self.task or asyncio.create_task(self._load())
        try:
            return await asyncio.shield(self.task)
        except asyncio.CancelledError:
            current_cluster().post("cancelled")
            raise

    async def _load(self):
        return await rpc.rpc_async(0, answer_when_released), rpc.cancelled()


@on_rank_zero()
def test_a_cancel_spares_a_task_that_serves_other_callers_too(cluster):
    actor = rpc.actor(1, SharedLoad, concurrency=2)
    first = actor.get()
    cluster.wait("started")
    first.cancel()
    cluster.wait("cancelled")
    cluster.post("release")
    assert actor.get().wait() == ("shared", False)


def wait_to_be_cancelled():
    current_cluster().post("started")
    current_cluster().wait_until(rpc.cancelled, "the cancel")
    current_cluster().post("cancelled")


async def gather_a_call():
    async def call():
        await rpc.rpc_async(0, wait_to_be_cancelled)

    await asyncio.gather(call())


@on_rank_zero()
def test_a_cancel_reaches_the_calls_of_gathered_tasks(cluster):
    outer = rpc.rpc_async(1, gather_a_call)
    cluster.wait("started")
    assert outer.cancel()
    cluster.wait("cancelled")


class WithoutGradients:
    def __init__(self):
        torch.set_grad_enabled(False)
        self.everyone = threading.Barrier(3)

    def is_recording(self):
        self.everyone.wait()
        return torch.is_grad_enabled()


@on_rank_zero()
def test_each_thread_of_an_actor_has_its_constructors_grad_mode():
    actor = rpc.actor(1, WithoutGradients, concurrency=3)
    assert (
        torch.futures.wait_all([actor.is_recording() for _ in range(3)]) == [False] * 3
    )


class HeldInLoading:
    def __reduce__(self):
        return Notes().hold, ()


@on_rank_zero()
def test_a_cancel_that_comes_too_late_says_so_to_every_thread(cluster, monkeypatch):
    future = rpc.rpc_async(1, HeldInLoading)
    cluster.wait("started")  # so it has been answered, but is not done
    pending, entered, answers = current_agent().pending, threading.Event(), []
    leave, cancel = threading.Event(), pending.cancel

    def cancel_slowly(*args, **kwargs):
        if not entered.is_set():
            entered.set()
            leave.wait()
        return cancel(*args, **kwargs)

    monkeypatch.setattr(pending, "cancel", cancel_slowly)
    first = threading.Thread(target=lambda: answers.append(future.cancel()))
    first.start()
    entered.wait()
    cluster.post("release")
    assert future.wait() is None
    answers.append(future.cancel())
    leave.set()
    first.join()
    assert answers == [False, False]


def rows(count):
    connection = sqlite3.connect(":memory:")  # which refuses any other thread
    connection.execute("create table t (n)")
    connection.executemany("insert into t values (?)", zip(range(count)))
    return connection.execute("select n from t")


@on_rank_zero(rpc_options={"num_worker_threads": 2, "max_worker_threads": 2})
def test_paused_generators_keep_their_threads_but_not_the_pools_slots():
    cursors = [rpc.stream(1, rows, (300,)) for _ in range(8)]
    assert list(zip(*cursors, strict=True)) == [((n,),) * 8 for n in range(300)]


async def count_beside_another_task():
    def multiply():
        x = torch.ones(2, 2, requires_grad=True)
        return x @ x

    async def other():
        multiply()

    saved, task = [], asyncio.create_task(other())
    with (
        FlopCounterMode(display=False) as counter,
        torch.autograd.graph.saved_tensors_hooks(saved.append, id),
    ):
        await task
        multiply()
    return counter.get_total_flops(), len(saved)


@on_rank_zero()
def test_a_coroutines_modes_and_hooks_see_no_other_task():
    flops, saved = rpc.rpc_sync(1, count_beside_another_task)
    assert flops == 16
    if hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        assert saved == 2


async def silent():
    yield 0
    await asyncio.to_thread(current_cluster().wait, "release")
    yield 1


LEASE = 0.5


def join_with_a_short_lease(cluster, monkeypatch):
    for module in messages, jobs, producers, streams:
        monkeypatch.setattr(module, "STREAM_LEASE_SECONDS", LEASE)
    monkeypatch.setattr(streams, "_RENEWAL_SECONDS", LEASE / 10)
    cluster.init_rpc(world_size=None)
    cluster.barrier()


@dist_init(world_size=2, setup_rpc=False)
def test_a_forgotten_stream_holds_up_a_shutdown_only_for_its_lease(
    cluster, monkeypatch
):
    join_with_a_short_lease(cluster, monkeypatch)
    if cluster.rank == 0:
        stream = rpc.stream(1, itertools.count)
        next(stream)
        cluster.post("opened")
        cluster.wait("left")
        with pytest.raises(RuntimeError, match="worker1"):
            list(stream)
        rpc.shutdown()
    else:
        cluster.wait("opened")
        rpc.shutdown(timeout=20)
        cluster.post("left")


@dist_init(world_size=2, setup_rpc=False)
def test_the_lease_does_not_run_out_while_the_reader_waits(cluster, monkeypatch):
    join_with_a_short_lease(cluster, monkeypatch)
    if cluster.rank == 0:
        assert list(rpc.stream(1, silent)) == [0, 1]
    else:
        agent = current_agent()
        jobs_here = agent.jobs.unanswered
        cluster.wait_until(
            lambda: any(j.ack.items and j.ack.is_waiting for j in jobs_here.values()),
            "the reader to say that it waits",
        )
        with pytest.raises(RpcTimeoutError):
            agent.wait_until_finished(2 * LEASE)
        cluster.post("release")
    rpc.shutdown()
