"""Keeps a search with faults from passing when it has not tested what it was to."""

from collections.abc import Iterable, Iterator

from rpctest.simulation.choices import FATAL_FAULTS, Choice, Fault
from rpctest.simulation.options import Settings

_MOST_EXTRA_SEEDS = 40


class Coverage:
    """Some fault must have struck, and each rank must once have been left alive."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._count = 0
        self._has_struck = False
        self._always_killed: set[tuple[int, int]] | None = None  # as (stage, rank)

    def extra_seeds(self) -> Iterator[int]:
        """Yield seeds beyond those that were asked for, while there is a gap."""
        seeds = self._settings.seeds
        for seed in range(seeds.stop, seeds.stop + _MOST_EXTRA_SEEDS):
            if self.gap():
                yield seed

    def add(self, choices: Iterable[Choice]) -> None:
        faults = [choice for choice in choices if isinstance(choice, Fault)]
        killed = {(f.stage, f.ranks[0]) for f in faults if f.kind in FATAL_FAULTS}
        earlier = self._always_killed
        self._always_killed = killed if earlier is None else killed & earlier
        self._has_struck |= bool(faults)
        self._count += 1

    def gap(self) -> str | None:
        kinds = self._settings.fault_kinds
        if not kinds or self._settings.is_replay:
            return None
        if not self._has_struck:
            return (
                f"no fault struck in {self._count} seeds, so the test has not met "
                f"any: {', '.join(kinds)}\n\n"
                "Faults strike at the messages, collectives, store operations and file "
                "writes of the test's body. The last rank that is alive is not killed."
            )
        if self._always_killed:
            _, rank = min(self._always_killed)
            return (
                f"rank {rank} was killed in each of {self._count} seeds, and so never "
                "reached its assertions"
            )
        return None
