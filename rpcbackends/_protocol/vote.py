"""The vote that ends a graceful shutdown, as a state machine with no I/O or lock.

That every worker is idle does not mean that the work is done: a message may be on its
way, and wake a worker that has just said it is idle. So the vote goes in rounds.

A worker that is shutting down waits until it is idle, then tells everyone whether it
has sent or received any work since its last report. After a round in which nobody has,
no work exists anywhere. No worker leads, so any of them may die, and one that has seen
such a round may tell the others that the vote is over.
"""

import collections
from collections.abc import Iterable


class ShutdownVote:
    """One worker's count of the reports. The caller holds a lock."""

    def __init__(self) -> None:
        self.round = 0  # the last in which this worker reported
        self._activity: int | None = None
        # By round, then by sender (None for this worker): whether it was active.
        self._reports: dict[int, dict[int | None, bool]] = collections.defaultdict(dict)

    def report(self, activity: int) -> tuple[int, bool]:
        """Start the next round, and return the message for every peer.

        Call it only while idle. `activity` counts all the work so far.
        """
        self._reports.pop(self.round, None)
        self.round += 1
        active, self._activity = activity != self._activity, activity
        self._reports[self.round][None] = active
        return self.round, active

    def receive(self, sender: int, round: int, active: bool) -> None:
        self._reports[round][sender] = active

    def awaited(self, live: Iterable[int]) -> list[int]:
        return [peer for peer in live if peer not in self._reports[self.round]]

    def is_over(self) -> bool:
        """Say, once no report is awaited, whether the group may stop."""
        return not any(self._reports[self.round].values())
