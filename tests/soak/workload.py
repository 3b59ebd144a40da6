"""What the soak's workers do: a seeded mix of calls, each with a ticket of its own."""

import collections
import concurrent.futures
import itertools
import mmap
import random
import threading
import time

import torch

from rpcbackends import autograd, rpc
from rpcbackends.errors import RpcTimeoutError, WorkerLostError

PATIENCE = 120  # seconds, after which a future counts as never completed
RETURNED, RAISED, TIMED_OUT, LOST = range(1, 5)
_BURST = 32

runs = None  # for each ticket, how often its function ran; shared by all processes
_counting = threading.Lock()


def map_table(path):
    """Map a file of one byte a ticket. It outlives the workers that are killed."""
    with open(path, "r+b") as file:
        table = mmap.mmap(file.fileno(), 0)
    sum(table[:: mmap.PAGESIZE])  # resident from the start, so that it is not growth
    return table


class Expected(Exception):
    pass


def echo(ticket, value):
    with _counting:
        runs[ticket] += 1
    return value


def fail(ticket):
    raise Expected(echo(ticket, ticket))


def dawdle(ticket):
    echo(ticket, None)
    time.sleep(0.005)


def fetch(ticket, rref):
    return echo(ticket, rref).to_here()


def scale(ticket, tensor):
    return echo(ticket, tensor) * 3


def check(got, wanted):
    if not (torch.equal(got, wanted) if torch.is_tensor(wanted) else got == wanted):
        raise AssertionError(f"got {got!r} in place of {wanted!r}")


class Caller:
    """Makes calls on one thread. A step uses its tickets up, whatever happens."""

    def __init__(self, tickets, outcomes, peers, seed):
        self.kinds = collections.Counter()
        self._tickets = iter(tickets)
        self._outcomes = outcomes
        self._peers = peers
        self._random = random.Random(seed)

    def run(self):
        steps = {
            self.burst: 4,
            self.blocking: 12,
            self.large: 1,
            self.raising: 2,
            self.timing_out: 1,
            self.reference: 6,
            self.backward: 3,
        }
        while True:
            (step,) = self._random.choices(list(steps), list(steps.values()))
            count = {self.burst: _BURST, self.reference: 2, self.backward: 2}
            tickets = list(itertools.islice(self._tickets, count.get(step, 1)))
            if len(tickets) < count.get(step, 1):
                for ticket in tickets:
                    self._attempt(self.blocking, [ticket])
                return
            self._attempt(step, tickets)

    def _attempt(self, step, tickets):
        self.kinds[step.__name__] += len(tickets)
        self._record(tickets, step, *tickets)

    def _record(self, tickets, step, *arguments):
        try:
            step(*arguments)
            outcome = RETURNED
        except Expected:
            outcome = RAISED
        except RpcTimeoutError:
            if step != self.timing_out:
                raise
            outcome = TIMED_OUT
        except WorkerLostError as error:
            if error.worker not in (None, "victim"):
                raise
            outcome = LOST
        for ticket in tickets:
            self._outcomes[ticket] = self._outcomes[ticket] or outcome

    def _peer(self):
        """Choose among the live, so that calls to the dead do not pad the count."""
        live = [w.name for w in rpc.get_worker_infos() if w.name in self._peers]
        return self._random.choice(live)

    def burst(self, *tickets):
        done = {}
        for ticket in tickets:
            done[ticket] = concurrent.futures.Future()
            future = rpc.rpc_async(self._peer(), echo, (ticket, ticket))
            future.add_done_callback(done[ticket].set_result)
        for ticket in tickets:
            future = done[ticket].result(PATIENCE)
            self._record([ticket], lambda f, t: check(f.value(), t), future, ticket)

    def blocking(self, ticket):
        value = {"ticket": [ticket]}
        check(rpc.rpc_sync(self._peer(), echo, (ticket, value)), value)

    def large(self, ticket):
        tensor = torch.full(
            (self._random.choice([10_000, 20_000, 300_000]),), float(ticket)
        )
        check(rpc.rpc_sync(self._peer(), echo, (ticket, tensor)), tensor)

    def raising(self, ticket):
        rpc.rpc_sync(self._peer(), fail, (ticket,))
        raise AssertionError("the error did not arrive")

    def timing_out(self, ticket):
        rpc.rpc_async(self._peer(), dawdle, (ticket,), timeout=0.001).wait()

    def reference(self, first, second):
        tensor = torch.full((256,), float(first))
        rref = rpc.remote(self._peer(), echo, (first, tensor))
        check(rpc.rpc_sync(self._peer(), fetch, (second, rref)), tensor)

    def backward(self, first, second):
        leaf = torch.ones(16, requires_grad=True)
        with autograd.context() as context:
            hidden = rpc.rpc_sync(self._peer(), scale, (first, leaf))
            output = rpc.rpc_sync(self._peer(), scale, (second, hidden))
            autograd.backward(context, [output.sum()])
            check(autograd.get_gradients(context)[leaf], torch.full((16,), 9.0))
