"""Deaths, deadlines and interrupts during a pass, and contexts that must not linger."""

import os
import signal
import threading

import pytest
import torch

from rpcbackends import autograd, rpc
from rpcbackends._runtime.current import current_agent
from rpcbackends.autograd.extension import current_autograd
from rpcbackends.errors import RpcTimeoutError, ShutdownError, WorkerLostError
from rpctest import current_cluster, dist_init
from tests.autograd.support import (
    call,
    context_count,
    gradient_of,
    leaf,
    wait_in_backward,
)
from tests.ranks import on_rank_zero


def running_passes():
    return current_autograd().count_running_passes()


def residual(rank, function, x, *args):
    """A shape of graph that makes the worker which runs this wait at a gate."""
    shared = x * 2
    return shared + call(rank, function, shared, *args)


def direct(rank, function, x, *args):
    return call(rank, function, x * 2, *args)


def once_reached(action):
    def wait_then_act():
        current_cluster().wait("reached")
        action()

    thread = threading.Thread(target=wait_then_act)
    thread.start()
    return thread


def stuck_on_rank_two(shape, x):
    return shape(1, lambda x: shape(2, wait_in_backward, x, "reached", "go"), x).sum()


SHAPES = pytest.mark.parametrize("shape", [direct, residual])


@SHAPES
@on_rank_zero(world_size=3)
def test_a_death_two_hops_away_ends_the_pass_everywhere(cluster, shape):
    with autograd.context() as context_id:
        loss = stuck_on_rank_two(shape, leaf(1))
        killer = once_reached(lambda: cluster.kill(2))
        with pytest.raises(WorkerLostError) as caught:
            autograd.backward(context_id, [loss])
        killer.join()
        assert caught.value.worker == "worker2"
        cluster.wait_until(lambda: not call(1, running_passes), "the end on worker1")


@SHAPES
@on_rank_zero(world_size=3)
def test_ctrl_c_aborts_the_pass_and_leaves_the_context_usable(cluster, shape):
    x, other = leaf(1), leaf(1)
    with autograd.context() as context_id:
        loss = stuck_on_rank_two(shape, x)
        presser = once_reached(lambda: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            autograd.backward(context_id, [loss])
        presser.join()
        for rank in (0, 1, 2):
            cluster.wait_until(lambda r=rank: not call(r, running_passes), "the abort")
        cluster.post("go")
        autograd.backward(context_id, [call(2, torch.mul, other, 3).sum()])
        assert (gradient_of(context_id, x), gradient_of(context_id, other)) == (
            None,
            [3],
        )


@SHAPES
@on_rank_zero(world_size=3)
def test_a_silent_worker_times_the_pass_out(cluster, shape):
    with autograd.context() as context_id:
        loss = stuck_on_rank_two(shape, leaf(1))
        options = current_agent().options
        usual, options.rpc_timeout = options.rpc_timeout, 0.3
        with pytest.raises(RpcTimeoutError, match="waiting for worker1, worker2"):
            autograd.backward(context_id, [loss])
        options.rpc_timeout = usual
        cluster.post("go")


@on_rank_zero(world_size=3, clean_shutdown=False)
def test_shutdown_ends_a_waiting_pass(cluster):
    with autograd.context() as context_id:
        loss = stuck_on_rank_two(residual, leaf(1))
        stopper = once_reached(lambda: rpc.shutdown(graceful=False))
        with pytest.raises(ShutdownError):
            autograd.backward(context_id, [loss])
    cluster.post("go")
    stopper.join()


@on_rank_zero(world_size=3, clean_shutdown=False)
def test_a_failure_during_shutdown_is_put_down_to_the_shutdown(cluster):
    leaving, ended = current_agent().leaving, threading.Event()
    say_goodbye = leaving.say_goodbye

    def lose_a_peer_first(why):
        cluster.kill(2)
        ended.wait()
        say_goodbye(why)

    leaving.say_goodbye = lose_a_peer_first
    with autograd.context() as context_id:
        loss = stuck_on_rank_two(residual, leaf(1))
        stopper = once_reached(lambda: rpc.shutdown(graceful=False))
        with pytest.raises(RuntimeError) as caught:
            autograd.backward(context_id, [loss])
    ended.set()
    stopper.join()
    assert caught.type is ShutdownError


@on_rank_zero(world_size=3)
def test_the_death_of_a_worker_outside_the_pass_fails_nothing(cluster):
    def kill_then_go_on():
        cluster.kill(2)
        cluster.wait_until_node_failure(2)
        cluster.post("go")

    x = leaf(1)
    with autograd.context() as context_id:
        call(2, torch.mul, x, 5)
        loss = residual(1, wait_in_backward, x, "reached", "go").sum()
        killer = once_reached(kill_then_go_on)
        autograd.backward(context_id, [loss])
        killer.join()
        assert gradient_of(context_id, x) == [4]


class Broken(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise KeyError("no gradient today")


@on_rank_zero(world_size=3)
def test_an_error_keeps_its_type_and_opens_the_gates_on_the_way(cluster):
    with autograd.context() as context_id:
        loss = residual(1, lambda x: residual(2, lambda x: Broken.apply(x), x), leaf(1))
        with pytest.raises(KeyError, match="(?s)no gradient today.*worker2"):
            autograd.backward(context_id, [loss.sum()])
        cluster.wait_until(lambda: not call(1, running_passes), "the end on worker1")


@dist_init(world_size=3)
def test_the_death_of_the_opener_releases_its_context_and_pass(cluster):
    if cluster.rank == 0:
        with autograd.context() as context_id:
            autograd.backward(context_id, [stuck_on_rank_two(residual, leaf(1))])
    cluster.wait("reached")
    assert context_count() == running_passes() == 1
    cluster.post(f"checked{cluster.rank}")
    if cluster.rank == 1:
        cluster.wait("checked2")
        cluster.kill(0)
    cluster.wait_until(lambda: not context_count(), "the release")
    cluster.post("go")


@pytest.mark.parametrize("opener_knows", [True, False])
@dist_init(world_size=3)
def test_a_context_is_released_behind_a_dead_caller(cluster, opener_knows):
    if cluster.rank == 0:
        with autograd.context():
            assert call(1, call, 2, context_count) == 1
            if opener_knows:
                cluster.kill(1)
                context = current_autograd().contexts.all()[0]
                cluster.wait_until(lambda: len(context.callees) == 2, "the adoption")
            else:
                cluster.freeze(1)  # it dies holding the release
        if not opener_knows:
            cluster.kill(1)
        cluster.wait_until(lambda: not call(2, context_count), "the release")
    cluster.barrier()


def delay_next_call():
    """Hold the next call in a context, as a slow link would, until its release."""
    extension = current_autograd()
    serve_call, closed = extension.serve_call, extension.contexts._closed

    def serve_late(site, note):
        extension.serve_call = serve_call
        current_cluster().wait_until(lambda: closed, "the release")
        return serve_call(site, note)

    extension.serve_call = serve_late


@on_rank_zero()
def test_a_call_that_the_release_overtook_does_not_revive_the_context():
    call(1, delay_next_call)
    with autograd.context():
        late = rpc.rpc_async(1, context_count)
    assert late.wait() == 0


@on_rank_zero()
def test_the_release_of_a_later_context_spares_an_earlier_one():
    def open_and_close():
        with autograd.context():
            call(1, context_count)

    x = leaf(1)
    with autograd.context() as context_id:
        other = threading.Thread(target=open_and_close)
        other.start()
        other.join()
        autograd.backward(context_id, [call(1, torch.mul, x, 3).sum()])
        assert gradient_of(context_id, x) == [3]


@on_rank_zero(world_size=3)
def test_a_function_that_outlasts_its_context_does_not_spread_it(cluster):
    def call_later():
        current_cluster().post("started")
        current_cluster().wait_until(lambda: not context_count(), "the release")
        return call(2, context_count)

    with autograd.context():
        straggler = rpc.rpc_async(1, call_later)
        cluster.wait("started")
    assert straggler.wait() == 0
