"""A failure reaches the caller, says what happened, and harms nothing else."""

import errno
import os
import sys

import pytest
import torch

from rpctest import current_cluster, dist_init
from rpctest.conformance.cases.support import (
    call,
    echo,
    fail,
    hold,
    make_asynchronous,
    make_lock,
    on_rank_zero,
    own_name,
)


class AppError(Exception):
    pass


class QuotaError(Exception):
    """Its constructor does not take its `args`, which defeats plain pickling."""

    def __init__(self, used, *, limit):
        super().__init__(f"{used} of {limit} used")
        self.used, self.limit = used, limit


def throw(error_type, message):
    raise error_type(message)


class FailsToLoad:
    def __reduce__(self):
        return fail, ("cannot be rebuilt",)


def assert_link_works():
    assert call("worker1", own_name) == "worker1"


@dist_init(world_size=2)
@on_rank_zero
def test_error_keeps_its_type_and_text(exec_mode):
    with pytest.raises(ValueError, match="out of range"):
        exec_mode.call("worker1", fail, "out of range")


@dist_init(world_size=2)
@on_rank_zero
def test_builtin_error_types(cluster):
    for error_type in (
        KeyError,
        OSError,
        ZeroDivisionError,
        AssertionError,
        StopIteration,
    ):
        with pytest.raises(error_type, match="the reason") as caught:
            call("worker1", throw, error_type, "the reason")
        assert "worker1" in str(caught.value)
        assert "in throw" in str(caught.value)


@dist_init(world_size=2)
@on_rank_zero
def test_application_error_type(cluster):
    with pytest.raises(AppError, match="the reason"):
        call("worker1", throw, AppError, "the reason")


@dist_init(world_size=2)
@on_rank_zero
def test_error_names_the_worker_and_shows_its_traceback(cluster):
    with pytest.raises(ValueError, match="worker1") as caught:
        call("worker1", fail, "the reason")
    assert "support.py" in str(caught.value)
    assert "in fail" in str(caught.value)


@dist_init(world_size=2)
@on_rank_zero
def test_error_text_keeps_lines_and_unicode(cluster):
    with pytest.raises(ValueError, match="first línea ✓\nsecond line"):
        call("worker1", fail, "first línea ✓\nsecond line")


@dist_init(world_size=2)
@on_rank_zero
def test_os_error_keeps_its_attributes(cluster):
    path = os.path.join(os.devnull, "child")
    with pytest.raises(NotADirectoryError, match="worker1") as caught:
        call("worker1", open, path)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOTDIR, path)


def exceed_quota():
    raise QuotaError(12, limit=10)


@dist_init(world_size=2)
@on_rank_zero
def test_error_with_its_own_constructor_keeps_its_attributes(cluster):
    with pytest.raises(QuotaError, match="12 of 10 used") as caught:
        call("worker1", exceed_quota)
    assert (caught.value.used, caught.value.limit) == (12, 10)


def fail_holding_a_lock():
    error = AppError("the reason")
    error.lock = make_lock()
    raise error


@dist_init(world_size=2)
@on_rank_zero
def test_error_with_an_unpicklable_attribute_still_arrives(cluster):
    with pytest.raises(AppError, match="the reason"):
        call("worker1", fail_holding_a_lock)


@dist_init(world_size=2)
@on_rank_zero
def test_error_returned_as_a_value_is_not_raised(cluster):
    back = call("worker1", echo, ValueError("just data"))
    assert (type(back), back.args) == (ValueError, ("just data",))


@dist_init(world_size=2)
@on_rank_zero
def test_torch_operator_error(cluster):
    with pytest.raises(RuntimeError, match="size of tensor"):
        call("worker1", torch.add, torch.ones(2), torch.ones(3))


@dist_init(world_size=2)
@on_rank_zero
def test_wrong_arguments(cluster):
    with pytest.raises(TypeError, match="missing 1 required positional argument"):
        call("worker1", echo)


@dist_init(world_size=3)
@on_rank_zero
def test_error_crosses_nested_calls(cluster):
    with pytest.raises(ValueError, match="at the far end") as caught:
        call("worker1", call, "worker2", fail, "at the far end")
    assert "worker2" in str(caught.value)


@dist_init(world_size=1)
def test_error_in_a_call_to_self(cluster):
    with pytest.raises(ValueError, match="at home"):
        call("worker0", fail, "at home")


def fail_if_odd(number):
    return fail(f"odd {number}!") if number % 2 else number


@dist_init(world_size=2, rpc_options={"num_worker_threads": 2})
@on_rank_zero
def test_errors_reach_only_their_own_calls(cluster):
    futures = [cluster.rpc.rpc_async("worker1", fail_if_odd, (n,)) for n in range(20)]
    for number in range(0, 20, 2):
        assert futures[number].wait() == number
        with pytest.raises(ValueError, match=f"odd {number + 1}!"):
            futures[number + 1].wait()


@dist_init(world_size=2)
@on_rank_zero
def test_exit_in_a_function_fails_the_call_and_spares_the_worker(cluster):
    with pytest.raises((SystemExit, RuntimeError), match="giving up"):
        call("worker1", sys.exit, "giving up")
    assert_link_works()


@dist_init(world_size=2)
@on_rank_zero
def test_unknown_worker_name(cluster):
    for start in (cluster.rpc.rpc_sync, cluster.rpc.rpc_async, cluster.rpc.remote):
        with pytest.raises(RuntimeError, match="nobody"):
            start("nobody", own_name)
    with pytest.raises(RuntimeError, match="nobody"):
        cluster.rpc.get_worker_info("nobody")
    assert_link_works()


@dist_init(world_size=2)
@on_rank_zero
def test_unknown_rank(cluster):
    with pytest.raises(RuntimeError, match="57"):
        cluster.rpc.rpc_sync(57, own_name)


@dist_init(world_size=1)
def test_function_must_be_callable(cluster):
    with pytest.raises(TypeError, match="callable"):
        cluster.rpc.rpc_sync("worker0", "own_name")


@dist_init(world_size=2)
@on_rank_zero
def test_unpicklable_argument(cluster):
    with pytest.raises((TypeError, RuntimeError), match="lock"):
        call("worker1", echo, [torch.ones(1), make_lock()])
    assert call("worker1", echo, torch.zeros(2)).tolist() == [0, 0]


@dist_init(world_size=2)
@on_rank_zero
def test_unpicklable_result(cluster):
    with pytest.raises((TypeError, RuntimeError), match="lock"):
        call("worker1", make_lock)
    assert_link_works()


@dist_init(world_size=2)
@on_rank_zero
def test_unpicklable_values_raise_serialization_error(cluster):
    with pytest.raises(cluster.errors.serialization):
        call("worker1", echo, make_lock())
    with pytest.raises(cluster.errors.serialization):
        call("worker1", make_lock)


@dist_init(world_size=2)
@on_rank_zero
def test_argument_that_fails_to_load(cluster):
    with pytest.raises((ValueError, RuntimeError), match="cannot be rebuilt"):
        call("worker1", echo, FailsToLoad())
    assert_link_works()


@dist_init(world_size=2)
@on_rank_zero
def test_result_that_fails_to_load(cluster):
    with pytest.raises((ValueError, RuntimeError), match="cannot be rebuilt"):
        call("worker1", FailsToLoad)
    assert_link_works()


def known_to_the_caller_alone():
    return "ran"


@dist_init(world_size=2)
def test_function_missing_on_the_callee(cluster):
    if cluster.rank == 1:
        del globals()["known_to_the_caller_alone"]
    cluster.barrier()
    if cluster.rank == 0:
        with pytest.raises((AttributeError, RuntimeError), match="the_caller_alone"):
            call("worker1", known_to_the_caller_alone)
        assert_link_works()


def fail_before_the_future():
    fail("too early")


def fail_in_the_future():
    return current_cluster().rpc.rpc_async("worker0", fail, args=("too late",))


def return_no_future():
    return 3


@dist_init(world_size=2)
def test_async_execution_that_raises(cluster):
    make_asynchronous(fail_before_the_future)
    with pytest.raises((ValueError, RuntimeError), match="too early"):
        call(1 - cluster.rank, fail_before_the_future)


@dist_init(world_size=2)
def test_async_execution_whose_future_fails(cluster):
    make_asynchronous(fail_in_the_future)
    with pytest.raises((ValueError, RuntimeError), match="too late"):
        call(1 - cluster.rank, fail_in_the_future)


@dist_init(world_size=2)
def test_async_execution_without_a_future(cluster):
    make_asynchronous(return_no_future)
    with pytest.raises((TypeError, RuntimeError), match="Future"):
        call(1 - cluster.rank, return_no_future)


@dist_init(world_size=2)
@on_rank_zero
def test_wait_all_raises_without_waiting_for_the_rest(cluster):
    slow = cluster.rpc.rpc_async("worker1", hold, args=("slow",))
    failing = cluster.rpc.rpc_async("worker1", fail, args=("bad batch",))
    with pytest.raises(ValueError, match="bad batch"):
        torch.futures.wait_all([slow, failing])
    assert not slow.done()
    cluster.post("release")
    assert slow.wait() == "slow"
