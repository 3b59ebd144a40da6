"""What `rpc_async` returns: a torch future that can be chained and awaited."""

import asyncio
import os
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rpctest import Feature, current_cluster, dist_init
from rpctest.conformance.cases.support import (
    call,
    echo,
    fail,
    hold,
    on_rank_zero,
    own_name,
    posting_once_waiting,
)


def start(func, *args):
    return current_cluster().rpc.rpc_async("worker1", func, args=args)


@dist_init(world_size=2)
@on_rank_zero
def test_future_is_a_torch_future(cluster):
    future = start(echo, 1)
    assert isinstance(future, torch.Future)
    assert future.wait() == 1


@dist_init(world_size=2)
@on_rank_zero
def test_future_is_done_only_after_the_function(cluster):
    future = start(hold, "answer")
    cluster.wait("started")
    assert not future.done()
    cluster.post("release")
    cluster.wait_until(future.done, "the future, which nobody waits on")
    assert future.value() == "answer"


@dist_init(world_size=2)
@on_rank_zero
def test_waiting_twice_gives_the_same_object(cluster):
    future = start(list, "ab")
    assert future.wait() == ["a", "b"]
    assert future.wait() is future.wait()


@dist_init(world_size=2)
@on_rank_zero
def test_failed_future_raises_every_time(cluster):
    future = start(fail, "again and again")
    for read in (future.wait, future.wait, future.value):
        with pytest.raises(ValueError, match="again and again"):
            read()
    assert future.done()


@dist_init(world_size=2)
@on_rank_zero
def test_many_threads_wait_on_one_future(cluster):
    future = start(hold, 5)
    with ThreadPoolExecutor(4) as threads:
        waits = [threads.submit(future.wait) for _ in range(4)]
        cluster.wait_until(lambda: all(w.running() for w in waits), "four waiters")
        cluster.post("release")
    assert [wait.result() for wait in waits] == [5] * 4


@dist_init(world_size=2)
@on_rank_zero
def test_then_before_completion(cluster):
    chained = start(hold, 20).then(lambda done: done.wait() + 1)
    assert not chained.done()
    cluster.post("release")
    assert chained.wait() == 21


@dist_init(world_size=2)
@on_rank_zero
def test_then_after_completion(cluster):
    future = start(echo, 20)
    future.wait()
    assert future.then(lambda done: done.value() + 1).wait() == 21


@dist_init(world_size=2)
@on_rank_zero
def test_then_chains_in_order(cluster):
    future = start(hold, [])
    for step in range(30):
        future = future.then(lambda done, step=step: [*done.wait(), step])
    cluster.post("release")
    assert future.wait() == list(range(30))


@dist_init(world_size=2)
@on_rank_zero
def test_each_callback_of_a_future_runs_once(cluster):
    future, runs = start(hold), []
    branches = [future.then(lambda _, n=n: runs.append(n)) for n in range(5)]
    cluster.post("release")
    torch.futures.wait_all(branches)
    assert sorted(runs) == [0, 1, 2, 3, 4]


@dist_init(world_size=2)
@on_rank_zero
def test_done_callback_gets_the_completed_future(cluster):
    seen = queue.Queue()
    start(hold, "answer").add_done_callback(lambda done: seen.put(done.value()))
    cluster.post("release")
    assert seen.get() == "answer"


@dist_init(world_size=2)
@on_rank_zero
def test_callback_can_recover_from_an_error(cluster):
    def recover(done):
        try:
            return done.wait()
        except ValueError:
            return "recovered"

    assert start(fail, "the reason").then(recover).wait() == "recovered"


@dist_init(world_size=2)
@on_rank_zero
def test_error_flows_down_a_chain(cluster):
    chained = start(fail, "upstream").then(lambda f: f.wait()).then(lambda f: f.wait())
    with pytest.raises((ValueError, RuntimeError), match="upstream"):
        chained.wait()


@dist_init(world_size=2)
@on_rank_zero
def test_failing_callback_fails_only_its_own_future(cluster):
    future = start(hold, "answer")
    broken = future.then(lambda _: fail("in the callback"))
    sound = future.then(lambda done: done.wait())
    cluster.post("release")
    with pytest.raises((ValueError, RuntimeError), match="in the callback"):
        broken.wait()
    assert (future.wait(), sound.wait()) == ("answer", "answer")


@dist_init(world_size=2)
@on_rank_zero
def test_callback_can_make_a_blocking_call(cluster):
    chained = start(hold).then(lambda _: call("worker1", own_name))
    cluster.post("release")
    assert chained.wait() == "worker1"


@dist_init(world_size=2)
@on_rank_zero
def test_blocked_callback_holds_up_no_other_answer(cluster):
    entered, leave = threading.Event(), threading.Event()

    def block(_):
        entered.set()
        return leave.wait()

    blocked = start(hold).then(block)
    cluster.post("release")
    entered.wait()
    assert start(echo, 1).then(lambda done: done.wait()).wait() == 1
    leave.set()
    assert blocked.wait()


@dist_init(world_size=2)
@on_rank_zero
def test_callback_runs_with_the_grad_mode_that_attached_it(cluster):
    future = start(hold)
    with torch.no_grad():
        disabled = future.then(lambda _: torch.is_grad_enabled())
    enabled = future.then(lambda _: torch.is_grad_enabled())
    cluster.post("release")
    assert (disabled.wait(), enabled.wait()) == (False, True)


@dist_init(world_size=2)
@on_rank_zero
def test_wait_all_keeps_the_order_given(cluster):
    futures = [start(hold, "slow"), start(echo, "fast")]
    futures[1].wait()
    cluster.post("release")
    assert torch.futures.wait_all(futures) == ["slow", "fast"]


@dist_init(world_size=2)
@on_rank_zero
def test_wait_all_raises_an_error(cluster):
    with pytest.raises((ValueError, RuntimeError), match="one of two"):
        torch.futures.wait_all([start(echo, 1), start(fail, "one of two")])


@dist_init(world_size=2)
@on_rank_zero
def test_collect_all_mixes_remote_and_local_futures(cluster):
    local = torch.futures.Future()
    collected = torch.futures.collect_all([start(echo, "remote"), local])
    assert not collected.done()
    local.set_result("local")
    assert [future.wait() for future in collected.wait()] == ["remote", "local"]


@dist_init(world_size=2)
@on_rank_zero
def test_collect_all_never_returns_an_error_as_a_value(cluster):
    collected = torch.futures.collect_all([start(fail, "the reason")])
    with pytest.raises((ValueError, RuntimeError), match="the reason"):
        collected.wait()[0].wait()


@dist_init(world_size=2)
@on_rank_zero
def test_await_leaves_the_event_loop_running(cluster):
    async def main():
        asyncio.get_running_loop().call_soon(cluster.post, "release")
        return await start(hold, "answer")

    assert asyncio.run(main()) == "answer"


@dist_init(world_size=2)
@on_rank_zero
def test_await_raises_the_remote_error(cluster):
    async def main():
        await start(fail, "the reason")

    with pytest.raises(ValueError, match="the reason"):
        asyncio.run(main())


def interrupt_and_hold(caller_pid, flag):
    current_cluster().wait(flag)
    os.kill(caller_pid, signal.SIGINT)
    hold()


@dist_init(world_size=2)
@on_rank_zero
def test_ctrl_c_interrupts_every_kind_of_wait(cluster):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    waits = [
        lambda *request: cluster.rpc.rpc_sync(*request),
        lambda *request: cluster.rpc.rpc_async(*request).wait(),
        lambda *request: cluster.rpc.rpc_async(*request).then(echo).wait(),
    ]
    if Feature.RREFS in cluster.features:
        waits.append(lambda *request: cluster.rpc.remote(*request).to_here())
    for number, wait in enumerate(waits):
        flag = f"in wait {number}"
        with posting_once_waiting(flag), pytest.raises(KeyboardInterrupt):
            wait("worker1", interrupt_and_hold, (os.getpid(), flag))
        assert call("worker1", own_name) == "worker1"
    cluster.post("release")
