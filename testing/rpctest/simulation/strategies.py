"""How a seed chooses: each strategy finds races that the others rarely do."""

import os
import random
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rpctest.simulation.choices import (
    FATAL_FAULTS,
    RESULT,
    Collect,
    Fault,
    FaultKind,
    Freedom,
    Plan,
    Point,
    Process,
    Site,
    Switch,
)

_LONGEST_PAUSE = 0.01
# Longer than any message takes, so that another rank's call can arrive meanwhile.
_LONG_HOLD, _MOST_LONG_HOLDS, _LONG_HOLD_RATE = 0.06, 1, 0.15
_AMBUSH_SECONDS = 1e-3, 3e-2
_LONGEST_LATENCIES = (0, 1e-4, 1e-3, 1e-3, 1e-2, 3e-2)
_COLLECTIONS_PER_WAKE = (0, 0, 0.003, 0.03)
_MOST_FAULTS = 3
_NEED_A_PEER = FaultKind.PARTITION, FaultKind.CUT
_LATEST_FAULT = 200  # in steps


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    # To two digits, so that no platform's `pow` can make a difference.
    return float(f"{low * (high / low) ** rng.random():.2g}")


def _draw(site: Site, salt: int) -> float:
    """Return a number below 1 that is the same on every rank, and at every visit."""
    name = f"{os.path.basename(site.file)} {site.line} {site.point:d}"
    return zlib.crc32(name.encode()) * (2 * salt + 1) % 2**32 / 2**32


class Move(NamedTuple):
    pause: float = 0
    to: int | None = None


class _Strategy:
    """Decides, at each site, whether the running thread gives way."""

    def __init__(self, shared: random.Random, own: random.Random) -> None:
        self._rng = own
        self._longest_pause = _log_uniform(shared, 1e-4, _LONGEST_PAUSE)

    def move(
        self, site: Site, visit: int, is_tests: bool, thread: int, ready: Sequence[int]
    ) -> Move | None:
        raise NotImplementedError

    def _pause(self) -> Move:
        return Move(_log_uniform(self._rng, 2e-5, self._longest_pause))

    def _any_move(self, ready: Sequence[int]) -> Move:
        if ready and self._rng.random() < 0.6:
            return Move(to=self._rng.choice(ready))
        return self._pause()


class _Random(_Strategy):
    """Switches anywhere, and most readily in code that has rarely run."""

    def __init__(self, shared: random.Random, own: random.Random) -> None:
        super().__init__(shared, own)
        self._rate = _log_uniform(shared, 0.01, 0.4)
        self._rate_in_tests = shared.uniform(0.05, 0.4)

    def move(
        self, site: Site, visit: int, is_tests: bool, thread: int, ready: Sequence[int]
    ) -> Move | None:
        if is_tests:
            rate = self._rate_in_tests
        else:
            rate = self._rate / 10 if site.point == Point.LINE else self._rate
        if self._rng.random() * (8 + visit) < 8 * rate:
            return self._any_move(ready)
        return None


class _Priorities(_Strategy):
    """PCT (Burckhardt et al., 2010): the first in a random order of threads runs,
    and at a few steps it drops to the end of that order.
    """

    def __init__(self, shared: random.Random, own: random.Random) -> None:
        super().__init__(shared, own)
        self._priorities: dict[int, float] = {}
        self._steps = 0
        # The length of the run is unknown, so the steps are spread over every scale.
        count = shared.randint(1, 6)
        self._drops = {round(30 * _log_uniform(own, 1, 300)) for _ in range(count)}

    def _priority(self, thread: int) -> float:
        if thread not in self._priorities:
            self._priorities[thread] = self._rng.random()
        return self._priorities[thread]

    def move(
        self, site: Site, visit: int, is_tests: bool, thread: int, ready: Sequence[int]
    ) -> Move | None:
        self._steps += 1
        if self._steps in self._drops or (
            is_tests and self._rng.random() * visit < 0.1
        ):
            self._priorities[thread] = -self._steps
            return self._pause()
        if ready:
            first = max(ready, key=self._priority)
            if self._priority(first) > self._priority(thread):
                return Move(to=first)
        return None


class _Bursts(_Strategy):
    """Leaves threads alone for long, then switches at nearly every step."""

    def __init__(self, shared: random.Random, own: random.Random) -> None:
        super().__init__(shared, own)
        self._rate = _log_uniform(shared, 0.001, 0.02)
        self._left = 0

    def move(
        self, site: Site, visit: int, is_tests: bool, thread: int, ready: Sequence[int]
    ) -> Move | None:
        if self._left:
            self._left -= 1
            return self._any_move(ready) if self._rng.random() < 0.5 else None
        if self._rng.random() * (50 + visit) < 50 * (0.05 if is_tests else self._rate):
            self._left = self._rng.randint(5, 30)
        return None


class _SlowSpots(_Strategy):
    """Makes a few sites slow on every rank, which holds a narrow window wide open."""

    def __init__(self, shared: random.Random, own: random.Random) -> None:
        super().__init__(shared, own)
        self._salt = shared.getrandbits(32)
        self._share = shared.uniform(0.02, 0.12)
        self._is_slow: dict[Site, bool] = {}

    def move(
        self, site: Site, visit: int, is_tests: bool, thread: int, ready: Sequence[int]
    ) -> Move | None:
        if site not in self._is_slow:
            share = self._share * (3 if is_tests else 1)
            self._is_slow[site] = _draw(site, self._salt) < share
        if self._is_slow[site] and self._rng.random() * (30 + visit) < 20:
            return self._pause()
        return None


class _Ambusher:
    """Holds one thread at a time before a likely line, while the rest go undisturbed.

    The hold outlasts most messages, so what was due comes within it. It grows no rarer
    with the visits, as a race may lie in the last round of a protocol alone.
    """

    def __init__(self, seed: int, process: Process) -> None:
        shared = random.Random(f"ambush {seed}")
        self.ends = 0.0
        self._rng = random.Random(f"ambush {seed} {tuple(process)}")
        self._salt = shared.getrandbits(32)
        self._share = shared.uniform(0.1, 0.35)
        self._is_chosen: dict[Site, bool] = {}

    def move(self, site: Site, now: float) -> Move | None:
        if site not in self._is_chosen:
            is_rare = site.point in (Point.LOOP, Point.SLEEP)
            self._is_chosen[site] = is_rare or _draw(site, self._salt) < self._share
        if now < self.ends or not self._is_chosen[site] or self._rng.random() < 0.5:
            return None
        if site.point == Point.SLEEP:  # any later wake-up would hide a lost one
            pause = _LONG_HOLD
        else:
            pause = _log_uniform(self._rng, *_AMBUSH_SECONDS)
        self.ends = now + pause
        return Move(pause)


_STRATEGIES = {
    "random": _Random,
    "priorities": _Priorities,
    "slow spots": _SlowSpots,
    "bursts": _Bursts,
}


def strategy_of(seed: int) -> str:
    return list(_STRATEGIES)[seed % len(_STRATEGIES)]


class ThreadChoices:
    """The choices of one process: those of the seed, or those of a script."""

    def __init__(self, plan: Plan, process: Process) -> None:
        self._process = process
        self._visits: dict[Site, int] = {}
        self._script: dict[tuple[Site, int], Switch | Collect] | None = None
        if plan.script is not None:
            self._script = {
                (choice.site, choice.visit): choice
                for choice in plan.script
                if isinstance(choice, Switch | Collect) and choice.process == process
            }
        shared = random.Random(f"threads {plan.seed}")
        self._rng = random.Random(f"threads {plan.seed} {tuple(process)}")
        self._strategy = _STRATEGIES[strategy_of(plan.seed)](shared, self._rng)
        self._collections = shared.choice(_COLLECTIONS_PER_WAKE)
        self._long_holds = 0
        self._ambush = _Ambusher(plan.seed, process)

    def at(
        self, site: Site, is_tests: bool, thread: int, ready: Sequence[int], now: float
    ) -> Switch | Collect | None:
        visit = self._visits[site] = self._visits.get(site, 0) + 1
        if self._script is not None:
            return self._script.get((site, visit))
        if site.point >= Point.CHANGE or (now < self._ambush.ends and not is_tests):
            move = self._ambush.move(site, now)
            return Switch(self._process, site, visit, *move) if move else None
        if move := self._strategy.move(site, visit, is_tests, thread, ready):
            return Switch(self._process, site, visit, *move)
        may_hold_long = is_tests and thread and self._long_holds < _MOST_LONG_HOLDS
        if may_hold_long and self._rng.random() * visit < _LONG_HOLD_RATE:
            self._long_holds += 1
            return Switch(self._process, site, visit, _LONG_HOLD, None)
        if site.point == Point.WAKE and self._rng.random() < self._collections:
            return Collect(self._process, site, visit)
        return None


class Latencies:
    """How much later than `LATENCY` each message arrives."""

    def __init__(self, seed: int, stage: int) -> None:
        self._rng = rng = random.Random(f"network {seed} {stage}")
        self._longest = rng.choice(_LONGEST_LATENCIES)
        self._share = rng.choice((0.1, 0.5, 1))
        # Messages queue behind a stalled one, and then arrive in a burst.
        self._stalls = 0.03 if strategy_of(seed) == "bursts" else 0
        # A collective of large tensors takes long, and ranks end it far apart.
        self._are_results_slow = seed % 3 == 1

    def next(self, kind: str) -> float:
        rng = self._rng
        if kind == RESULT and self._are_results_slow:
            return _log_uniform(rng, 0.001, 0.2)
        if rng.random() < self._stalls:
            return _log_uniform(rng, 0.003, 0.05)
        if self._longest and rng.random() < self._share:
            return _log_uniform(rng, self._longest / 30, self._longest)
        return 0


class Liberties:
    """Whether a backend uses a freedom. A seed uses each never, often or always."""

    def __init__(self, seed: int, stage: int) -> None:
        self._rng = rng = random.Random(f"liberties {seed} {stage}")
        self._rates = {freedom: rng.choice((0, 0.5, 1)) for freedom in Freedom}

    def next(self, freedom: Freedom) -> bool:
        return self._rng.random() < self._rates[freedom]


class Aim:
    """Picks a moment for a rank to die: while another is held in a loop over a dict.

    Those who have gone are taken out of many dicts, and a count of steps would rarely
    fall there. Later loops are likelier, or the first few would take every such fault.
    """

    def __init__(self, plan: Plan, stage: int) -> None:
        self._rng = random.Random(f"aim {plan.seed} {stage}")
        self._stage = stage
        self._seen: set[Site] = set()
        self._kinds = [kind for kind in FATAL_FAULTS if kind in plan.fault_kinds]
        self._is_loaded = bool(self._kinds) and plan.script is None

    def at(self, site: Site, step: int, others: Sequence[int]) -> Fault | None:
        rng, is_new = self._rng, site not in self._seen
        self._seen.add(site)
        rate = step / (step + _LATEST_FAULT)
        if not (is_new and self._is_loaded and others and rng.random() < rate):
            return None
        self._is_loaded = False
        kind, ranks = rng.choice(self._kinds), (rng.choice(others),)
        seconds = _log_uniform(rng, 0.002, 20) * (kind is FaultKind.RESTART)
        return Fault(self._stage, step, kind, ranks, seconds)


def faults_of(plan: Plan, stage: int, world_size: int) -> Iterator[Fault]:
    if plan.script is not None:
        yield from (c for c in plan.script if isinstance(c, Fault) and c.stage == stage)
        return
    rng = random.Random(f"faults {plan.seed} {stage}")
    kinds = [
        kind
        for kind in FaultKind
        if kind in plan.fault_kinds and (world_size > 1 or kind not in _NEED_A_PEER)
    ]
    after = 0
    for number in range(rng.randint(1, _MOST_FAULTS) if kinds else 0):
        kind = rng.choice(kinds)
        latest = _LATEST_FAULT // 4 if number else _LATEST_FAULT
        after += int(_log_uniform(rng, 1, latest))
        count = 2 if kind is FaultKind.CUT else 1
        if kind is FaultKind.PARTITION:
            count = rng.randint(1, world_size // 2)
        ranks = tuple(sorted(rng.sample(range(world_size), count)))
        lasts = kind not in (FaultKind.KILL, FaultKind.CUT)
        yield Fault(stage, after, kind, ranks, _log_uniform(rng, 0.002, 20) * lasts)
