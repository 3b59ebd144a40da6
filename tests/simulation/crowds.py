"""A generated program that ends with several threads repeating the same steps.

A window of one line is rarely hit by a step that runs once. It also checks that no
callback is lost, and that no call waits beside idle threads.
"""

import random
import threading

import torch

from rpcbackends import rpc
from rpcbackends._protocol.link import BULK_WINDOW_BYTES
from tests.simulation.programs import (
    PATIENCE,
    Program,
    make_at,
    pass_along,
    relay,
    start_aside,
)

THREADS, REPEATS, CALLBACKS, GUESTS = 2, 4, 3, 3
MEETINGS = {}


def meet(token):
    """Say whether all the calls with this token came to run at once."""
    try:
        MEETINGS.setdefault(token, threading.Barrier(GUESTS)).wait(PATIENCE / 2)
    except threading.BrokenBarrierError:  # as it must, if the caller died midway
        return False
    return True


class Crowd(Program):
    def work(self):
        super().work()
        steps = [self._call_side_by_side, self._hand_over]
        # The same on every rank, and unrelated to the seed's strategy.
        step = random.Random(f"crowd {self._cluster.seed}").choice(steps)
        threads = [start_aside(self._repeat, step) for _ in range(THREADS)]
        for thread in threads:
            thread.join()

    def _repeat(self, step):
        for _ in range(REPEATS):
            self._race_callbacks(self._token())
            route = self._route()
            with self._failing_only_for(route):
                step(route, self._token())

    def _race_callbacks(self, token):
        """Call this very worker, whose answer can come during the shortest switch."""
        called = threading.Semaphore(0)
        future = rpc.rpc_async(self._cluster.rank, relay, ((), token))
        for _ in range(CALLBACKS):
            future.add_done_callback(lambda _: called.release())
        for _ in range(CALLBACKS):
            assert called.acquire(timeout=PATIENCE), "a callback never ran"
        assert future.value() == token

    def _call_side_by_side(self, route, token):
        futures = [rpc.rpc_async(route[0], meet, (token,)) for _ in range(GUESTS)]
        assert all(f.wait() for f in futures), "a call waited beside idle threads"

    def _hand_over(self, route, token):
        """Drop a reference at once, while a copy is on its way."""
        rref = make_at(route[0], token)
        if self.rng.random() < 0.5:
            assert rref.to_here().token == token
        taker, bulk = self.rng.choice(route), None
        if self.rng.random() < 0.1:  # it waits for room, so small messages pass it
            bulk = torch.zeros(BULK_WINDOW_BYTES + 1, dtype=torch.uint8)
        future = rpc.rpc_async(taker, pass_along, ((), rref, token, (), False, bulk))
        del rref
        assert future.wait() == token
