"""A deadline ends the wait, and nothing else."""

import contextlib
import re
import time

import pytest
import torch

from rpctest import current_cluster, dist_init
from rpctest.conformance.cases.support import (
    NO_TIMEOUT,
    SHORT_TIMEOUT,
    Tracked,
    call,
    echo,
    hold,
    on_rank_zero,
    own_name,
    wait_for_counter,
    wait_until_freed,
)

TIMED_OUT = re.compile("time ?out|timed out", re.IGNORECASE)
# Long enough for torch's runtime to start alone, as it uses the same deadline.
DEFAULT = {"rpc_timeout": 1}


@contextlib.contextmanager
def times_out_then_release(error_type=RuntimeError):
    with pytest.raises(error_type, match=TIMED_OUT):
        yield
    current_cluster().post("release")


def start_held(timeout, value=None):
    return current_cluster().rpc.rpc_async("worker1", hold, (value,), timeout=timeout)


@dist_init(world_size=1)
def test_default_timeout_is_a_minute(cluster):
    assert cluster.rpc_backend_options().rpc_timeout == 60


@dist_init(world_size=2)
@on_rank_zero
def test_sync_call_times_out(cluster):
    with times_out_then_release():
        cluster.rpc.rpc_sync("worker1", hold, timeout=SHORT_TIMEOUT)


@dist_init(world_size=2)
@on_rank_zero
def test_future_times_out_though_nobody_waits(cluster):
    future = start_held(SHORT_TIMEOUT)
    cluster.wait_until(future.done, "the timeout")
    with times_out_then_release():
        future.wait()


@dist_init(world_size=2)
@on_rank_zero
def test_timeout_does_not_come_early(cluster):
    start = time.monotonic()
    with times_out_then_release():
        start_held(0.3).wait()
    assert time.monotonic() - start >= 0.29  # clocks may round to milliseconds


@dist_init(world_size=2)
@on_rank_zero
def test_every_kind_of_timeout_is_an_rpc_timeout_error(cluster):
    pending = cluster.rpc.remote("worker1", hold)
    waits = [
        lambda: cluster.rpc.rpc_sync("worker1", hold, timeout=SHORT_TIMEOUT),
        lambda: start_held(SHORT_TIMEOUT).wait(),
        lambda: cluster.rpc.remote("worker1", hold, timeout=SHORT_TIMEOUT).to_here(),
        lambda: pending.to_here(timeout=SHORT_TIMEOUT),
        lambda: call("worker1", hold_briefly, "worker1"),
    ]
    for wait in waits:
        with pytest.raises(cluster.errors.timeout, match="worker1") as caught:
            wait()
        assert isinstance(caught.value, TimeoutError)
    cluster.post("release")


@dist_init(world_size=2)
@on_rank_zero
def test_link_is_usable_after_a_timeout(cluster):
    with pytest.raises(RuntimeError, match=TIMED_OUT):
        start_held(SHORT_TIMEOUT).wait()
    assert call("worker1", own_name) == "worker1"
    assert call("worker1", call, "worker0", own_name) == "worker0"
    cluster.post("release")


@dist_init(world_size=2)
@on_rank_zero
def test_late_answer_goes_to_no_one(cluster):
    future = start_held(SHORT_TIMEOUT, "late")
    with times_out_then_release():
        future.wait()
    assert [call("worker1", echo, number) for number in range(20)] == list(range(20))
    with pytest.raises(RuntimeError, match=TIMED_OUT):
        future.wait()


@dist_init(world_size=2)
@on_rank_zero
def test_each_call_has_its_own_deadline(cluster):
    patient, unlimited = start_held(600, "patient"), start_held(NO_TIMEOUT, "unlimited")
    with times_out_then_release():
        start_held(SHORT_TIMEOUT).wait()
    assert (patient.wait(), unlimited.wait()) == ("patient", "unlimited")


@dist_init(world_size=2)
@on_rank_zero
def test_many_calls_time_out_together(cluster):
    for future in [start_held(SHORT_TIMEOUT) for _ in range(40)]:
        with pytest.raises(RuntimeError, match=TIMED_OUT):
            future.wait()
    cluster.post("release")


@dist_init(world_size=1, rpc_options=DEFAULT)
def test_default_timeout_applies_unless_overridden(cluster):
    longer = cluster.rpc.rpc_async("worker0", hold, args=("longer",), timeout=600)
    never = cluster.rpc.rpc_async("worker0", hold, args=("never",), timeout=NO_TIMEOUT)
    with times_out_then_release():
        cluster.rpc.rpc_sync("worker0", hold)
    assert (longer.wait(), never.wait()) == ("longer", "never")


@dist_init(world_size=2)
@on_rank_zero
def test_callback_sees_a_timeout(cluster):
    with times_out_then_release():
        start_held(SHORT_TIMEOUT).then(lambda done: done.wait()).wait()


def hold_briefly(worker):
    current_cluster().rpc.rpc_sync(worker, hold, timeout=SHORT_TIMEOUT)


@dist_init(world_size=2)
@on_rank_zero
def test_timeout_of_a_nested_call_reaches_the_first_caller(cluster):
    with times_out_then_release():
        call("worker1", hold_briefly, "worker0")


@dist_init(world_size=2)
@on_rank_zero
def test_timeout_while_a_large_call_is_on_its_way(cluster):
    large = torch.ones(2**22)
    with times_out_then_release():
        start_held(0.002, large).wait()
    assert call("worker1", torch.sum, large).item() == 2**22


@dist_init(world_size=2)
@on_rank_zero
def test_fetch_can_be_repeated_after_its_timeout(cluster):
    rref = cluster.rpc.remote("worker1", hold, args=("value",))
    with times_out_then_release():
        rref.to_here(timeout=SHORT_TIMEOUT)
    assert rref.to_here() == "value"


@dist_init(world_size=2)
@on_rank_zero
def test_rref_whose_creation_timed_out_raises_when_fetched(cluster):
    rref = cluster.rpc.remote("worker1", hold, timeout=SHORT_TIMEOUT)
    with times_out_then_release(cluster.errors.timeout):
        rref.to_here()


@dist_init(world_size=1)
def test_remote_to_self_times_out(cluster):
    rref = cluster.rpc.remote("worker0", hold, timeout=SHORT_TIMEOUT)
    with times_out_then_release(cluster.errors.timeout):
        rref.to_here()
    assert cluster.rpc.remote("worker0", own_name).to_here() == "worker0"


class Slow:
    def answer(self):
        return hold()


@dist_init(world_size=2)
@on_rank_zero
def test_proxy_takes_a_timeout(cluster):
    rref = cluster.rpc.remote("worker1", Slow)
    with times_out_then_release():
        rref.rpc_sync(timeout=SHORT_TIMEOUT).answer()


def hold_an_rref(label):
    return hold(current_cluster().rpc.RRef(Tracked(label)))


@dist_init(world_size=2)
@on_rank_zero
def test_rref_in_a_late_answer_is_released(cluster):
    # A call that expires before it starts need not run, so this waits for no flag.
    future = cluster.rpc.rpc_async("worker1", hold_an_rref, ("late",), timeout=0.3)
    with times_out_then_release():
        future.wait()
    wait_until_freed("worker1", "late")
    wait_for_counter("worker1", "owned_rrefs", 0)
