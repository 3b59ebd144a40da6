"""Generates what a rank does from the run's seed, and checks the runtime's promises.

Every call ends, and runs at most once. No value is freed early, and none leaks.
Gradients equal local ones. A loss fails only what involves the worker that was lost.
"""

import contextlib
import gc
import itertools
import random
import threading
import time
import weakref

import torch

from rpcbackends import autograd, errors, rpc
from rpctest import current_cluster
from rpctest.simulation import FaultKind, injected_faults

# Longer than all the faults of a run together, so that a timeout means a hang.
PATIENCE = 300
BULK_ELEMENTS = 20_000  # too many for the lane of small messages

RAN = set()
BROKEN_PROMISES = []
KEPT = []  # (RRef, its token, the ranks that had a part in making it)
UNAWAITED = []  # (future, its value, the ranks that it involves)
VALUES = weakref.WeakSet()
LOSSES = errors.WorkerLostError, errors.UnknownWorkerError, errors.ShutdownError


class Value:
    def __init__(self, token):
        run_once(token)
        self.token = token
        VALUES.add(self)


def run_once(token):
    if token in RAN:
        BROKEN_PROMISES.append(f"{token} ran twice")
    RAN.add(token)


def padding(is_bulky):
    return torch.ones(BULK_ELEMENTS) if is_bulky else None


def relay(route, token, _padding=None, nap=0):
    run_once((token, len(route)))
    if nap:
        time.sleep(nap)
    return rpc.rpc_sync(route[0], relay, (route[1:], token)) if route else token


@rpc.functions.async_execution
def relay_later(to, token):
    run_once((token, "later"))
    return rpc.rpc_async(to, relay, ((), token)).then(lambda done: done.value())


def hand_on(route, token, nap):
    """Make more work after the caller has had its answer."""
    time.sleep(nap)
    if route:
        future = rpc.rpc_async(route[0], hand_on, (route[1:], token, nap))
        UNAWAITED.append((future, token, route[:1]))
    return token


def pass_along(route, rref, token, makers, keeps, _padding=None):
    if route:
        return rpc.rpc_sync(
            route[0], pass_along, (route[1:], rref, token, makers, keeps, _padding)
        )
    if keeps:
        KEPT.append((rref, token, makers))
        return token
    return rref.to_here().token


def make_at(owner, token):
    return rpc.remote(owner, Value, (token,))


def layers(route, x):
    y = torch.tanh(x * (len(route) + 1))
    return y + rpc.rpc_sync(route[0], layers, (route[1:], y)) if route else y


def local_layers(depth, x):
    y = torch.tanh(x * (depth + 1))
    return y + local_layers(depth - 1, y) if depth else y


def start_aside(function, *args):
    """Run it on a thread of its own, and keep its error for the end of the program."""

    def run():
        try:
            function(*args)
        except BaseException as error:
            BROKEN_PROMISES.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    return thread


class Program:
    """What one rank does. `transient` ranks may leave whenever they like."""

    def __init__(self, cluster, transient=(), tolerance=25):
        self.rng = random.Random(f"{cluster.seed} {cluster.rank} {cluster.restarts}")
        self._cluster = cluster
        self._transient = set(transient)
        self._tolerance = tolerance  # in seconds of freezes and partitions
        self._serials = itertools.count()

    def work(self):
        """Take a few steps, on this thread and on another."""
        helper = start_aside(self._take_steps)
        self._take_steps()
        helper.join()

    def _take_steps(self):
        steps = [self._call, self._call_later, self._time_out, self._backward]
        steps += [self._share, self._share, self._fetch_a_reference]
        for _ in range(self.rng.randint(1, 3)):
            route = self._route()
            with self._failing_only_for(route):
                self.rng.choice(steps)(route, self._token())

    def _route(self):
        ranks = range(self._cluster.world_size)
        if self._transient:
            ranks = [worker.id for worker in rpc.get_worker_infos()]
        return tuple(self.rng.choices(ranks, k=self.rng.randint(2, 3)))

    def _token(self):
        return self._cluster.rank, self._cluster.restarts, next(self._serials)

    def _call(self, route, token):
        arguments = route[1:], token, padding(self.rng.random() < 0.3)
        if self.rng.random() < 0.5:
            assert rpc.rpc_sync(route[0], relay, arguments) == token
        else:
            assert rpc.rpc_async(route[0], relay, arguments).wait() == token

    def _call_later(self, route, token):
        assert rpc.rpc_sync(route[0], relay_later, (route[1], token)) == token

    def _time_out(self, route, token):
        """Race answers with their deadlines."""
        limit = self.rng.choice((0.0001, 0.002, 0.02))
        nap = limit * self.rng.choice((0.5, 0.9, 1, 2))
        started = time.monotonic()
        late = rpc.rpc_async(route[0], time.sleep, (8 * limit + 2,), timeout=2 * limit)
        with contextlib.suppress(errors.RpcTimeoutError):
            arguments = (), token, None, nap
            assert rpc.rpc_sync(route[1], relay, arguments, timeout=limit) == token
        with contextlib.suppress(errors.RpcTimeoutError):
            late.wait()
        if not injected_faults():
            assert time.monotonic() - started < 2, "a deadline was missed"

    def _share(self, route, token):
        is_local = self.rng.random() < 0.25
        rref = rpc.RRef(Value(token)) if is_local else make_at(route[0], token)
        makers = self._cluster.rank, route[0]
        keeps = self.rng.random() < 0.5 and not self._cluster.restarts
        bulk = padding(self.rng.random() < 0.3)
        future = rpc.rpc_async(
            route[1], pass_along, (route[2:], rref, token, makers, keeps, bulk)
        )
        del rref
        assert future.wait() == token

    def _fetch_a_reference(self, route, token):
        rref = rpc.rpc_sync(route[0], make_at, (route[1], token))
        assert rref.to_here().token == token

    def _backward(self, route, token):
        x = torch.tensor([0.1, self.rng.random()], requires_grad=True)
        depth = len(route) - 2
        (expected,) = torch.autograd.grad(
            (local_layers(depth, x) * torch.cos(x)).sum(), x
        )
        with autograd.context() as context:
            factor = rpc.remote(route[0], torch.cos, (x,))
            y = rpc.rpc_sync(route[1], layers, (route[2:], x))
            autograd.backward(context, [(y * factor.to_here()).sum()])
            assert torch.allclose(autograd.get_gradients(context)[x], expected)

    def let_go(self):
        """Read what others left here, then wait until this worker holds nothing."""

        def is_empty():
            self._read_what_was_kept()
            gc.collect()
            return not any(rpc.debug_counters().values()) and not VALUES

        pause = 0.01
        while not is_empty():
            assert pause < PATIENCE, f"leaked {rpc.debug_counters()}, {len(VALUES)}"
            time.sleep(pause := 2 * pause)

    def _read_what_was_kept(self):
        while KEPT:
            rref, token, makers = KEPT.pop()
            with self._failing_only_for(makers):
                assert rref.to_here().token == token

    def shut_down(self):
        """Leave with work under way, all of which must end first."""
        if self._transient:  # in a dynamic group, nobody waits for the others
            self._transient.update(range(self._cluster.world_size))
        for _ in range(self.rng.randint(0, 2)):
            route, nap = self._route(), self.rng.choice((0, 0.001, 0.05))
            with self._failing_only_for(route):
                hand_on(route if not self._transient else route[:1], self._token(), nap)
        started = time.monotonic()
        rpc.shutdown(timeout=PATIENCE)
        # A wait looks again at its timeout, which would hide a lost wake-up.
        assert time.monotonic() - started < PATIENCE, "shutdown woke at its timeout"
        while UNAWAITED:
            future, token, route = UNAWAITED.pop()
            assert future.done(), "a call outlived a graceful shutdown"
            with self._failing_only_for(route):
                assert future.value() == token
        KEPT.clear()
        for problem in BROKEN_PROMISES:
            raise (
                problem
                if isinstance(problem, BaseException)
                else AssertionError(problem)
            )

    @contextlib.contextmanager
    def _failing_only_for(self, ranks):
        try:
            yield
        except LOSSES:
            if not self._may_be_lost(ranks):
                raise

    def _may_be_lost(self, ranks):
        faults = injected_faults()
        fatal = FaultKind.KILL, FaultKind.RESTART
        dead = {fault.ranks[0] for fault in faults if fault.kind in fatal}
        silence = sum(fault.seconds for fault in faults if fault.kind not in fatal)
        # A cut can end a join, and a long silence can cost any link.
        is_rough = silence > self._tolerance or (
            self._transient and any(fault.kind is FaultKind.CUT for fault in faults)
        )
        return is_rough or (dead | self._transient) & {*ranks, self._cluster.rank}


def run_in_a_fixed_group(cluster, kind=Program, **options):
    if cluster.restarts:  # such a group takes nobody back
        return
    program = kind(cluster, **options)
    program.work()
    if cluster.seed % 7:
        cluster.barrier()
        program.let_go()
    program.shut_down()


def join(**options):
    """Join the dynamic group, and say whether that worked."""
    cluster = current_cluster()
    try:
        cluster.init_rpc(world_size=None, rpc_timeout=PATIENCE, **options)
    except errors.WorkerLostError:
        if not injected_faults():
            raise
    return rpc.is_initialized()
