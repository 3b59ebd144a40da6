"""What can be called, where it runs, and how often."""

import collections
import functools
import operator
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rpctest import Feature, current_cluster, dist_init
from rpctest.conformance.cases.support import (
    NO_TIMEOUT,
    call,
    echo,
    hold,
    make_asynchronous,
    on_rank_zero,
    own_name,
)

SETTING = "as imported"
RUNS = []
MEETING = threading.Barrier(4)
PROMISES = []


def describe(first, second="default", *rest, flag=False, **extra):
    return first, second, rest, flag, extra


def read_setting():
    return SETTING


def scale_and_shift(tensor: torch.Tensor, scale: int, shift: float = 0.5):
    return tensor * scale + shift


class Greeter:
    def __init__(self, greeting):
        self.greeting = greeting
        self.made_on = own_name()

    def greet(self, punctuation):
        return f"{self.greeting}, {own_name()}{punctuation}"

    @classmethod
    def class_name(cls):
        return cls.__name__, own_name()

    @staticmethod
    def double(number):
        return 2 * number, own_name()


@dist_init(world_size=2)
@on_rank_zero
def test_function_runs_in_the_callee_process(cluster):
    assert cluster.rpc.rpc_sync("worker1", own_name) == "worker1"
    assert cluster.rpc.rpc_sync("worker1", os.getpid) != os.getpid()


@dist_init(world_size=2)
@on_rank_zero
def test_torch_operator(exec_mode):
    result = exec_mode.call("worker1", torch.add, torch.ones(2), torch.ones(2), alpha=3)
    assert result.tolist() == [4, 4]


@dist_init(world_size=2)
@on_rank_zero
def test_python_builtin(cluster):
    assert cluster.rpc.rpc_sync("worker1", sorted, args=([3, 1, 2],)) == [1, 2, 3]
    assert cluster.rpc.rpc_sync("worker1", operator.mul, args=(6, 7)) == 42


@dist_init(world_size=2)
@on_rank_zero
def test_positional_and_keyword_arguments(exec_mode):
    assert exec_mode.call("worker1", describe, 1) == (1, "default", (), False, {})
    found = exec_mode.call("worker1", describe, 1, 2, 3, flag=True, colour="red")
    assert found == (1, 2, (3,), True, {"colour": "red"})


@dist_init(world_size=2)
@on_rank_zero
def test_every_parameter_can_be_named(cluster):
    named = {"to": "worker1", "func": pow, "args": (2,), "kwargs": {"exp": 5}}
    assert cluster.rpc.rpc_sync(**named, timeout=30) == 32
    assert cluster.rpc.rpc_async(**named, timeout=30).wait() == 32
    if Feature.RREFS in cluster.features:
        assert cluster.rpc.remote(**named, timeout=30).to_here() == 32


@dist_init(world_size=2)
@on_rank_zero
def test_destination_by_name_rank_or_info(cluster):
    for destination in ("worker1", 1, cluster.rpc.get_worker_info("worker1")):
        assert cluster.rpc.rpc_sync(destination, own_name) == "worker1"
        assert cluster.rpc.rpc_async(destination, own_name).wait() == "worker1"
        if Feature.RREFS in cluster.features:
            assert cluster.rpc.remote(destination, own_name).to_here() == "worker1"


@dist_init(world_size=2)
@on_rank_zero
def test_class_as_the_function(cluster):
    greeter = cluster.rpc.rpc_sync("worker1", Greeter, args=("Hello",))
    assert type(greeter) is Greeter
    assert (greeter.greeting, greeter.made_on) == ("Hello", "worker1")


@dist_init(world_size=2)
@on_rank_zero
def test_bound_method_takes_its_instance_along(cluster):
    method = Greeter("Hello").greet
    assert cluster.rpc.rpc_sync("worker1", method, args=("!",)) == "Hello, worker1!"


@dist_init(world_size=2)
@on_rank_zero
def test_class_and_static_methods(cluster):
    assert call("worker1", Greeter.class_name) == ("Greeter", "worker1")
    assert call("worker1", Greeter.double, 4) == (8, "worker1")


@dist_init(world_size=2)
@on_rank_zero
def test_partial(cluster):
    func = functools.partial(describe, "bound", flag=True)
    assert call("worker1", func, "free") == ("bound", "free", (), True, {})


@dist_init(world_size=2)
@on_rank_zero
def test_lambda(cluster):
    assert call("worker1", lambda n: (own_name(), n + 1), 1) == ("worker1", 2)


@dist_init(world_size=2)
@on_rank_zero
def test_closure_carries_its_current_variables(cluster):
    def shift(tensor):
        return tensor + offset

    offset = torch.tensor([1, 2])
    assert call("worker1", shift, torch.tensor(10)).tolist() == [11, 12]
    offset = torch.tensor([5, 6])
    assert call("worker1", shift, torch.tensor(10)).tolist() == [15, 16]


@dist_init(world_size=2)
def test_script_function(cluster, exec_mode):
    scripted = torch.jit.script(scale_and_shift)
    cluster.barrier()
    peer, ones = cluster.name(1 - cluster.rank), torch.ones(2)
    assert exec_mode.call(peer, scripted, ones, 2).tolist() == [2.5, 2.5]
    assert exec_mode.call(peer, scripted, ones, scale=3, shift=1.0).tolist() == [4, 4]
    cluster.barrier()


class Tally:
    def __init__(self, start: int):
        self.total = start

    def plus(self, amount: int) -> int:
        return self.total + amount


@dist_init(world_size=2)
def test_script_class_as_the_function(cluster):
    scripted = torch.jit.script(Tally)
    cluster.barrier()
    tally = call(1 - cluster.rank, scripted, 40)
    assert type(tally) is Tally and tally.plus(2) == 42


class Scale(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.register_buffer("factor", torch.tensor(factor))

    def forward(self, tensor):
        return tensor * self.factor


@dist_init(world_size=2)
@on_rank_zero
def test_method_of_a_scripted_module_is_refused_at_the_call(cluster):
    module = torch.jit.script(Scale(2.0))
    with pytest.raises(Exception, match="pickle.*ScriptMethod"):
        cluster.rpc.rpc_async("worker1", module.forward, args=(torch.tensor(3.0),))
    assert call("worker1", own_name) == "worker1"


@dist_init(world_size=2)
def test_importable_function_sees_the_callee_globals(cluster):
    global SETTING
    SETTING = f"set by rank {cluster.rank}"
    cluster.barrier()
    other = 1 - cluster.rank
    assert cluster.rpc.rpc_sync(other, read_setting) == f"set by rank {other}"


@dist_init(world_size=1)
def test_call_to_self(cluster):
    assert cluster.rpc.rpc_sync("worker0", os.getpid) == os.getpid()
    assert cluster.rpc.rpc_async("worker0", own_name).wait() == "worker0"


@dist_init(world_size=3)
@on_rank_zero
def test_nested_call_to_a_third_worker(cluster):
    assert call("worker1", call, "worker2", own_name) == "worker2"


def bounce(remaining):
    cluster = current_cluster()
    if remaining == 0:
        return [cluster.rank]
    return [cluster.rank, *call(1 - cluster.rank, bounce, remaining - 1)]


@dist_init(world_size=2)
@on_rank_zero
def test_nested_calls_back_and_forth(cluster):
    assert call("worker1", bounce, 3) == [1, 0, 1, 0]


@dist_init(world_size=2, rpc_options={"num_worker_threads": 2})
@on_rank_zero
def test_nesting_deeper_than_the_thread_pool(cluster):
    assert call("worker1", bounce, 29) == [1, 0] * 15


def count_leaves(depth):
    if depth == 0:
        return 1
    cluster = current_cluster()
    halves = [
        cluster.rpc.rpc_async(1 - cluster.rank, count_leaves, args=(depth - 1,))
        for _ in range(2)
    ]
    return sum(torch.futures.wait_all(halves))


@dist_init(world_size=2, rpc_options={"num_worker_threads": 2})
@on_rank_zero
def test_nested_wait_all_wider_than_the_thread_pool(cluster):
    assert call("worker1", count_leaves, 4) == 16


@dist_init(world_size=4, rpc_options={"num_worker_threads": 2})
def test_all_to_all_with_more_workers_than_threads(cluster):
    futures = [cluster.rpc.rpc_async(rank, own_name) for rank in range(4)]
    names = [future.wait() for future in futures]
    assert names == ["worker0", "worker1", "worker2", "worker3"]


def meet_the_others():
    return MEETING.wait()


@dist_init(world_size=2)
@on_rank_zero
def test_calls_run_side_by_side(cluster):
    futures = [cluster.rpc.rpc_async("worker1", meet_the_others) for _ in range(4)]
    assert sorted(future.wait() for future in futures) == [0, 1, 2, 3]


@dist_init(world_size=2)
@on_rank_zero
def test_blocked_call_holds_up_no_other(cluster):
    blocked = cluster.rpc.rpc_async("worker1", hold, args=("late",))
    cluster.wait("started")
    assert call("worker1", echo, "early") == "early"
    cluster.post("release")
    assert blocked.wait() == "late"


def record(number):
    RUNS.append(number)
    return number


def count_runs():
    return collections.Counter(RUNS)


@dist_init(world_size=2)
@on_rank_zero
def test_each_call_runs_exactly_once(cluster):
    futures = [cluster.rpc.rpc_async("worker1", record, args=(n,)) for n in range(50)]
    waits = [future.wait for future in futures]
    if Feature.RREFS in cluster.features:
        rrefs = [cluster.rpc.remote("worker1", record, (n,)) for n in range(50, 60)]
        waits += [rref.to_here for rref in rrefs]
    assert [wait() for wait in waits] == list(range(len(waits)))
    assert call("worker1", count_runs) == dict.fromkeys(range(len(waits)), 1)


@dist_init(world_size=2)
@on_rank_zero
def test_call_runs_though_its_future_is_dropped(cluster):
    cluster.rpc.rpc_async("worker1", record, args=(7,))
    cluster.wait_until(lambda: call("worker1", count_runs) == {7: 1}, "the call")


@dist_init(world_size=2)
def test_burst_of_calls_in_both_directions(cluster):
    numbers = [(cluster.rank, n) for n in range(1500)]
    peer = 1 - cluster.rank
    futures = [cluster.rpc.rpc_async(peer, echo, args=(n,)) for n in numbers]
    assert [future.wait() for future in futures] == numbers


@dist_init(world_size=2)
@on_rank_zero
def test_threads_each_get_their_own_answers(cluster):
    def converse(thread):
        return [call("worker1", echo, (thread, n)) for n in range(10)]

    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(converse, range(6)))
    assert answers == [[(thread, n) for n in range(10)] for thread in range(6)]


def ask_and_shout(worker):
    future = current_cluster().rpc.rpc_async(worker, own_name)
    return future.then(lambda done: done.wait().upper())


def promise():
    PROMISES.append(future := torch.futures.Future())
    return future


def count_promises():
    return len(PROMISES)


def keep_promises(value):
    while PROMISES:
        PROMISES.pop().set_result(value)


@dist_init(world_size=2)
def test_async_execution_answers_with_the_future_value(cluster):
    make_asynchronous(ask_and_shout)
    if cluster.rank == 0:
        request = ("worker1", ask_and_shout, ("worker0",))
        assert cluster.rpc.rpc_sync(*request) == "WORKER0"
        assert cluster.rpc.rpc_async(*request).wait() == "WORKER0"
        if Feature.RREFS in cluster.features:
            assert cluster.rpc.remote(*request).to_here() == "WORKER0"


@dist_init(world_size=2, rpc_options={"num_worker_threads": 2})
def test_async_execution_batches_more_calls_than_threads(cluster):
    make_asynchronous(promise)
    if cluster.rank == 0:
        futures = [
            cluster.rpc.rpc_async("worker1", promise, timeout=NO_TIMEOUT)
            for _ in range(20)
        ]
        cluster.wait_until(lambda: call("worker1", count_promises) == 20, "a batch")
        assert not any(future.done() for future in futures)
        call("worker1", keep_promises, "kept")
        assert [future.wait() for future in futures] == ["kept"] * 20


@dist_init(world_size=2)
@on_rank_zero
def test_call_in_flight_is_listed_until_it_ends(cluster):
    assert cluster.rpc.calls_in_flight() == []
    future = cluster.rpc.rpc_async("worker1", hold)
    cluster.wait("started")
    (listed,) = cluster.rpc.calls_in_flight()
    assert (listed.direction, listed.peer) == ("outgoing", "worker1")
    assert "hold" in listed.function
    assert cluster.counters()["calls_in_flight"] == 1
    cluster.post("release")
    future.wait()
    cluster.wait_until(lambda: cluster.counters()["calls_in_flight"] == 0, "no calls")
