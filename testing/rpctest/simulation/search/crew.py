"""Spreads the seeds of a search over the cores, and yields their results in order."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait

import psutil
import pytest

from rpcbackends._environment import memory_below_limit, usable_cores
from rpctest.simulation.choices import Plan
from rpctest.simulation.search.attempts import Attempt, SimulatedRankPool
from rpctest.simulation.search.scouts import Errand, Scout

# A scout's server takes a few seconds to import the tests.
_WORTHWHILE_SECONDS = 5
# pytest hands out seeds only between its own, and a scout must not run out meanwhile.
_SEEDS_IN_HAND = 3
_SHARE_OF_MEMORY = 0.5


def count_jobs(config: pytest.Config) -> int:
    """Return how many seeds may run at a time, in this pytest process."""
    option = config.getoption
    is_watched = (
        option("usepdb", False)
        or option("rpc_debug_rank") is not None
        or option("capture", "no") == "no"
    )
    # Elsewhere a fork is unsafe. The check compares runs that have one `tmp_path`.
    if is_watched or sys.platform != "linux" or option("rpc_check_replay"):
        return 1
    return option("rpc_jobs") or max(usable_cores() // _count_workers(config), 1)


def _count_workers(config: pytest.Config) -> int:
    return getattr(config, "workerinput", {}).get("workercount", 1)


class Crew:
    """The pytest process, which runs seeds too, and its scouts."""

    def __init__(
        self,
        config: pytest.Config,
        new_pool: Callable[[], SimulatedRankPool],
        size: int,
    ) -> None:
        self._is_requested = config.getoption("rpc_jobs") is not None
        self._share_of_memory = _SHARE_OF_MEMORY / _count_workers(config)
        self._seconds = 0.0  # that this session's searches could have shared
        self._scouts: list[Scout] = []
        config.add_cleanup(self._close)
        for _ in range(size - 1):
            self._scouts.append(Scout(new_pool, self._scouts))

    @property
    def has_scouts(self) -> bool:
        return bool(self._scouts)

    def _close(self) -> None:
        while self._scouts:
            self._scouts.pop().close()

    @contextlib.contextmanager
    def _guarding(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._close()  # a message may be half read
            raise

    def muster(self, first: Attempt, seeds_left: int) -> list[Scout]:
        """Return the scouts that a search should use, to judge by its first seed."""
        scouts = self._scouts[: max(seeds_left - 1, 0)]
        if not self._is_requested:
            free = min(psutil.virtual_memory().available, memory_below_limit())
            scouts = scouts[: int(free * self._share_of_memory / (first.memory or 1))]
            self._seconds += first.seconds * seeds_left
            if self._seconds < _WORTHWHILE_SECONDS:
                scouts = [scout for scout in scouts if scout.is_awake]
        with self._guarding():
            for scout in scouts:
                scout.wake()
            for scout in scouts:
                scout.check_if_ready(waits=self._is_requested)
        return scouts

    def spread(
        self,
        plans: Sequence[Plan],
        scouts: Sequence[Scout],
        errand: Errand,
        run_here: Callable[[Plan], Attempt],
    ) -> Iterator[Attempt]:
        """Yield up to the first failure, unless a seed changes a file that all share.

        Then it yields that seed out of turn, and nothing that may have run beside it.
        """
        spread = _Spread(plans, scouts, errand)
        with self._guarding():
            for plan in plans:
                attempt = spread.result_of(plan, run_here)
                if attempt.has_failed or spread.sharer or plan is plans[-1]:
                    break
                yield attempt
            spread.stop()
        yield spread.sharer or attempt


class _Spread:
    """The seeds of one search, as they are handed out and come back."""

    def __init__(
        self, plans: Sequence[Plan], scouts: Sequence[Scout], errand: Errand
    ) -> None:
        self.sharer: Attempt | None = None
        self._left = list(reversed(plans))
        self._scouts = scouts
        self._errand = errand
        self._briefed: list[Scout] = []
        self._done: dict[int, Attempt] = {}

    def result_of(self, plan: Plan, run_here: Callable[[Plan], Attempt]) -> Attempt:
        while plan.seed not in self._done and not self.sharer:
            if self._left:
                own = self._left.pop()
                self._hand_out()
                self._keep(run_here(own))
            else:
                wait([scout.channel for scout in self._briefed])
            for scout in self._briefed:
                while scout.channel.poll() and (attempt := scout.take()):
                    self._keep(attempt)
        return self.sharer or self._done.pop(plan.seed)

    def stop(self) -> None:
        for scout in self._briefed:
            scout.recall()
        for scout in self._briefed:
            while attempt := scout.take():
                self._keep(attempt)

    def _hand_out(self) -> None:
        for scout in self._scouts:
            if scout not in self._briefed and scout.check_if_ready(waits=False):
                scout.brief(self._errand)
                self._briefed.append(scout)
        # Towards the end, none may hold seeds while another has nothing to do.
        most = min(len(self._left) // (len(self._briefed) + 1) + 1, _SEEDS_IN_HAND)
        for count, scout in itertools.product(range(most), self._briefed):
            if self._left and len(scout.seeds) <= count:
                scout.give(self._left.pop())

    def _keep(self, attempt: Attempt) -> None:
        self._done[attempt.plan.seed] = attempt
        if attempt.shared_file:
            self.sharer = self.sharer or attempt
        if attempt.has_failed:
            self._left.clear()
