"""A rebuilt actor never answers from an empty state without its holders being told."""

import asyncio
import threading

import pytest
import torch

from rpcbackends import autograd, rpc
from rpcbackends.errors import (
    ActorRestartedError,
    RpcCancelledError,
    RpcTimeoutError,
    WorkerLostError,
)
from tests.pools.support import Counter, Stage, add_through


def one(pool, cls=Counter, **options):
    return pool.actors(cls, workers=["worker0"], **options)[0]


def test_each_holder_gets_one_error(pool):
    counter = one(pool)
    holders = [rpc.actor("worker1", Counter) for _ in range(2)]
    for holder in holders:
        holder.hold(counter).wait()
    assert counter.add(500).wait() == 500
    pool.kill("worker0")
    pool.wait()  # so that worker1 knows
    with pytest.raises(ActorRestartedError, match="has lost its state"):
        rpc.rpc_sync("worker1", add_through, (counter,))
    assert rpc.rpc_sync("worker1", add_through, (counter,)) == 1
    adders = counter.add, *(holder.add_to_held for holder in holders)
    for count, add in enumerate(adders, 2):
        first, second = add(), add()
        assert isinstance(first.exception(), ActorRestartedError)
        assert second.wait() == count


@pytest.mark.parametrize("is_read", [True, False])
def test_a_failed_call_tells_only_whoever_reads_it(pool, is_read):
    counter = one(pool)
    rpc.wait([dying := counter.die()])
    if is_read:
        assert isinstance(dying.exception(), WorkerLostError)
    else:
        assert isinstance(counter.add().exception(), ActorRestartedError)
        dying.exception()
    assert counter.add().wait() == 1


def test_a_cancelled_call_does_not_use_up_the_error(pool):
    counter = one(pool)
    pool.kill("worker0")
    if counter.add().cancel():
        pool.wait()
        assert isinstance(counter.add().exception(), ActorRestartedError)
    assert counter.add().wait() == 1


def test_calls_wait_for_on_restart_in_order_and_block_no_loop(pool):
    may_go_on = threading.Event()

    def restore(handle):
        assert may_go_on.wait(120) and handle == counter
        counter.add(100)  # through the first handle, and not waited for

    async def use():
        tensor = torch.zeros(3)
        futures = counter.add(1), counter.bump(tensor), counter.add(1)
        tensor += 5
        numbers, cancelled = counter.countdown.stream(), counter.add(1000)
        with pytest.raises(RpcTimeoutError, match="worker0 was replaced"):
            await counter.add.options(timeout=0.05)(1000)
        with pytest.raises(WorkerLostError, match="event loop"):
            counter.add.remote()
        assert cancelled.cancel() and cancelled.cancelled()
        assert isinstance(cancelled.exception(), RpcCancelledError)
        may_go_on.set()
        assert [await future for future in futures] == [101, 3, 102]
        assert [number async for number in numbers][:2] == [102, 101]

    counter = one(pool, on_restart=restore)
    pool.kill("worker0")
    asyncio.run(use())
    assert counter.add.remote().to_here() == 103


def test_on_restart_is_tried_again_until_it_succeeds(pool):
    steps = [lambda c: c.add("x"), lambda c: c.die().wait(), lambda c: c.add(10)]
    counter = one(pool, on_restart=lambda handle: steps.pop(0)(handle))
    pool.kill("worker0")
    assert isinstance(counter.add().exception(), TypeError)
    assert rpc.rpc_sync("worker1", add_through, (counter,)) == 11


def test_a_rebuilt_actor_inherits_nothing_from_its_first_call(pool):
    modes = []
    stage = one(
        pool,
        Stage,
        args=(torch.nn.Linear(3, 1),),
        on_restart=lambda _: modes.append(torch.is_grad_enabled()),
    )
    pool.kill("worker0")
    with autograd.context() as context:
        autograd.backward(context, [stage.forward(torch.ones(3)).wait()])
        assert stage.gradient(context).wait().tolist() == [[1, 1, 1]]
    pool.kill("worker0")
    with torch.no_grad():
        stage.forward(torch.ones(3)).wait()
    assert modes == [True, True]


def test_a_closed_actor_is_not_rebuilt(pool):
    counter = one(pool, on_restart=pytest.fail)
    counter.close().wait()
    pool.kill("worker0")
    with pytest.raises(WorkerLostError):
        counter.add().wait()
