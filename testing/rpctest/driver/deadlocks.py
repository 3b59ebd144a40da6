"""Notices when no rank can go on, so that a deadlock need not wait for the timeout."""

import time
from collections.abc import Collection
from typing import Protocol

from rpctest.driver.ranks import Rank
from rpctest.messages import Activity, Place, Probe

PROBE_SECONDS = 0.25
# Probes reach the ranks at different moments, so one round proves nothing.
_ROUNDS = 3


class Ranks(Protocol):
    @property
    def alive(self) -> list[Rank]: ...


class DeadlockDetector:
    """Asks the ranks where they wait, whenever no message has come for a moment.

    It reports a deadlock only after several rounds in which no rank could have gone
    on by itself. Any doubt leaves the verdict to the test's timeout.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._asked: set[int | None] = set()  # by pid, as a rank may be restarted
        self._answers: dict[int, Activity] = {}
        self.note_progress()

    def note_progress(self) -> None:
        self._quiet_rounds = 0
        self._is_stale = True
        self._due = time.monotonic() + PROBE_SECONDS

    def note_answer(self, rank: Rank, activity: Activity) -> None:
        self._asked.discard(rank.pid)
        self._answers[rank.number] = activity

    @property
    def is_due(self) -> bool:
        is_open = any(rank.pid in self._asked for rank in self._ranks.alive)
        return not is_open and time.monotonic() >= self._due

    def is_certain(self, unmatched: Collection[int], deserted: bool) -> bool:
        """Judge the last round of probes, and start the next.

        `unmatched` are the ranks whose collectives lack a partner. `deserted` means
        that a rank has skipped the test, and will join nothing any more.
        """
        alive = self._ranks.alive
        answers = [self._answers.get(rank.number, Activity(None)) for rank in alive]
        is_stuck = not self._is_stale and all(
            answer.place is not None
            and (deserted or _is_stuck(answer, rank.number in unmatched, unmatched))
            for rank, answer in zip(alive, answers, strict=True)
        )
        self._quiet_rounds = self._quiet_rounds + 1 if is_stuck else 0
        if self._quiet_rounds >= _ROUNDS:
            return True
        self._answers.clear()
        self._is_stale = False
        self._due = time.monotonic() + PROBE_SECONDS
        for rank in alive:
            if rank.pid and not rank.frozen:
                self._asked.add(rank.pid)
                rank.send(Probe())
        return False


def _is_stuck(answer: Activity, is_unmatched: bool, unmatched: Collection[int]) -> bool:
    if answer.has_daemon_threads:
        return False
    if answer.place is Place.DRIVER:
        # A runtime's timer, or a worker outside the test, may yet post a flag.
        return bool(unmatched) or not answer.serves_rpc
    return answer.place is Place.COLLECTIVE and is_unmatched
