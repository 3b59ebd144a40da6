"""Signals, odd exceptions, frozen peers and huge counts cost only what they touch."""

import contextvars
import dataclasses
import signal
import threading

import numpy
import pytest
import torch

from rpctest import Feature, current_cluster, dist_init
from rpctest.conformance.cases.support import (
    NO_TIMEOUT,
    SHORT_TIMEOUT,
    call,
    echo,
    hold,
    make_asynchronous,
    on_rank_zero,
    own_name,
    posting_once_waiting,
)

MIB = 2**20


def start(worker, func, *args):
    return current_cluster().rpc.rpc_async(worker, func, args, timeout=NO_TIMEOUT)


# Signals


def signal_once_waiting():
    def send():
        current_cluster().wait("waiting")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    threading.Thread(target=send).start()


@dist_init(world_size=2)
@on_rank_zero
def test_signal_handler_makes_a_call_that_the_waiting_one_needs(cluster):
    def handle(number, frame):
        names.append(call("worker1", own_name))
        cluster.post("release")

    names = []
    signal.signal(signal.SIGUSR1, handle)
    signal_once_waiting()
    with posting_once_waiting("waiting"):
        assert call("worker1", hold, "answer") == "answer"
    assert names == ["worker1"]


@dist_init(world_size=2)
@on_rank_zero
def test_interrupted_call_leaves_later_ones_their_own_tensors(cluster):
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    signal_once_waiting()
    with pytest.raises(KeyboardInterrupt), posting_once_waiting("waiting"):
        call("worker1", hold, torch.zeros(MIB))
    cluster.post("release")
    for value in range(1, 5):
        assert call("worker1", echo, torch.full((MIB,), value)).eq(value).all()


# Exceptions


def refuse(*args, **kwargs):
    raise SystemExit("not allowed")


class Lenient(Exception):
    def __getattr__(self, name):
        return {"status": 500}.get(name)


class Strict(Exception):
    def __getattr__(self, name):
        return {"status": 500}[name]


class Unreadable(Exception):
    __getattribute__ = __str__ = __repr__ = refuse


class Unpicklable(Exception):
    __reduce__ = __reduce_ex__ = refuse


class Unchangeable(Exception):
    __setattr__ = add_note = __init_subclass__ = refuse


class Incomparable(Exception):
    __eq__ = __bool__ = __len__ = refuse
    __hash__ = None


class OddNotes(Exception):
    __notes__ = 7


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    text: str


ODD = [
    *(Lenient, Strict, Unreadable, Unpicklable),
    *(Unchangeable, Incomparable, OddNotes, Frozen),
]


def throw(kind):
    raise kind("it failed")


def name_of_error(wait):
    try:
        wait()
    except Exception as error:
        # One that cannot be read at all may come as another, which names it.
        is_stand_in = issubclass(type(error), RuntimeError)
        return str(error).partition(":")[0] if is_stand_in else type(error).__name__


@dist_init(world_size=2)
@on_rank_zero
def test_call_is_answered_whatever_its_exception_does(cluster):
    for kind in ODD:
        assert name_of_error(start("worker1", throw, kind).wait) == kind.__name__
    assert call("worker1", own_name) == "worker1"


@dist_init(world_size=2)
@on_rank_zero
def test_future_ends_whatever_a_callbacks_exception_does(cluster):
    for kind in ODD:
        future = start("worker1", hold)
        future.add_done_callback(lambda done, kind=kind: throw(kind))
        following = future.then(lambda done, kind=kind: throw(kind))
        cluster.post("release")
        assert name_of_error(following.wait) == kind.__name__


def fail_in_a_group():
    try:
        {}["key"]
    except KeyError as cause:
        members = [ValueError("first"), ExceptionGroup("inner", [OSError(2, "gone")])]
        raise ExceptionGroup("outer", members) from cause


@dist_init(world_size=2)
@on_rank_zero
def test_exception_group_keeps_its_members_and_its_cause(cluster):
    with pytest.raises(ExceptionGroup, match="outer") as caught:
        start("worker1", fail_in_a_group).then(lambda done: done.wait()).wait()
    first, inner = caught.value.exceptions
    assert (type(first), first.args) == (ValueError, ("first",))
    assert caught.value.subgroup(FileNotFoundError) and inner.exceptions[0].errno == 2
    assert repr(caught.value.__cause__) == "KeyError('key')"


# Thread state

label = contextvars.ContextVar("label", default=None)
entered = []


def leave_state_behind():
    label.set("left behind")
    for mode in torch.autocast("cpu"), torch.device("meta"), torch.inference_mode():
        entered.append(mode)
        mode.__enter__()


def state_of_thread():
    modes = torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()
    return label.get(), torch.ones(1).device.type, torch.is_grad_enabled(), *modes


@dist_init(world_size=2, rpc_options={"num_worker_threads": 2})
@on_rank_zero
def test_call_inherits_no_state_from_an_earlier_one(cluster):
    for _ in range(4):
        call("worker1", leave_state_behind)
    for _ in range(4):
        assert call("worker1", state_of_thread) == (None, "cpu", True, False, False)


@dist_init(world_size=2)
@on_rank_zero
def test_callback_runs_in_the_modes_of_the_code_that_attached_it(cluster):
    future = start("worker1", hold)
    with torch.autocast("cpu"), torch.inference_mode():
        inside = future.then(lambda done: state_of_thread())
    outside = future.then(lambda done: state_of_thread())
    cluster.post("release")
    assert inside.wait()[2:] == (False, True, True)
    assert outside.wait()[2:] == (True, False, False)


@dist_init(world_size=2)
@on_rank_zero
def test_future_is_complete_for_torch_inside_its_callback(cluster):
    future = start("worker1", hold, "answer")
    following = future.then(lambda done: torch.futures.wait_all([done]))
    cluster.post("release")
    assert following.wait() == ["answer"]


# Frozen peers, and size


def large_result():
    current_cluster().wait("frozen")
    return torch.ones(2 * MIB)


@dist_init(world_size=3, rpc_options={"num_worker_threads": 2}, timeout=120)
def test_frozen_caller_with_large_results_due_delays_nobody_else(cluster):
    if cluster.rank == 2:
        futures = [start("worker1", large_result) for _ in range(48)]
        cluster.post("asked")
        while futures:
            assert futures.pop(0).wait().sum() == 2 * MIB
    elif cluster.rank == 0:
        cluster.wait("asked")
        with cluster.freeze(2):
            cluster.post("frozen")
            for _ in range(5):
                assert call("worker1", large_result).sum() == 2 * MIB
            with pytest.raises(RuntimeError, match="timeout"):
                cluster.rpc.rpc_sync("worker2", own_name, timeout=SHORT_TIMEOUT)


@dist_init(world_size=2)
@on_rank_zero
def test_thousands_of_arrays_in_one_call(cluster):
    arrays = [numpy.full(17_000, n % 251, numpy.uint8) for n in range(9000)]
    assert call("worker1", sum_of_last, arrays) == sum_of_last(arrays)


def sum_of_last(arrays):
    return sum(int(array[-1]) for array in arrays)


def make_rrefs(count):
    return [current_cluster().rpc.RRef(number) for number in range(count)]


def fetch_last(rrefs):
    return rrefs[-1].to_here()


@dist_init(world_size=3, requires=[Feature.RREFS])
@on_rank_zero
def test_thousands_of_rrefs_in_one_call(cluster):
    assert call("worker2", fetch_last, call("worker1", make_rrefs, 3000)) == 2999


# Leaving

promised = torch.futures.Future()


def answer_later():
    current_cluster().post("called")
    return promised


@dist_init(world_size=2, setup_rpc=False, requires=[Feature.DYNAMIC_MEMBERSHIP])
def test_worker_that_leaves_a_dynamic_group_answers_a_deferred_call(cluster):
    for rank in range(2):
        if rank == cluster.rank:
            cluster.init_rpc(world_size=None)
        cluster.barrier()
    make_asynchronous(answer_later)
    if cluster.rank == 0:
        assert call("worker1", answer_later) == "answer"
        cluster.wait("left")
        cluster.rpc.shutdown()
        return
    cluster.wait("called")
    threading.Thread(
        target=lambda: (cluster.wait("leaving"), promised.set_result("answer"))
    ).start()
    with posting_once_waiting("leaving"):
        cluster.rpc.shutdown()
    cluster.post("left")
