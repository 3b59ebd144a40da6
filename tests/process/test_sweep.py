"""Wherever a signal lands, links work, data stays apart, and nothing leaks.

The harness checks each test's RRefs, contexts and threads, and its graceful shutdown.
"""

import _signal
import asyncio
import contextlib
import functools
import gc
import itertools
import signal
import threading

import pytest
import torch

from rpcbackends import autograd, rpc
from rpcbackends._scheduling.signals import finalize
from rpcbackends.errors import ShutdownError
from rpcbackends.optim import DistributedOptimizer
from rpcbackends.transports import backend_names
from rpctest import current_cluster, dist_init
from rpctest.conformance.cases.support import posting_once_waiting
from rpctest.conformance.cases.test_resilience import signal_once_waiting
from tests.group.support import join
from tests.process.sweep import EVERY_LINE, Shot, count_lines, hit, lines_to_hit

LONG = 3600 if EVERY_LINE else 180
numbers = itertools.count()


def checked_echo(number, tensor):
    assert tensor.eq(number).all(), "a function ran on another call's tensor"
    return tensor


def numbered(size=40_000):
    number = next(numbers)
    return number, torch.full((size,), float(number))


def call():
    number, tensor = numbered()
    assert torch.equal(rpc.rpc_sync(1, checked_echo, (number, tensor)), tensor)


def call_with_chunks_and_a_pickle():
    number, tensor = numbered(1_200_000)
    found = rpc.rpc_sync(1, lambda: {"echo": checked_echo(number, tensor)})
    assert torch.equal(found["echo"], tensor)


def call_self():
    number, tensor = numbered()
    assert torch.equal(rpc.rpc_sync(0, checked_echo, (number, tensor)), tensor)


def failing_call():
    with pytest.raises(ZeroDivisionError):
        rpc.rpc_sync(1, divmod, (1, 0))


def futures():
    number, tensor = numbered()
    first = rpc.rpc_async(1, checked_echo, (number, tensor))
    second = first.then(lambda done: done.wait() + 1)
    assert torch.equal(second.wait(), tensor + 1)
    assert torch.equal(first.then(lambda done: done.wait()).wait(), tensor)


def fetch(rref):
    return rref.to_here()


def life_of_an_rref():
    number, tensor = numbered()
    theirs, ours = rpc.remote(1, checked_echo, (number, tensor)), rpc.RRef(tensor)
    for rref in theirs, ours:
        assert torch.equal(rpc.rpc_sync(2, fetch, (rref,)), tensor)
    assert torch.equal(theirs.to_here(), tensor)
    assert theirs.rpc_sync().max() == number
    del theirs, ours, rref


def backward_pass():
    leaf = torch.ones(15_000, requires_grad=True)
    with autograd.context() as context:
        hidden = rpc.rpc_sync(1, torch.mul, (leaf, 2))
        loss = (rpc.rpc_sync(2, torch.mul, (hidden, 3)) + hidden + leaf).sum()
        autograd.backward(context, [loss])
        assert autograd.get_gradients(context)[leaf].eq(9).all()


def optimizer_step():
    weight = rpc.RRef(torch.ones(2, requires_grad=True))
    optimizer = DistributedOptimizer(torch.optim.SGD, [weight], lr=1)
    with autograd.context() as context:
        loss = rpc.rpc_sync(1, torch.sum, (weight.local_value(),))
        autograd.backward(context, [loss])
        optimizer.step(context)
    assert weight.local_value().eq(0).all()


class Echoes:
    def once(self, number, tensor):
        return checked_echo(number, tensor)

    def twice(self, number, tensor):
        yield from [checked_echo(number, tensor)] * 2


@functools.cache
def lasting_actor(cluster):
    """A turn that a signal lost would stop all of its later calls."""
    return rpc.actor(1, Echoes)


def life_of_an_actor():
    number, tensor = numbered()
    for echoes in rpc.actor(1, Echoes), lasting_actor(current_cluster()):
        assert torch.equal(echoes.once(number, tensor).wait(), tensor)


def streaming():
    number, tensor = numbered()
    twice = lasting_actor(current_cluster()).twice
    assert [x.max() for x in twice.stream(number, tensor)] == [number] * 2
    endless = rpc.stream(1, itertools.count)
    assert next(endless) == 0
    endless.close()


def broadcasting_and_cancelling():
    number, tensor = numbered()
    futures = rpc.broadcast([1, 2], checked_echo, (number, tensor))
    rpc.rpc_async(1, asyncio.sleep, (0.01,)).cancel()
    rpc.wait(futures)
    assert all(torch.equal(f.wait(), tensor) for f in rpc.as_completed(futures))


def looking_inside():
    rpc.metrics(), rpc.debug_counters(), rpc.calls_in_flight(), rpc.get_worker_infos()


OPERATIONS = [
    call,
    call_with_chunks_and_a_pickle,
    call_self,
    failing_call,
    futures,
    life_of_an_rref,
    backward_pass,
    optimizer_step,
    life_of_an_actor,
    streaming,
    broadcasting_and_cancelling,
    looking_inside,
]


class Preempted(TimeoutError):
    """An `OSError` and an `Exception`, which the runtime catches for its own ends."""


def raise_preempted(number, frame):
    raise Preempted


@pytest.mark.parametrize("backend", backend_names())
@pytest.mark.parametrize("handling", ["ctrl_c", "exception", "call"])
# A signal may come between a failing call and the reading of its error.
@dist_init(world_size=3, setup_rpc=False, timeout=LONG, check_errors=False)
def test_a_signal_at_any_line(cluster, backend, handling):
    join(backend, rpc_timeout=30)
    handled = []
    handler, expected = {
        "ctrl_c": (signal.default_int_handler, KeyboardInterrupt),
        "exception": (raise_preempted, Preempted),
        "call": (lambda *_: handled.append((call(), life_of_an_rref())), ()),
    }[handling]
    signal.signal(signal.SIGINT, handler)
    for operation in OPERATIONS if cluster.rank == 0 else ():
        operation()
        seed = f"{backend} {handling} {operation.__name__}"
        for line in lines_to_hit(count_lines(operation), 12, seed):
            if expected:
                hit(operation, line, expected)
            else:
                with Shot(line) as shot:
                    operation()
                assert len(handled) == bool(shot.place), shot.place
                handled.clear()
            call()
        operation()
    lasting_actor.cache_clear()
    cluster.barrier()
    cluster.wait_until(
        lambda: gc.collect() is None or not any(rpc.debug_counters().values()),
        "every call, RRef and context to end",
    )
    cluster.barrier()
    rpc.shutdown()


def shut_down_if_running(number, frame):
    if rpc.is_initialized():
        rpc.shutdown()


def sweep_in_new_groups(backend, operation, expected, sample):
    """Signal rank 0 in an operation, where that ends its part in the group."""
    cluster = current_cluster()

    def in_a_new_group(number, action):
        name = f"{operation.__name__}-{number}"
        join(backend, init_method=f"{cluster.init_method}-{name}", rpc_timeout=30)
        if cluster.rank == 0:
            call()
            cluster.post(name, action())
            lasting_actor.cache_clear()
        if rpc.is_initialized():
            rpc.shutdown()
        return cluster.wait(name)

    def interrupt(line):
        with contextlib.suppress(expected), Shot(line, distinct=True):
            operation()

    count = in_a_new_group(0, lambda: count_lines(operation, distinct=True))
    for line in lines_to_hit(count, sample, f"{backend} {expected.__name__}"):
        in_a_new_group(line, functools.partial(interrupt, line))


@pytest.mark.parametrize("backend", backend_names())
@dist_init(world_size=3, setup_rpc=False, timeout=LONG)
def test_ctrl_c_in_a_shutdown(cluster, backend):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sweep_in_new_groups(backend, rpc.shutdown, KeyboardInterrupt, 4)


@pytest.mark.parametrize("backend", backend_names())
@dist_init(world_size=3, setup_rpc=False, timeout=LONG, check_errors=False)
def test_a_handler_shuts_down(cluster, backend):
    signal.signal(signal.SIGINT, shut_down_if_running)
    for operation in rpc.shutdown, *OPERATIONS:
        sweep_in_new_groups(backend, operation, ShutdownError, 2)


@dist_init(world_size=1, setup_rpc=False)
def test_a_handler_shuts_down_while_gradients_are_read(cluster):
    signal.signal(signal.SIGINT, shut_down_if_running)
    for line in itertools.count(1):
        join("hybrid", init_method=f"{cluster.init_method}-{line}")
        shot = Shot(line)
        with autograd.context() as context, contextlib.suppress(ShutdownError), shot:
            assert autograd.get_gradients(context) == {}
        if shot.place is None:
            break
    assert line > 1
    rpc.shutdown()


@dist_init(world_size=1)
def test_ctrl_c_in_a_finalizer_reaches_the_program(cluster):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        finalize(Echoes(), signal.raise_signal, signal.SIGINT)
        threading.Event().wait(30)


def test_ctrl_c_as_a_loop_is_left_early_reaches_the_program():
    def first_of_two():
        return rpc.as_completed([rpc.rpc_async(0, int), torch.futures.Future()])

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with rpc.spawn(1) as pool:
            for start in first_of_two, lambda: pool.map(abs, itertools.count()):
                for line in itertools.count(1):
                    held = [start()]
                    next(held[0])
                    if not hit(held.clear, line, KeyboardInterrupt, distinct=True):
                        break
                assert line > 2
    finally:
        signal.signal(signal.SIGINT, earlier)


@dist_init(world_size=2)
def test_an_interrupted_read_of_a_stream_loses_no_item(cluster):
    if cluster.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stream = rpc.stream(1, lambda: ([torch.tensor(n)] for n in itertools.count()))
        read = []
        for line in range(1, 2 * count_lines(lambda: read.append(next(stream)))):
            hit(lambda: read.append(next(stream)), line, KeyboardInterrupt)
            read.append(next(stream))
        assert [item for (item,) in read] == list(range(len(read)))
        stream.close()


def yield_when_cancelled():
    current_cluster().wait_until(rpc.cancelled, "the cancel", 60)
    yield


@dist_init(world_size=2, setup_rpc=False)
def test_a_handler_shuts_down_while_its_thread_waits_for_an_item(cluster):
    join("hybrid")
    if cluster.rank == 0:
        signal.signal(signal.SIGUSR1, shut_down_if_running)
        signal_once_waiting()
        with pytest.raises(ShutdownError), posting_once_waiting("waiting"):
            next(rpc.stream(1, yield_when_cancelled))
    else:
        rpc.shutdown()


@dist_init(world_size=1)
def test_a_program_sees_only_its_own_handlers(cluster):
    signal.signal(signal.SIGUSR1, raise_preempted)
    assert signal.getsignal(signal.SIGUSR1) is raise_preempted
    assert signal.signal(signal.SIGUSR1, signal.SIG_IGN) is raise_preempted
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN


@dist_init(world_size=1, setup_rpc=False, timeout=LONG)
def test_ctrl_c_in_grow_waits_for_a_safe_moment(cluster):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with rpc.spawn(0) as pool:
        # Growing by none has no wait, and so only one place where a handler may run.
        places = count_lines(functools.partial(pool.grow, 0), distinct=True)
        assert places < count_lines(functools.partial(pool.grow, 0)) / 4
        hit(functools.partial(pool.grow, 0), 12, KeyboardInterrupt)
        assert pool.grow(0) == pool.workers == []


@dist_init(world_size=1, setup_rpc=False)
def test_a_start_that_times_out_restores_the_signal_handlers(cluster):
    before = _signal.signal, _signal.getsignal(signal.SIGINT)
    options = rpc.RpcBackendOptions(init_method=cluster.init_method, init_timeout=0.2)
    with pytest.raises(TimeoutError):
        rpc.init_rpc("worker0", "tcp", 0, 2, options)
    assert (_signal.signal, _signal.getsignal(signal.SIGINT)) == before
